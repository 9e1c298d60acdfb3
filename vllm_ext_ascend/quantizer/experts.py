"""Find the matrices of a checkpoint, with routed experts one by one however they are stored."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import FLOATS, Header
from vllm_ext_ascend.quantizer.family import Family

_EXPERT = re.compile(r"(.*\bexperts)\.(\d+)\.(\w+)")
_FUSED = re.compile(r"(.*\bexperts)\.(gate_up_proj|up_proj|down_proj)")
UP, DOWN = ("up_proj", "w3"), ("down_proj", "w2")


@dataclass(frozen=True)
class Matrix:
    """A module's weight, and the source `tensor` that holds it, alone or among other experts."""

    module: str
    tensor: str
    rows: int
    columns: int
    first_row: int | None = None  # In its expert's slice of a fused tensor.
    transposed: bool = False

    @property
    def expert(self) -> tuple[str, int, str] | None:
        """Return the module that holds a layer's experts, this one's number, and the projection."""
        match = _EXPERT.fullmatch(self.module)
        return (match[1], int(match[2]), match[3]) if match else None

    @property
    def is_table(self) -> bool:
        return self.module.rpartition(".")[2] == "embed_tokens"

    def cut_from(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.first_row is None or self.expert is None:
            return tensor
        whole = tensor[self.expert[1]]
        return (whole.T if self.transposed else whole)[self.first_row :][: self.rows]


def find_matrices(headers: Mapping[str, Header], family: Family | None) -> list[Matrix]:
    matrices = []
    fused: dict[str, dict[str, str]] = defaultdict(dict)
    for name, header in headers.items():
        if header.dtype not in FLOATS or 0 in header.shape:
            continue
        if len(header.shape) == 2 and name.endswith(".weight"):
            rows, columns = header.shape
            matrices.append(Matrix(name.removesuffix(".weight"), name, rows, columns))
        elif len(header.shape) == 3:
            path = family.locate(name)[0] if family else None
            if match := _FUSED.fullmatch(path or name):
                parent = re.sub(r"(\.experts)?\.\w+$", "", name.removesuffix(".weight"))
                fused[f"{parent}.experts"][match[2]] = name
    numbered = family and any(".w1." in pattern for pattern in family.merged)
    leaves = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
    for block, names in fused.items():
        # Experts with biases (gpt-oss) interleave their rows, and no loader takes them one by one.
        if f"{block}.down_proj_bias" not in headers:
            matrices += _split(block, names, headers, leaves)
    return matrices


def _split(
    block: str, names: Mapping[str, str], headers: Mapping[str, Header], leaves: tuple[str, ...]
) -> Iterable[Matrix]:
    gated = "up_proj" not in names
    first = "gate_up_proj" if gated else "up_proj"
    if absent := {first, "down_proj"} - names.keys():
        raise InputError(f"{block}.{absent.pop()} is missing; copy or download the model again")
    count, hidden, width = headers[names["down_proj"]].shape
    transposed = headers[names[first]].shape[1:] != ((1 + gated) * width, hidden)
    if transposed:
        hidden, width = width, hidden
    # LongCat's first projection may have rows for identity experts too, which nothing reads.
    stored, *shape = headers[names[first]].shape
    if stored < count or shape[:: -1 if transposed else 1] != [(1 + gated) * width, hidden]:
        raise InputError(
            f"{names[first]} is {headers[names[first]]}, which does not fit "
            f"{names['down_proj']}; copy or download the model again"
        )
    for expert in range(count):
        module = f"{block}.{expert}."
        if gated:
            yield Matrix(module + leaves[0], names[first], width, hidden, 0, transposed)
        yield Matrix(module + leaves[1], names[first], width, hidden, gated * width, transposed)
        yield Matrix(module + leaves[2], names["down_proj"], hidden, width, 0, transposed)


def check_experts(matrices: Iterable[Matrix], family: Family | None, declared: int) -> None:
    """Refuse a layer that lacks an expert, or one projection of an expert."""
    found: dict[str, dict[tuple[int, str], Matrix]] = defaultdict(dict)
    for matrix in matrices:
        if expert := matrix.expert:
            found[expert[0]][expert[1:]] = matrix
    counts = {block: _count(held.values(), family) for block, held in found.items()}
    # A drafter's layer, which Transformers does not build, has as many as the others.
    usual = max(counts.values(), default=0) or declared
    leaves = sorted({leaf for held in found.values() for _, leaf in held})
    for block, held in found.items():
        for number in range(counts[block] or usual or max(held)[0] + 1):
            for leaf in leaves:
                if (number, leaf) not in held:
                    raise InputError(
                        f"{block}.{number}.{leaf}.weight is missing; "
                        "copy or download the model again"
                    )


def _count(matrices: Iterable[Matrix], family: Family | None) -> int:
    """Return how many experts Transformers builds where these go, or 0 if it does not say."""
    for matrix in matrices:
        if family and (path := family.locate(matrix.tensor)[0]) and path.endswith(".down_proj"):
            return len(family.state[path])
    return 0
