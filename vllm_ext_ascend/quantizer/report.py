"""What `quantize` did, for the terminal and for the model card."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.quantizer.experts import Matrix
from vllm_ext_ascend.quantizer.plan import Target
from vllm_ext_ascend.quantizer.rounding import row_blocks
from vllm_ext_ascend.weights.weight import QuantizedWeight


@dataclass
class Report:
    """File sizes, and each compressed matrix's error: |decoded - original| / |original|."""

    scheme: str
    bytes_before: int = 0
    bytes_after: int = 0
    errors: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    calibration_tokens: int = 0
    caveat: str = ""
    notes: list[str] = field(default_factory=list)

    def add(
        self, matrix: Matrix, target: Target, original: torch.Tensor, weight: QuantizedWeight
    ) -> None:
        lost = whole = 0.0
        for at in row_blocks(original):
            block = original[at].float()
            lost += float(weight[at].dequantize().sub_(block).square_().sum())
            whole += float(block.square().sum())
        if self.scheme != METHOD:
            kind = f"{target.scheme} {'expert matrix' if matrix.expert else 'linear'}"
        elif target.scheme.fp8:
            kind = "FP8 linear" if target.one_scale else "FP8 embedding"
        else:
            kind = "int4 linear"
        self.errors[kind][f"{matrix.module}.weight"] = math.sqrt(lost / whole) if whole else 0.0

    def lines(self) -> Iterator[str]:
        for kind, errors in self.errors.items():
            worst = max(errors, key=errors.__getitem__)
            yield (
                f"{len(errors):5} × {kind}: mean relative error "
                f"{statistics.mean(errors.values()):.4f}, worst {errors[worst]:.4f} ({worst})"
            )
        yield from filter(None, [*self.notes, self.caveat])

    def note_in_card(self, card: Path, model: str) -> None:
        """Put the scheme at the top of the model card, below its metadata."""
        name = Path(model).resolve().name if Path(model).is_dir() else model
        layout = "which needs that plugin" if self.scheme == METHOD else "as compressed-tensors"
        kinds = ", ".join(f"{len(errors)} × {kind}" for kind, errors in self.errors.items())
        tokens = self.calibration_tokens
        method = f"Calibrated (GPTQ) on {tokens:,} tokens" if tokens else "Not calibrated"
        note = (
            f"> `{name}`, quantized by vllm-ext-ascend to `{self.scheme}`, {layout}: {kinds}. "
            f"{method}. {self.caveat}{' ' * bool(self.caveat)}Any figures below are the original's."
            "\n\n"
        )
        lines = card.read_bytes().splitlines(keepends=True) if card.exists() else []
        fences = [n for n, line in enumerate(lines) if line.strip(b"\xef\xbb\xbf \r\n") == b"---"]
        at = fences[1] + 1 if len(fences) > 1 and fences[0] == 0 else 0
        card.write_bytes(b"".join([*lines[:at], b"\n" * bool(at), note.encode(), *lines[at:]]))
