"""How large a plan's safetensors files will be. The figure is never too small."""

import math
from collections.abc import Mapping

from vllm_ext_ascend.quantizer.experts import Matrix
from vllm_ext_ascend.quantizer.plan import Target
from vllm_ext_ascend.quantizer.source import Source

# In a file's header: a tensor's entry besides its module's name, and all else.
_ENTRY, _HEADER = 128, 64


def file_bytes(source: Source, targets: Mapping[Matrix, Target]) -> int:
    total = _HEADER * len(source.checkpoint.shards)
    for name, header in source.headers.items():
        if matrices := source.matrices_in.get(name):
            total += sum(matrix_bytes(source, matrix, targets.get(matrix)) for matrix in matrices)
        if not matrices or targets.keys().isdisjoint(matrices):
            # A fused tensor that stays dense keeps any rows that no expert reads.
            others = math.prod(header.shape) - sum(m.rows * m.columns for m in matrices or ())
            total += others * header.bits // 8 + (_ENTRY + len(name)) * (not matrices)
    return total


def matrix_bytes(source: Source, matrix: Matrix, target: Target | None) -> int:
    entry = _ENTRY + len(matrix.module)
    if target is None:
        return entry + matrix.rows * matrix.columns * source.dtype(matrix.tensor).itemsize
    scheme = target.scheme
    scales = 1 if target.one_scale else matrix.rows * scheme.groups(matrix.columns)
    codes = matrix.rows * matrix.columns * scheme.bits // 8
    return 3 * entry + codes + scales * target.dtype.itemsize


def readable(size: int) -> str:
    """It rounds up, so that a least size can be given back as a budget."""
    unit, name = (2**30, "GiB") if size >= 2**34 else (2**20, "MiB")
    unit, name = (2**10, "KiB") if size < 2**22 else (unit, name)
    return f"{math.ceil(size / unit * 10) / 10:.1f} {name}"
