"""What the GPU benchmark adds to a vLLM worker, with this plugin or without it."""

import statistics
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

import benchmarks.planted  # noqa: F401  It registers its loader.
from examples.probe import WeightProbe

_HEAD_START = 10**7  # Cycles of the GPU, about 5 ms.


@register_model_loader("drawn")
class DrawnLoader(DefaultModelLoader):
    """Reads random BF16 tensors in place of files, so that each side quantizes the same model."""

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        with torch.device("meta"):
            twin = transformers.AutoModelForCausalLM.from_config(model_config.hf_config)
        device = torch.accelerator.current_accelerator(check_available=True)
        generator = torch.Generator(device).manual_seed(0)
        for name, parameter in twin.named_parameters():
            tensor = torch.ones(parameter.shape, dtype=torch.bfloat16, device=device)
            # Large embeddings keep tokens apart, so that a batch reaches as many experts as text.
            spread = 1 if "embed" in name else 0.02
            yield (
                name,
                tensor.normal_(0, spread, generator=generator) if tensor.ndim > 1 else tensor,
            )


class GpuProbe(WeightProbe):
    def time_drafts(self: Any) -> None:
        """The GPU waits until the host has queued the drafter's work, so only the GPU is timed."""
        speculator, self.draft_events = self.model_runner.speculator, list[Any]()
        propose = speculator.propose

        def timed(*args: Any, **kwargs: Any) -> Any:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(_HEAD_START)
            start.record()
            drafts = propose(*args, **kwargs)
            end.record()
            self.draft_events.append((start, end))
            return drafts

        speculator.propose = timed

    def draft_seconds(self: Any) -> str:
        """Return the median time of one draft step since the last call."""
        torch.cuda.synchronize()
        times = [start.elapsed_time(end) / 1e3 for start, end in self.draft_events]
        self.draft_events.clear()
        return str(statistics.median(times) / self.speculative_config.num_speculative_tokens)
