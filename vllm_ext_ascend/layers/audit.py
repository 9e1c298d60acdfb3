"""See that a load uses every stored tensor and fills every parameter. vLLM checks little of it."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_ext_ascend.errors import InputError, first_line
from vllm_ext_ascend.files import mistral
from vllm_ext_ascend.files.loading import Weights, load_checked, require_all
from vllm_ext_ascend.layers import dense, ngram_table, quirks
from vllm_ext_ascend.layers.config import ExtAscendConfig
from vllm_ext_ascend.layers.experts.weights import DOWN, UP
from vllm_ext_ascend.layers.inventory import same_layer
from vllm_ext_ascend.layers.linear import QuantizedLinearMethod, padding_rows
from vllm_ext_ascend.layers.load_tracer import LoadTracer
from vllm_ext_ascend.layers.report import report_expanded
from vllm_ext_ascend.layers.weight_converter import WeightConverter
from vllm_ext_ascend.patching import wrap
from vllm_ext_ascend.weights.layout import Role

_CACHE_LEAVES = {
    *("kv_scale", "prob_output_scale"),
    *(f"{part}_{kind}" for part in "qkv" for kind in ("scale", "zero_point")),
}
_MAY_BE_UNUSED = re.compile(
    r"""
      \.(inv_freq | (cos|sin)_cached | position_ids | num_batches_tracked) $  # computed again
    | \.(attn | attention)\.(masked_)?bias $                                  # causal masks
    | \.[kv]_(proj | norm)\. | \.indexer\.                # which a layer may borrow
    """,
    re.VERBOSE,
)


def check_loading(
    model: nn.Module,
    config: ExtAscendConfig,
    converter: WeightConverter | None,
    whole: bool,
    drafter: bool = False,
) -> None:
    """Check each tensor as it loads, and if `whole`, that the first load leaves nothing out.

    A drafter is offered the target's tensors too, and may borrow its tables and norms later. So
    only its experts and the layers on this plugin's kernels are held to that.
    """
    quirks.divide_activations(model, config.inventory.divided)
    for name, module in config.inventory.unheld.items():
        if converter and name not in converter.held:
            converter.expanded[name] = module
            report_expanded(name, str(module.scheme))
    pieces = _pieces(model, drafter) if whole else {}

    def load(original: Callable[[Weights], set[str] | None], weights: Weights) -> set[str] | None:
        nonlocal whole
        idle: set[str] = set()

        def converted(checked: Weights) -> Weights:
            checked = quirks.split_dense_stacks(model, quirks.offer_tables(model, checked))
            sound = quirks.place_routing_biases(model, _sound(checked, config, idle))
            sound = ngram_table.for_this_rank(model, sound)
            return converter(sound) if converter else sound

        if not whole:
            return load_checked(lambda checked: original(converted(checked)), weights)
        whole, tracer = False, LoadTracer(model.parameters())  # Later loads may be partial updates.

        def watched(checked: Weights) -> set[str] | None:
            try:
                return tracer.watch(original, converted(checked))
            except Exception as error:
                module, _, leaf = tracer.current.rpartition(".")
                if (
                    converter
                    and module in converter.held
                    and leaf in config.inventory.modules[module].leaves
                ):
                    _blame_the_loader(model, tracer.current, error)
                if tracer.current and "no module or parameter named" in str(error):
                    raise _surplus(model, tracer.current) from error
                raise

        loaded = load_checked(watched, weights)
        unused = _unused(tracer, idle)
        _require_filled(model, pieces, tracer, loaded or (), [] if drafter else unused)
        if not drafter:
            _refuse_surplus(model, tracer.taken, unused)
        return loaded

    wrap(model, "load_weights", load)


def _blame_the_loader(model: nn.Module, name: str, error: Exception) -> None:
    """The tensor's header has passed every check, so the file is not at fault."""
    if not isinstance(error, InputError) and "memory" not in repr(error).lower():
        cause = first_line(error).partition(". ")[0]
        raise InputError(
            f"vLLM's {type(model).__name__} cannot load {name} in this layout ({cause}); "
            "use a checkpoint that leaves this layer dense"
        ) from error


