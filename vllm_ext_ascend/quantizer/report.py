"""What `quantize` did, for the terminal and for the model card."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.quantizer.experts import Matrix
from vllm_ext_ascend.quantizer.plan import Target
from vllm_ext_ascend.weights.scheme import Inputs


@dataclass
class Report:
    """File sizes, and each compressed matrix's error: |decoded - original| / |original|."""

    scheme: str
    bytes_before: int = 0
    bytes_after: int = 0
    errors: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    calibration: str = ""  # How it was calibrated, as a sentence.
    caveat: str = ""
    notes: list[str] = field(default_factory=list)

    def add(self, matrix: Matrix, target: Target, error: float) -> None:
        self.errors[kind_of(matrix, target)][f"{matrix.module}.weight"] = error

    def lines(self) -> Iterator[str]:
        for kind, errors in self.errors.items():
            worst = max(errors, key=errors.__getitem__)
            yield (
                f"{len(errors):5} × {kind}: mean relative error "
                f"{statistics.mean(errors.values()):.4f}, worst {errors[worst]:.4f} ({worst})"
            )
        yield from filter(None, [self.calibration, *self.notes, self.caveat])

    def note_in_card(self, card: Path, model: str) -> None:
        """Put the scheme at the top of the model card, below its metadata."""
        name = Path(model).resolve().name if Path(model).is_dir() else model
        layout = "which needs that plugin" if self.scheme == METHOD else "as compressed-tensors"
        kinds = ", ".join(f"{len(errors)} × {kind}" for kind, errors in self.errors.items())
        method = self.calibration or "Not calibrated."
        note = (
            f"> `{name}`, quantized by vllm-ext-ascend to `{self.scheme}`, {layout}: {kinds}. "
            f"{method} {self.caveat}{' ' * bool(self.caveat)}Any figures below are the original's."
            "\n\n"
        )
        lines = card.read_bytes().splitlines(keepends=True) if card.exists() else []
        fences = [n for n, line in enumerate(lines) if line.strip(b"\xef\xbb\xbf \r\n") == b"---"]
        at = fences[1] + 1 if len(fences) > 1 and fences[0] == 0 else 0
        card.write_bytes(b"".join([*lines[:at], b"\n" * bool(at), note.encode(), *lines[at:]]))


def kind_of(matrix: Matrix, target: Target) -> str:
    scheme = target.scheme
    what = "embedding" if matrix.is_table else "expert matrix" if matrix.expert else "linear"
    inputs = f", for {'rotated ' * bool(scheme.rotation)}int8 inputs"
    codes = "FP8" if scheme.fp8 else scheme.weights
    return f"{codes} {what}{inputs * (scheme.inputs is Inputs.INT8)}"
