"""What a kernel is: it says which matmuls it takes, prepares a weight once, and multiplies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from vllm_ext_ascend.weights.scheme import Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
Operands = Sequence[torch.Tensor]
Limits = Iterator[tuple[object, str]]
LINEARS, EXPERTS = "linear layers", "experts"


@dataclass(frozen=True)
class Matmul:
    """Inputs of `dtype`, times a weight of `rows` by `columns` whose scales are `scale_dtype`."""

    scheme: Scheme
    rows: int
    columns: int
    dtype: torch.dtype
    scale_dtype: torch.dtype

    def __str__(self) -> str:
        dtypes = f"{self.dtype} with {self.scale_dtype} scales".replace("torch.", "")
        return f"{self.scheme}, {self.rows} × {self.columns}, {dtypes}"

    @classmethod
    def of(cls, weight: QuantizedWeight, dtype: torch.dtype) -> "Matmul":
        return cls(weight.scheme, weight.rows, weight.columns, dtype, weight.scales.dtype)


class Kernel(ABC):
    """One instance serves all the layers that have its `matmul`, and holds none of their tensors.

    A device's package lists its classes, best first, in `kernels(device)`. That function raises
    RuntimeError if the device cannot have them.
    """

    name: ClassVar[str]
    layers: ClassVar[Sequence[str]] = (LINEARS, EXPERTS)
    dtypes: ClassVar[Sequence[torch.dtype]] = FLOATS  # Of its inputs.
    # Whether `prepare` does work the size of the weight, which rules out doing it for each call.
    repacks: ClassVar[bool] = False
    # Whether `apply` rotates its inputs itself. Any other kernel is given them rotated.
    rotates: ClassVar[bool] = False
    # Relative error that its method adds to that of rounding to the dtype.
    slack: float = 0.0
    # Whether a compiled model uses `call_operator`, in place of `apply` behind an opaque operator.
    has_operator = False

    def __init__(self, matmul: Matmul, device: torch.device) -> None:
        self.matmul, self.device = matmul, device
        self.key = f"{self.name}: {matmul}, on {device}"

    @classmethod
    def limits(cls, matmul: Matmul, experts: bool) -> Limits:
        """For each case that it cannot take, yield whether this is one, and the case's name."""
        return iter(())

    @classmethod
    def refusal(cls, matmul: Matmul, *, experts: bool = False) -> str | None:
        """Say why it does not take a matmul, if it does not."""
        if (layers := EXPERTS if experts else LINEARS) not in cls.layers:
            return f"it takes no {layers}"
        if matmul.dtype not in cls.dtypes:
            return f"it takes no {matmul.dtype} inputs".replace("torch.", "")
        cases = (case for holds, case in cls.limits(matmul, experts) if holds)
        return next((f"it takes no {case}" for case in cases), None)

    def prepare(self, weight: QuantizedWeight) -> Operands:
        """Return the tensors that `apply` reads. A layer keeps these, and drops the weight."""
        stored = (weight.codes, weight.scales, weight.zeros)
        return [tensor for tensor in stored if tensor is not None]

    def prepare_experts(self, stacked: QuantizedWeight) -> Operands:
        """Like `prepare`, for experts' weights along a first dimension."""
        return stack_each(self.prepare, stacked)

    @abstractmethod
    def apply(self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None) -> torch.Tensor:
        """Return `x @ W.T + bias`. `x` is a contiguous, non-empty matrix; `bias` has its dtype."""

    def call_operator(
        self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Return `x @ W.T + bias` as a matrix, in a form that suits the compiler better."""
        raise NotImplementedError

    def apply_experts(self, x: torch.Tensor, ids: torch.Tensor, stacked: Operands) -> torch.Tensor:
        """Return (tokens, picks, rows): each token's input times each expert that `ids` picks.

        `x` is (tokens, columns), or (tokens, picks, columns) for an input to each pick. `stacked`
        holds the experts' operands along a first dimension. A negative id gives zeros.
        """
        inputs = x if x.ndim == 3 else x.unsqueeze(1).expand(*ids.shape, -1)
        out = x.new_zeros((*ids.shape, self.matmul.rows))
        for expert in ids[ids >= 0].unique().tolist():
            picked = ids == expert
            out[picked] = self.apply(inputs[picked], [t[expert] for t in stacked], None)
        return out

    def token_counts(self) -> Sequence[int]:
        """Return one count for each path through `apply`. The check at load runs them all."""
        return (3,)

    def rounds_inputs(self, tokens: int) -> bool:
        """Whether this many tokens are rounded to int8, for which the check must allow."""
        return False

    @property
    def label(self) -> str:
        """Its name in the log."""
        return self.name

    def variant(self, tokens: int) -> str:
        """Name the path that this many tokens take, for `doctor` and benchmarks."""
        return self.label


def stack_each(
    prepare: Callable[[QuantizedWeight], Operands], stacked: QuantizedWeight
) -> list[torch.Tensor]:
    """Prepare one expert at a time, so that the device holds no second copy of them all."""
    experts, stacks = len(stacked.codes), list[torch.Tensor]()
    for expert in range(experts):
        operands = prepare(stacked[expert])
        stacks = stacks or [tensor.new_empty((experts, *tensor.shape)) for tensor in operands]
        for stack, tensor in zip(stacks, operands, strict=True):
            stack[expert] = tensor
    return stacks