def _sound(weights: Weights, config: ExtAscendConfig, idle: set[str]) -> Weights:
    """Check scales under their stored names, and drop those of an 8-bit KV cache.

    The tensors that change no result are added to `idle`.
    """
    for name, tensor in (view for pair in weights for view in config.inventory.stacks.split(*pair)):
        parent, _, leaf = mistral.usual_leaf(name).rpartition(".")
        if config.layout and name.endswith(".qscale_act"):  # For inputs, or for a cache.
            continue
        if config.layout and (module := config.inventory.modules.get(parent)):
            config.layout.check(module, leaf, tensor)
            if module.leaves.get(leaf) is Role.NONE:
                idle.add(name)
        if leaf.endswith("bias") and not tensor.any():
            idle.add(name)
        if not (config.layout and leaf in _CACHE_LEAVES):
            yield name, tensor


def _unused(tracer: LoadTracer, idle: set[str]) -> list[str]:
    """Leave out what is rightly so, such as the experts of other ranks."""
    in_use = set(map(_part_of, tracer.taken))
    sets_of_experts = {part.rpartition(".")[0] for part in in_use if ".experts." in part}
    spare = tracer.taken | tracer.declined | idle
    names = (n for n in tracer.offered if n not in spare and not _MAY_BE_UNUSED.search(n))
    return [
        name
        for name in names
        if (part := _part_of(name)) in in_use or part.rpartition(".")[0] not in sets_of_experts
    ]


def _pieces(model: nn.Module, drafter: bool) -> dict[str, int]:
    """Return the parameters that a checkpoint must fill, each with the number of its pieces."""
    pieces = {}
    for name, parameter in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        layer: Any = model.get_submodule(path)
        method = getattr(layer, "quant_method", None)
        # Ascend derives copies of its own, and rounding computes the scales.
        if not parameter.numel() or ".ascend_" in name or leaf.endswith(dense.SCALE):
            continue
        owner = model.get_submodule(path.rpartition(".")[0])
        if isinstance(layer, RoutedExperts):
            if leaf.startswith((UP, DOWN)):
                gated = leaf.startswith(UP) and layer.moe_config.is_act_and_mul
                pieces[name] = len(parameter) * (1 + gated)
        elif drafter and not isinstance(method, QuantizedLinearMethod):
            continue
        elif isinstance(layer, LinearBase):
            # No tensor fills the last piece. Before vLLM 0.35, only Kimi's attention said so.
            padded = bool(padding_rows(layer) or getattr(owner, "in_proj_padding", 0))
            pieces[name] = len(getattr(layer, "output_sizes", [0])) - padded
        elif ngram_table.is_owner(owner) and leaf == "weight":
            pieces[name] = len(ngram_table.own_shards(owner))
        # Attention has a method too, for the scales of its cache.
        elif method is None or isinstance(layer, VocabParallelEmbedding):
            pieces[name] = 1
    return pieces


def _require_filled(
    model: nn.Module,
    pieces: Mapping[str, int],
    tracer: LoadTracer,
    reported: Collection[str],
    unused: Sequence[str],
) -> None:
    unfilled = {}
    for name, parameter in model.named_parameters():
        if writes := tracer.writes(parameter):
            # Padding may stay as it is, and one tensor may hold several pieces.
            if len(writes) < pieces.get(name, 0) and sum(writes) < parameter.nbytes:
                unfilled[name] = f"a part of {name}"
        # A loader may replace a parameter, or vouch for its initial value.
        elif name in pieces and name not in reported:
            unfilled[name] = name
    for name, lack in unfilled.items():
        if stray := next((each for each in unused if same_layer(name, each)), None):
            raise InputError(
                f"vLLM's {type(model).__name__} has no place for {stray}, and leaves {lack} "
                "unfilled; use a checkpoint that names this layer's tensors as the original does"
            )
    require_all(unfilled.values(), ())


def _refuse_surplus(model: nn.Module, taken: Collection[str], unused: Sequence[str]) -> None:
    """A part that is unused as a whole is another rank's, a drafter's, or turned off."""
    in_use = set(map(_part_of, taken))
    if name := next((name for name in unused if _part_of(name) in in_use), None):
        raise _surplus(model, name)


def _surplus(model: nn.Module, name: str) -> InputError:
    return InputError(
        f"{name} is surplus: vLLM's {type(model).__name__} has no place for it; use the "
        "config.json that belongs to this checkpoint, or a vLLM that knows a tensor of that name"
    )


def _part_of(name: str) -> str:
    """Return a tensor's expert or numbered layer, or else its module."""
    match = re.match(r".*\.\d+(?=\.)", name)
    return match[0] if match else name.rpartition(".")[0]
