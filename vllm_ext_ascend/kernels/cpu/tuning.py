"""Choose a variant for each number of tokens, by timing them once on this machine."""

import dataclasses
import functools
import hashlib
import math
import time
from collections.abc import Callable, Mapping

import torch

from vllm_ext_ascend.kernels.base import Matmul
from vllm_ext_ascend.kernels.cpu import cache
from vllm_ext_ascend.kernels.cpu.library import Library, NativeMatmul, Variant
from vllm_ext_ascend.weights.scheme import Inputs

# A timed count stands for those after the one before it. One matrix stands for all shapes.
COUNTS = (1, 2, 4, 6, 8, 12, 16, 32, 64, 256)
_ROWS, _COLUMNS, _ROTATION = 256, 4096, 128
_ROUNDS = 5
# A variant is out of a race once it has twice been this many times slower than the best.
_HOPELESS = 1.5
# One that is this many times slower at many tokens does not race at still more.
_FAR = 4


@dataclasses.dataclass(frozen=True)
class Choice:
    """Variants by token count, up to the last of `COUNTS`. `native` has no `EXPANDED`."""

    best: bytes
    native: bytes


def choose(library: Library, matmul: Matmul, in_strips: bool) -> Choice:
    scheme = matmul.scheme.weights
    if matmul.scheme.inputs is not Inputs.FLOAT:
        rotation = matmul.scheme.rotation and _ROTATION
        scheme = dataclasses.replace(scheme, inputs=Inputs.INT8_IF_FASTER, rotation=rotation)
    standard = Matmul(scheme, _ROWS, _COLUMNS, matmul.dtype, torch.bfloat16)
    return _choose(library, standard, in_strips)


@functools.cache
def _choose(library: Library, matmul: Matmul, in_strips: bool) -> Choice:
    native_matmul = NativeMatmul(library, matmul, in_strips)
    key = f"{matmul} {in_strips} {COUNTS} {native_matmul.variants} {torch.__version__}"
    name = f"{library.name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.choice"
    for _, content in cache.find(name):
        return Choice(content[: len(content) // 2], content[len(content) // 2 :])
    with library.one_thread(), torch.no_grad():
        choice = _measure(native_matmul, matmul)
    next(cache.keep(name, choice.best + choice.native), None)
    return choice


def _measure(native_matmul: NativeMatmul, matmul: Matmul) -> Choice:
    scheme = matmul.scheme
    groups = _ROWS, scheme.groups(_COLUMNS)
    ones = functools.partial(torch.ones, device="cpu")
    operands = [  # All alike, so they are the same in strips.
        ones(_ROWS, _COLUMNS * scheme.bits // 8, dtype=torch.uint8) * 0x35,
        ones(groups, dtype=matmul.scale_dtype),
        *([ones(groups, dtype=torch.int8)] if scheme.zero_points else []),
    ]
    variants = native_matmul.variants
    best, native = bytearray(), bytearray()
    for count in COUNTS:
        x = ones(count, _COLUMNS, dtype=matmul.dtype)
        # Torch's matmul is slow to warm up, and cannot repay decoding for a few tokens.
        rivals = [v for v in variants if v is not Variant.EXPANDED or count >= 32]
        seconds = race(
            {v: functools.partial(native_matmul.multiply, x, operands, None, v) for v in rivals}
        )
        ranking = sorted(seconds, key=seconds.__getitem__)
        fastest_native = next(v for v in ranking if v is not Variant.EXPANDED)
        if count >= 32:
            variants = [v for v in ranking if seconds[v] <= _FAR * seconds[fastest_native]]
        more = count + 1 - len(best)
        best.extend([ranking[0]] * more)
        native.extend([fastest_native] * more)
    return Choice(bytes(best), bytes(native))


def race(rivals: Mapping[Variant, Callable[[], object]]) -> dict[Variant, float]:
    """Return each one's least processor time, so that a busy machine keeps no wrong choice."""
    seconds = dict.fromkeys(rivals, math.inf)
    for turn in range(_ROUNDS):
        for variant, call in rivals.items():
            if turn < 2 or seconds[variant] < _HOPELESS * min(seconds.values()):
                # The library behind torch's matmul may have threads of its own.
                clock = time.process_time if variant is Variant.EXPANDED else time.thread_time
                start = clock()
                call()
                seconds[variant] = min(seconds[variant], clock() - start)
    return seconds
