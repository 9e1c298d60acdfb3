"""Go through a model's layers with calibration text, and keep what becomes of each."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from tqdm import tqdm

from vllm_ext_ascend.chat import checkpoint_marks
from vllm_ext_ascend.files import hub
from vllm_ext_ascend.quantizer import own_text
from vllm_ext_ascend.quantizer.experts import DOWN, Matrix
from vllm_ext_ascend.quantizer.layer_rounding import LayerRounding
from vllm_ext_ascend.quantizer.layerwise import Layerwise
from vllm_ext_ascend.quantizer.plan import Target, units_of
from vllm_ext_ascend.quantizer.recipe import Calibration
from vllm_ext_ascend.quantizer.rounding import relative_error, round_matrix
from vllm_ext_ascend.quantizer.skeleton import Skeleton, find_device
from vllm_ext_ascend.quantizer.smoothing import LayerSmoothing
from vllm_ext_ascend.quantizer.source import Source
from vllm_ext_ascend.quantizer.windows import CHAT_MESSAGES, WINDOW, spread_windows
from vllm_ext_ascend.weights.weight import QuantizedWeight

_MOST_ERROR = 0.05  # A layer to whose outputs int8 adds more stays in 16 bits.


def calibration_text(source: Source, calibration: Calibration, scheme: str) -> Sequence[list[int]]:
    """Return windows of tokens."""
    skeleton = Skeleton(source, find_device(calibration.device))
    if calibration.windows:
        return calibration.windows
    tokenizer, tokens = hub.load_tokenizer(source.folder), calibration.tokens_for(scheme)
    marks = checkpoint_marks(source.folder, tokenizer, CHAT_MESSAGES)
    if calibration.corpus is None:
        windows = own_text.write(skeleton, tokenizer, marks, tokens)
        skeleton.model.to("meta")  # Its modules refer to each other, and would stay a while.
        return windows
    # Short windows give a few tokens more variety, and more first tokens, whose inputs are huge.
    length = min(WINDOW, max(tokens // 16, 128)) if scheme == "w8a8" else WINDOW
    length = min(length, getattr(skeleton.family.text, "max_position_embeddings", length))
    return spread_windows(calibration.corpus, tokenizer, tokens, length, marks)


class Calibrated:
    """Rounded weights and changed tensors, which wait in `folder` for their shard to be written.

    Smoothing takes out of `targets` the layers that it cannot make fit for int8 inputs.
    """

    def __init__(self, targets: dict[Matrix, Target], folder: Path) -> None:
        self._targets, self._folder = targets, folder
        self._files: dict[str, Any] = {}
        self._kept: list[Matrix] = []
        self.errors: dict[Matrix, float] = {}  # Where the original is no longer what was rounded.

    @torch.no_grad()
    def round(self, model: Layerwise) -> None:
        for matrices in _progress(model, "Calibrating"):
            self._save(LayerRounding(matrices, self._targets).round(model), {})

    @torch.no_grad()
    def smooth(self, model: Layerwise) -> None:
        for matrices in _progress(model, "Smoothing"):
            layer = LayerSmoothing(model, matrices, self._targets)
            for unit in units_of(matrices):
                if unit[0] in self._targets and not layer.error_in_int8(unit) <= _MOST_ERROR:
                    self._kept.append(unit[0])
                    for matrix in unit:
                        del self._targets[matrix]
            rounded = []
            for matrix in filter(self._targets.__contains__, matrices):
                target, smoothed = self._targets[matrix], matrices[matrix].weight
                weight = round_matrix(smoothed, target.scheme, target.dtype)
                self.errors[matrix] = relative_error(smoothed, weight)
                rounded.append((matrix, weight.to("cpu")))
            self._save(rounded, layer.changed_tensors())

    def _save(
        self, rounded: Iterable[tuple[Matrix, QuantizedWeight]], tensors: dict[str, torch.Tensor]
    ) -> None:
        for matrix, weight in rounded:
            tensors[f"{matrix.module}/codes"] = weight.codes.clone()
            tensors[f"{matrix.module}/scales"] = weight.scales
        if tensors:
            save_file(tensors, path := self._folder / f"{len(self._files)}.safetensors")
            self._files |= dict.fromkeys(tensors, safe_open(path, "pt", backend="pread"))

    def tensor(self, name: str) -> torch.Tensor | None:
        return self._files[name].get_tensor(name) if name in self._files else None

    def weight(self, matrix: Matrix) -> QuantizedWeight | None:
        codes, scales = (self.tensor(f"{matrix.module}/{leaf}") for leaf in ("codes", "scales"))
        if codes is None or scales is None:
            return None
        return QuantizedWeight(self._targets[matrix].scheme, codes, scales)

    def remarks(self) -> Iterator[str]:
        if self._kept:
            yield (
                f"{len(self._kept)} layers stay in 16 bits, since smoothing does not make their "
                f"inputs fit int8 (such as {self._kept[0].module})."
            )
        plain = [m for m in self._targets if f"{m.module}/codes" not in self._files]
        experts = [m for m in self._targets if m.expert and m.expert[2] in DOWN]
        if experts and not self.errors:
            missed = len(set(experts).intersection(plain))
            yield (
                f"{missed} of {len(experts)} experts were never reached by the text"
                + (", and were rounded plainly (an MTP layer's always are)." if missed else ".")
            )
        if others := [m for m in plain if not m.expert and not m.is_table]:
            yield (
                f"{len(others)} linear layers see no text, and were rounded plainly "
                f"(such as {others[0].module})."
            )


def _progress(model: Layerwise, job: str) -> Iterable[Mapping[Matrix, Any]]:
    return tqdm(model, f"{job} on {model.skeleton.device}", len(model.layers), unit="layer")
