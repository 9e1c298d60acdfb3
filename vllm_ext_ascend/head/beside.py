"""Fitted heads beside the output layer. A request that names one gets its scores as logits.

They are written over that request's row after the model has run, so no graph holds them, and no
other row changes. The front end reads the files, and sends each version of a head under a new key.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.nn import functional
from vllm.distributed import get_pp_group

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head import spec
from vllm_ext_ascend.head.requests import HIDDEN_STATE, named_head
from vllm_ext_ascend.patching import wrap

# The names under which `collective_rpc` finds a worker's methods.
ADD, DROP, ROWS = "ext_ascend_add_head", "ext_ascend_drop_heads", "ext_ascend_output_rows"


def after_loading(worker: Any) -> None:
    if spec.beside(worker.vllm_config.model_config):
        heads = WorkerHeads(worker.model_runner)
        if get_pp_group().is_last_rank:
            heads.attach()
        setattr(worker, ADD, heads.add)
        setattr(worker, DROP, heads.drop)
        setattr(worker, ROWS, heads.output_rows)


class WorkerHeads:
    def __init__(self, runner: Any) -> None:
        self._runner, self._model = runner, runner.get_model()
        self._layers: dict[str, list[torch.Tensor]] = {}
        self._asked: dict[str, str] = {}  # The key of each unfinished request that names one.
        self._hidden = torch.empty(0)
        self._output: tuple[nn.Module, ...] = ()  # The logits processor, and the output layer.

    def add(self, key: str, saved: bytes) -> None:
        if get_pp_group().is_last_rank:
            tensors, device = safetensors.torch.load(saved), self._runner.device
            self._layers[key] = [tensors[n].to(device, torch.float32) for n in ("weight", "bias")]

    def drop(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._layers.pop(key, None)

    @torch.inference_mode()
    def output_rows(self, token_ids: list[int]) -> list[list[float]] | None:
        """Return rows of the output layer as its logits for unit vectors, however it is held."""
        if not self._output:
            return None
        # LoRA's wrappers are set up for the last batch.
        processor, layer = (getattr(each, "base_layer", each) for each in self._output)
        model, step = self._runner.model_config, self._runner.max_num_reqs
        width, parts = spec.width_of(model), []
        for first in range(0, width, step):  # Start-up left room for the logits of so many.
            units = torch.arange(first, min(first + step, width))[:, None] == torch.arange(width)
            # Past the hook, since a step may still be waiting for its hidden states.
            logits = processor.forward(layer, units.to(model.dtype).to(self._runner.device))
            if logits is not None:  # They may be gathered on one rank alone.
                parts.append(logits[:, token_ids].float().cpu())
        return torch.cat(parts).T.tolist() if parts else None

    def attach(self) -> None:
        runner = self._runner
        # Some models apply their last norm only on the way to the logits processor.
        processors = [m for n, m in self._model.named_modules() if n.endswith("logits_processor")]
        if not processors:
            raise InputError(
                f"{type(self._model).__name__} has no output layer to put a fitted head beside; "
                "serve it without one"
            )
        for processor in processors:
            processor.register_forward_pre_hook(self._note_hidden, with_kwargs=True)
        # A request that names a fitted head gets its scores. Only the V2 runner has `sample`.
        wrap(runner, "execute_model", self._note_requests)
        if hasattr(runner, "sample"):
            wrap(runner, "sample", self._sample_v2)
        else:
            wrap(runner, "sample_tokens", self._sample_v1)

    def _note_hidden(self, processor: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        # Whether or not a request asks, since all engines of a server must take part in a call.
        self._output = self._output or (processor, args[0] if args else kwargs["lm_head"])
        if self._asked:
            self._hidden = args[1] if len(args) > 1 else kwargs["hidden_states"]

    def _note_requests(
        self, original: Callable[..., Any], scheduler_output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        for finished in scheduler_output.finished_req_ids:
            self._asked.pop(finished, None)
        for request in scheduler_output.scheduled_new_reqs:
            if (name := named_head(request.sampling_params)) is not None:
                self._asked[request.req_id] = name
        return original(scheduler_output, *args, **kwargs)

    def _sample_v1(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        runner = self._runner
        state = runner.execute_model_state
        if self._asked and state is not None and state.logits is not None:
            requests, drafts = runner.input_batch.req_ids, state.spec_decode_metadata
            counts = drafts.num_draft_tokens if drafts else [0] * len(requests)
            starts = list(itertools.accumulate((count + 1 for count in counts), initial=0))
            logits = self._overwrite(state.logits, requests, starts)
            runner.execute_model_state = state._replace(logits=logits)
        return original(*args, **kwargs)

    def _sample_v2(
        self, original: Callable[..., Any], hidden: torch.Tensor, batch: Any, *args: Any
    ) -> Any:
        if not self._asked:
            return original(hidden, batch, *args)
        compute = self._model.compute_logits

        def compute_logits(*args: Any) -> torch.Tensor:
            return self._overwrite(compute(*args), batch.req_ids, batch.cu_num_logits_np.tolist())

        self._model.compute_logits = compute_logits
        try:
            return original(hidden, batch, *args)
        finally:
            self._model.compute_logits = compute

    @torch.inference_mode()
    def _overwrite(
        self, logits: torch.Tensor, requests: Sequence[str], starts: Sequence[int]
    ) -> torch.Tensor:
        """Request i has the rows from `starts[i]`: one, and one more for each of its drafts."""
        rows: defaultdict[str, list[int]] = defaultdict(list)
        for place, request in enumerate(requests):
            if request in self._asked:
                rows[self._asked[request]] += range(starts[place], starts[place + 1])
        if rows:  # A sampler would widen them anyway, and 16 bits would blur a head's scores.
            logits = logits.float()
        for name, places in rows.items():
            index = torch.tensor(places, device=logits.device)
            scores = self._score(name, self._hidden.index_select(0, index).float(), logits.shape[1])
            wide = functional.pad(scores, (0, logits.shape[1] - scores.shape[1]), value=-torch.inf)
            logits.index_copy_(0, index, wide)
        return logits

    def _score(self, name: str, hidden: torch.Tensor, vocab_size: int) -> torch.Tensor:
        if name == HIDDEN_STATE:  # The zero shows by how much the log-softmax shifts the rest.
            return functional.pad(hidden, (1, 0))
        if name not in self._layers:  # A cancelled request can outlive its head. No class scores.
            return functional.pad(hidden[:, :1], (vocab_size - 1, 0), value=-torch.inf)
        return functional.linear(hidden, *self._layers[name])
