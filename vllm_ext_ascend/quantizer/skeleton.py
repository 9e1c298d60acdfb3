"""A Transformers model with no weights, into which a checkpoint is loaded a part at a time."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from vllm_ext_ascend.errors import InputError, first_line
from vllm_ext_ascend.kernels.ascend.chips import turn_jit_off
from vllm_ext_ascend.quantizer.experts import UP, Matrix
from vllm_ext_ascend.quantizer.family import Family
from vllm_ext_ascend.quantizer.recipe import TURN_OFF
from vllm_ext_ascend.quantizer.source import Source


class Held(NamedTuple):
    """A matrix in the model: `parameter` itself, or one expert's rows of it."""

    module: Any
    parameter: torch.Tensor
    expert: int | None = None
    rows: slice = slice(None)
    transposed: bool = False

    def part_of(self, whole: torch.Tensor) -> torch.Tensor:
        """Cut it out of a tensor that is shaped like the parameter."""
        if self.expert is None:
            return whole
        return (whole.mT if self.transposed else whole)[self.expert, self.rows]

    @property
    def weight(self) -> torch.Tensor:
        return self.part_of(self.parameter.data)


class Skeleton:
    """`model` ends in the output layer, and `backbone` is the part that holds the `layers`."""

    def __init__(self, source: Source, device: torch.device) -> None:
        if source.family is None:
            raise InputError(
                f"Transformers does not have the model of {source.model}, and its own code is "
                f"never run; {TURN_OFF}"
            )
        turn_jit_off(device)
        self.source, self.device = source, device
        self.family = family = Family(copy.deepcopy(source.family.model))
        self.model = family.model.eval().requires_grad_(False)
        stacks = {
            path: sum(parameter.numel() for parameter in module.parameters())
            for path, module in family.modules.items()
            if isinstance(module, torch.nn.ModuleList) and family.in_language_model(path)
        }
        if not stacks:
            raise InputError(f"{type(self.model).__name__} has no list of layers; {TURN_OFF}")
        stack = max(stacks, key=stacks.__getitem__)
        self.layers = family.modules[stack]
        inside, self.backbone = family.part_of(stack)
        head = self.model.get_output_embeddings()
        self._head = next((path for path, m in family.modules.items() if m is head), None)
        self.names: dict[int | str, list[str]] = defaultdict(list)
        for name in source.headers:
            path = family.locate(name)[0] or ""
            if path.startswith(f"{stack}."):
                self.names[int(path.removeprefix(f"{stack}.").split(".")[0])].append(name)
            elif path.startswith(f"{self._head}."):
                self.names["head"].append(name)
            elif path and path.startswith(inside):
                self.names["shared"].append(name)
        self.stored_dtype = source.dtype(next(n for n in self.names[0] if source.matrices_in[n]))
        fast = self.stored_dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
        self.dtype = self.stored_dtype if device.type != "cpu" or fast else torch.float32

    def load_shared(self, head: bool = False) -> dict[Matrix, Held]:
        """Load all that lies outside the layers. The output layer is needed only for logits."""
        for module in self.backbone.modules():  # Rotary tables and the like are not stored.
            if buffers := dict(module.named_buffers(recurse=False)):
                for name, buffer in buffers.items():
                    setattr(module, name, torch.zeros_like(buffer, device=self.device))
                self.backbone._init_weights(module)
        held = self._load(self.names["shared"] + self.names["head"] * head)
        for path, table in self.family.tied_tables().items():
            if self.model.get_parameter(path).is_meta:
                parent, _, leaf = path.rpartition(".")
                setattr(self.family.modules[parent], leaf, self.model.get_parameter(table))
        return held

    def load_layer(self, number: int) -> dict[Matrix, Held]:
        return self._load(self.names[number])

    def drop_layer(self, number: int) -> None:
        for module in self.layers[number].modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                empty = torch.empty_like(parameter, device="meta")
                setattr(module, name, torch.nn.Parameter(empty, requires_grad=False))

    @contextlib.contextmanager
    def running(self, job: str, way_out: str = TURN_OFF) -> Iterator[None]:
        """Name the cause if the model's code fails."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # Each family has errors of its own.
            raise InputError(
                f"{type(self.model).__name__} cannot {job} on {self.device} "
                f"({type(error).__name__}: {first_line(error)}); try another --device, or {way_out}"
            ) from error

    def _load(self, names: Iterable[str]) -> dict[Matrix, Held]:
        held = {}
        for name in names:
            path, as_stored = self.family.locate(name)
            parent, _, leaf = (path or "").rpartition(".")
            module, tensor = self.family.modules[parent], self.source.read(name)
            parameter, matrices = getattr(module, leaf), self.source.matrices_in.get(name, [])
            if not isinstance(parameter, torch.nn.Parameter):
                setattr(module, leaf, tensor.to(self.device))
            elif parameter.ndim == 3 and matrices:
                if parameter.is_meta:
                    empty = torch.empty(parameter.shape, dtype=self.dtype, device=self.device)
                    parameter = self._set(module, leaf, empty)
                for matrix in matrices:
                    _, number, projection = matrix.expert or ("", 0, "")
                    rows = slice(-matrix.rows, None) if projection in UP else slice(matrix.rows)
                    turned = getattr(module, "is_transposed", as_stored and matrix.transposed)
                    held[matrix] = Held(module, parameter, number, rows, turned)
                    held[matrix].weight.copy_(matrix.cut_from(tensor))
            elif as_stored:
                held |= dict.fromkeys(matrices, Held(module, self._set(module, leaf, tensor)))
            else:
                raise InputError(
                    f"Transformers rearranges {name}, so it cannot be calibrated; {TURN_OFF}"
                )
        return held

    def _set(self, module: torch.nn.Module, name: str, tensor: torch.Tensor) -> torch.Tensor:
        parameter = torch.nn.Parameter(tensor.to(self.device, self.dtype), requires_grad=False)
        setattr(module, name, parameter)
        return parameter


def find_device(name: str | None) -> torch.device:
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.ones(1, device=name.lower()).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"--device {name} cannot be used ({first_line(error)[:100]}); give cpu, cuda or npu"
        ) from error
