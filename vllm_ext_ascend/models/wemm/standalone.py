"""WeMM for Transformers, on the same kernels. It imports no vLLM."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.nn import functional
from tqdm.auto import tqdm
from transformers import Qwen3_5Config, Qwen3_5Model, Qwen3_5PreTrainedModel

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import Checkpoint
from vllm_ext_ascend.kernels.ascend.chips import turn_jit_off
from vllm_ext_ascend.models import wemm
from vllm_ext_ascend.models.wemm.inputs import Inputs
from vllm_ext_ascend.models.wemm.loading import load_checkpoint


class WeMMEmbedding(Qwen3_5PreTrainedModel):
    def __init__(self, config: Qwen3_5Config) -> None:
        super().__init__(config)
        self.model = Qwen3_5Model(config)
        self.post_init()

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        *,
        dtype: torch.dtype | str | None = None,
        device_map: torch.device | str | int = "cpu",
        revision: str | None = None,
        attn_implementation: str | None = None,
        torch_dtype: torch.dtype | str | None = None,
        trust_remote_code: bool = False,
    ) -> "WeMMEmbedding":
        """Load a folder or hub name onto one device, by default in BF16.

        The last two arguments keep calls of the published class working. No remote code runs.
        """
        if device_map == "auto":
            device_map = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        dtype = dtype or torch_dtype or "auto"
        if isinstance(dtype, str):
            dtype = getattr(torch, "bfloat16" if dtype == "auto" else dtype)
        checkpoint = Checkpoint(os.fspath(model), revision)
        if (found := checkpoint.config.get("model_type")) != "qwen3_5":
            raise InputError(f"{model} has model_type {found!r}, but WeMM's is 'qwen3_5'")
        config = Qwen3_5Config.from_dict(checkpoint.config, attn_implementation=attn_implementation)
        with torch.device("meta"):
            self = cls(config)
        load_checkpoint(self, checkpoint)
        self.config.name_or_path = checkpoint.folder.absolute()
        for rotary in self._rotaries():  # Their tables are computed, not stored.
            self._init_weights(rotary.to_empty(device="cpu"))
        turn_jit_off(torch.device(device_map))
        return self.requires_grad_(False).to(device_map, dtype).eval()

    @functools.cached_property
    def inputs(self) -> Inputs:
        limit = self.config.text_config.max_position_embeddings
        return Inputs(Path(self.config.name_or_path), limit)

    def encode(
        self,
        inputs: Any,
        batch_size: int = 16,
        dimensions: int | None = None,
        *,
        instruction: str | None = None,
        show_progress_bar: bool = True,
    ) -> torch.Tensor:
        """Return the vectors that the server would: float32, of unit length, in order, on the CPU.

        Each input is a string, or a dict with any of `text`, `image` and `video`. One input that
        is not in a list gives one vector.
        """
        width = self.config.text_config.hidden_size
        allowed = getattr(self.config, "matryoshka_dimensions", None) or wemm.dimensions(width)
        if dimensions is not None and dimensions not in allowed:
            raise InputError(f"dimensions is {dimensions!r}, but must be one of {allowed}")
        if not isinstance(batch_size, int) or batch_size < 1:
            raise InputError(f"batch_size is {batch_size!r}, but must be a positive integer")
        alone = isinstance(inputs, str | Mapping | Image.Image | os.PathLike)
        checked = [
            self.inputs.check(given, f"inputs[{index}]", instruction)
            for index, given in enumerate([inputs] if alone else inputs)
        ]
        # Like sizes share a batch, to save padding. The largest go first, in case memory runs out.
        order = sorted(range(len(checked)), key=lambda index: checked[index].size(), reverse=True)
        vectors = torch.empty(len(checked), dimensions or width, dtype=torch.float32, device="cpu")
        hidden = alone or not show_progress_bar
        with tqdm(total=len(order), desc="Encoding", unit=" inputs", disable=hidden) as progress:
            for start in range(0, len(order), batch_size):
                batch = order[start : start + batch_size]
                whole = self.embedding(**self.inputs.collate([checked[index] for index in batch]))
                vectors[batch] = functional.normalize(whole[:, :dimensions], dim=-1).cpu()
                progress.update(len(batch))
        return vectors[0] if alone else vectors

    def _rotaries(self) -> tuple[Any, Any]:
        return self.model.language_model.rotary_emb, self.model.visual.rotary_pos_emb

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Keep the rotary frequencies in float32: rounded, they misplace late tokens."""
        rotaries = self._rotaries()
        exact = [rotary.inv_freq for rotary in rotaries]
        super()._apply(fn, recurse)
        for rotary, frequencies in zip(rotaries, exact, strict=True):
            rotary.inv_freq = frequencies.to(rotary.inv_freq.device)
        return self

    @torch.no_grad()
    def embedding(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        **image_inputs: Any,
    ) -> torch.Tensor:
        """Return a float32 unit vector for each row of a processor's output."""
        if input_ids.ndim != 2 or not input_ids.numel():
            raise InputError(
                f"input_ids is {tuple(input_ids.shape)}, not a non-empty (batch, tokens)"
            )
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        if mask.shape != input_ids.shape:
            raise InputError(f"attention_mask is {tuple(mask.shape)}, not the shape of input_ids")
        mask = mask.to(self.device).bool()
        lengths = mask.sum(1)
        if not lengths.all():
            raise InputError(f"attention_mask is all zero in row {lengths.argmin()}: it is empty")
        # Padding goes to the right, where a causal model cannot see it. On the left it would shift
        # positions, and Transformers' delta net does not mask it in a batch of one.
        order = (~mask).byte().argsort(dim=1, stable=True)[:, : int(lengths.max())]
        mask = mask.gather(1, order)
        ids = input_ids.to(self.device).gather(1, order) * mask
        if ids.min() < 0 or ids.max() >= self.config.text_config.vocab_size:
            raise InputError("input_ids holds ids outside the vocabulary; use WeMM's tokenizer")
        inputs = {
            name: value.to(self.device) if isinstance(value, torch.Tensor) else value
            for name, value in image_inputs.items()
        }
        images, videos = ids == self.config.image_token_id, ids == self.config.video_token_id
        for places, pixels in ((images, "pixel_values"), (videos, "pixel_values_videos")):
            if inputs.get(pixels) is None and places.any():
                raise InputError(f"input_ids holds placeholders, but {pixels} is missing")
        inputs |= {"mm_token_type_ids": images + 2 * videos, "use_cache": False}
        hidden = self.model(ids, mask.long(), **inputs).last_hidden_state
        return functional.normalize(hidden[torch.arange(len(ids)), lengths - 1].float(), dim=-1)

    forward = embedding
