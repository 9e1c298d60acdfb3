"""Make one decoder layer's inputs fit int8 with one scale a token (SmoothQuant, Xiao et al., 2023).

A huge input channel is divided by a factor where it is made, in a norm or in an earlier projection,
and the weights that read it are multiplied. Which module makes an input differs by family. So each
fold is tried on the layer, and undone unless the layer still computes the same.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm_ext_ascend.quantizer.experts import DOWN, UP, Matrix
from vllm_ext_ascend.quantizer.layerwise import Layerwise, output_of
from vllm_ext_ascend.quantizer.plan import Target
from vllm_ext_ascend.quantizer.rounding import divisors
from vllm_ext_ascend.quantizer.routing import Routed
from vllm_ext_ascend.quantizer.skeleton import Held

# How much of an input's size may move into the weights.
_STRENGTHS = (0.35, 0.5, 0.65, 0.8)
_MOST_FACTOR = 256
_JUDGED_TOKENS = 256
# The projections whose last rows make the input of another in the same module.
_MAKERS = {
    **dict.fromkeys(DOWN, (*UP, "gate_up_proj")),
    **dict.fromkeys(("o_proj", "out_proj", "dense"), ("v_proj", "qkv_proj")),
    "output_linear": ("input_linear",),
}
Scaled = list[tuple[torch.Tensor, torch.Tensor]]  # Tensors in the model, and their new values.


class LayerSmoothing:
    """Its constructor smooths the current layer of `model`."""

    def __init__(
        self, model: Layerwise, matrices: Mapping[Matrix, Held], targets: Mapping[Matrix, Target]
    ) -> None:
        self._skeleton, self._layer = model.skeleton, model.layer
        self._matrices, self._targets = matrices, targets
        self._held: dict[Any, list[Matrix]] = defaultdict(list)
        for matrix, held in matrices.items():
            self._held[held.module].append(matrix)
        self._experts = {
            module: Routed(module, {matrix: matrices[matrix].weight for matrix in held})
            for module, held in self._held.items()
            if held[0].expert and held[0] in targets and not isinstance(module, torch.nn.Linear)
        }
        # Of the first batch: what each reader of a matrix was given, and what each norm gave.
        self._seen: dict[Any, torch.Tensor] = {}
        self._largest: dict[Any, torch.Tensor] = {}
        self._call: Any = None
        self._norm_calls: dict[Any, Any] = {}
        self._changed: set[int] = set()
        self._observe(model)
        self._expected = self._outputs()
        for experts in self._experts.values():  # First, while they fit the inputs that were seen.
            self._try(list(_expert_changes(experts)))
        for module in [module for module in self._seen if len(self._held.get(module, ())) == 1]:
            self._fold_into_projection(module)
        for module in [module for module in self._seen if module not in self._held]:
            self._fold_into_norm(module)

    def error_in_int8(self, unit: Sequence[Matrix]) -> float:
        """Return the root mean square over tokens of the outputs' relative error.

        Experts are not judged: each has a small share of a token, and they are most of a model.
        """
        held = [self._matrices[matrix] for matrix in unit]
        if unit[0].expert or (x := self._seen.get(held[0].module)) is None:
            return 0.0
        # The start of each window, since a first token's inputs are far larger than any other's.
        x = x.view(self._windows, -1, x.shape[-1]) if not len(x) % self._windows else x[None]
        x = x[:, : max(_JUDGED_TOKENS // len(x), 1)].flatten(0, 1).float()
        weight = torch.cat([each.weight for each in held]).float()
        exact = x @ weight.T
        lost = (_int8(x) @ _int8(weight).T - exact).square_().sum(1)
        return float((lost / divisors(exact.square_().sum(1))).mean().sqrt())

    def changed_tensors(self) -> dict[str, torch.Tensor]:
        """Return the changed tensors that stay dense, as the checkpoint stores them."""
        skeleton, tensors = self._skeleton, {}
        source, number = skeleton.source, list(skeleton.layers).index(self._layer)
        for name in skeleton.names[number]:
            parent, _, leaf = (skeleton.family.locate(name)[0] or "").rpartition(".")
            parameter = getattr(skeleton.family.modules[parent], leaf)
            matrices = source.matrices_in.get(name, [])
            if _address(parameter) not in self._changed or self._targets.keys() & matrices:
                continue
            tensors[name] = tensor = source.read(name)
            for matrix in matrices:
                matrix.cut_from(tensor).copy_(self._matrices[matrix].weight)
            if not matrices:
                tensor.copy_(parameter)
        return tensors

    def _observe(self, model: Layerwise) -> None:
        def called(layer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            self._call = self._call or tree_map_only(
                torch.Tensor, torch.clone, (arguments, keywords)
            )

        def read(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            given = [*arguments, *keywords.values()]
            if module in self._experts:
                self._experts[module].observe(given)
            self._see(module, given[0])

        def made(norm: Any, arguments: Any, keywords: Any, output: Any) -> None:
            self._norm_calls.setdefault(norm, (arguments, keywords))
            self._see(norm, output)

        hooks = [self._layer.register_forward_pre_hook(called, with_kwargs=True)]
        for module in self._layer.modules():
            weight = getattr(module, "weight", None)
            if module in self._held:
                hooks.append(module.register_forward_pre_hook(read, with_kwargs=True))
            elif isinstance(weight, torch.nn.Parameter) and weight.ndim == 1:
                hooks.append(module.register_forward_hook(made, with_kwargs=True))
        model.run(final=True)
        for hook in hooks:
            hook.remove()
        self._windows = len(_tensors(self._call)[0])

    def _see(self, module: Any, x: Any) -> None:
        if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel():
            x = x.reshape(-1, x.shape[-1])
            if module not in self._seen:
                self._seen[module] = x.clone()
            largest = x.abs().amax(0).float()
            self._largest[module] = self._largest.get(module, largest).maximum(largest)

    def _outputs(self) -> list[torch.Tensor]:
        """Run the layer on the first window."""

        def first(tensor: torch.Tensor) -> torch.Tensor:
            return (tensor[:1] if tensor.shape[:1] == (self._windows,) else tensor).clone()

        for cut in (first, torch.clone):  # Its arguments need not have a dimension for windows.
            arguments, keywords = tree_map_only(torch.Tensor, cut, self._call)
            keywords = {
                k: copy.copy(v) if isinstance(v, Mapping) else v for k, v in keywords.items()
            }
            try:
                return _tensors(output_of(keywords, self._layer.forward(*arguments, **keywords)))
            except (RuntimeError, IndexError, ValueError):
                continue
        return []

    def _fold_into_norm(self, norm: Any) -> None:
        x = self._seen[norm]
        readers = [m for m in self._held if m in self._seen and _same(self._seen[m], x)]
        matrices = [m for reader in readers for m in self._held[reader] if not _is_down(m)]
        rounded = [self._matrices[m].weight for m in matrices if m in self._targets]
        if not rounded or norm.weight.shape != x.shape[1:]:
            return
        wanted = _factors(x, self._largest[norm], rounded)
        offset = self._offset(norm)
        gain = norm.weight.float() + offset
        weight = (gain / wanted - offset).to(self._skeleton.stored_dtype)
        # Only what the stored weight can express may move.
        usable = (weight.float() + offset) * gain > 0
        factors = (gain / (weight.float() + offset)).where(usable, 1)
        changes = [(norm.weight.data, weight.where(usable, norm.weight)), *_bias(norm, factors)]
        changes += [(w, w * factors) for w in (self._matrices[m].weight for m in matrices)]
        if self._try(changes, exact=not offset):
            for module in (norm, *readers):
                self._seen[module] = self._seen[module] / factors

    def _offset(self, norm: Any) -> int:
        """Some norms multiply by one more than their weight, so a weight of zero silences none."""
        weight, (arguments, keywords) = norm.weight.data, self._norm_calls[norm]
        norm.weight.data = torch.zeros_like(weight)
        output = norm.forward(*arguments, **keywords).flatten(0, -2)
        norm.weight.data = weight
        return int(not output.eq(output[0]).all())

    def _fold_into_projection(self, module: Any) -> None:
        (matrix,), x = self._held[module], self._seen[module]
        parent, _, leaf = matrix.module.rpartition(".")
        makers = {f"{parent}.{name}" for name in _MAKERS.get(leaf, ())}
        maker = next((held for m, held in self._matrices.items() if m.module in makers), None)
        if maker is None or matrix not in self._targets:
            return
        weight, text = self._matrices[matrix].weight, self._skeleton.family.text
        # Heads that share their values share their factors.
        heads = 1 if leaf in DOWN or leaf == "output_linear" else text.num_attention_heads
        shared = 1 if heads == 1 else getattr(text, "num_key_value_heads", None) or heads
        if matrix.columns % heads or heads % shared:
            return

        def tied(values: torch.Tensor) -> torch.Tensor:
            grouped = values.view(shared, heads // shared, -1)
            return grouped.amax(1, keepdim=True).expand_as(grouped).flatten()

        factors = _factors(x, self._largest[module], [weight], tied)
        rows = factors.view(shared, heads // shared, -1)[:, 0].flatten()
        if len(made := maker.weight[-len(rows) :]) == len(rows):
            changes = [(weight, weight * factors), (made, made / rows[:, None])]
            if self._try(changes + _bias(maker.module, rows)):
                self._seen[module] = x / factors

    def _try(self, changes: Scaled, exact: bool = True) -> bool:
        """Changes are `exact` if their factors are powers of two."""
        originals = [tensor.clone() for tensor, _ in changes]
        for tensor, values in changes:
            tensor.copy_(values)
        limit = max(torch.finfo(self._skeleton.dtype).eps * (0.5 if exact else 2), 1e-3)
        errors = list(map(_usual_error, self._outputs(), self._expected))
        if errors and all(error <= limit for error in errors):
            self._changed.update(_address(tensor) for tensor, _ in changes)
            return True
        for (tensor, _), original in zip(changes, originals, strict=True):
            tensor.copy_(original)
        return False


def _expert_changes(experts: Routed) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for number in experts.reached():
        x, _ = experts.inputs(number, activated=True)
        up, down = (experts.weights[m] for m in (experts.ups[number][-1], experts.downs[number]))
        factors = _factors(x, x.abs().amax(0).float(), [down])
        yield from ((down, down * factors), (up, up / factors[:, None]))


def _factors(
    x: torch.Tensor,
    largest: torch.Tensor,
    weights: Sequence[torch.Tensor],
    tied: Callable[[torch.Tensor], torch.Tensor] = torch.clone,
) -> torch.Tensor:
    """Return the factor of each channel, at the strength that leaves the least noise.

    Factors are powers of two, which change no weight's digits. None enlarges an input, since a
    channel that is quiet in this text need not be in another.
    """
    x, size = x.float(), torch.cat(list(weights)).float().abs_()
    energy, peaks = size.square().sum(0), tied(size.amax(0))
    peaks, largest = peaks.clamp_(min=float(peaks.median()) / 4), tied(largest)
    signal = divisors(x.square() @ energy)

    def noise(factors: torch.Tensor) -> float:
        smooth = x / factors
        of_inputs = (_int8(smooth) - smooth).square_() @ (energy * factors.square())
        steps = (size * factors).amax(1).div_(127).square_().sum() / 12
        return float(((of_inputs + smooth.square_().sum(1) * steps) / signal).mean())

    candidates = [torch.ones_like(peaks)]
    for strength in _STRENGTHS:
        raw = largest**strength / divisors(peaks) ** (1 - strength)
        relative = (raw / divisors(raw.quantile(0.25))).clamp_(1, _MOST_FACTOR)
        candidates.append(relative.log2_().round_().exp2_())
    return min(candidates, key=noise)


def _int8(rows: torch.Tensor) -> torch.Tensor:
    steps = divisors(rows.abs().amax(1, keepdim=True) / 127)
    return (rows / steps).round_().mul_(steps)


def _bias(module: Any, factors: torch.Tensor) -> Scaled:
    if not isinstance(bias := getattr(module, "bias", None), torch.Tensor):
        return []
    last = bias.data[-len(factors) :]
    return [(last, last / factors)]


def _is_down(matrix: Matrix) -> bool:
    return bool(matrix.expert and matrix.expert[2] in DOWN)


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and torch.equal(one.float(), other.float())


def _usual_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """Return a bound for most tokens, since a router's near ties may fall either way."""
    got, expected = (each.float().reshape(-1, each.shape[-1]) for each in (got, expected))
    errors = (got - expected).norm(dim=1) / divisors(expected.norm(dim=1))
    return float(errors.quantile(0.9))


def _tensors(tree: Any) -> list[torch.Tensor]:
    found = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return [tensor for tensor in found if tensor.is_floating_point() and tensor.ndim]


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
