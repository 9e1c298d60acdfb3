"""Hand a model's own loader each quantized module in a form that it can take."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch

from vllm_ext_ascend.files.loading import Weights
from vllm_ext_ascend.weights.conversion import decoded
from vllm_ext_ascend.weights.layout import Layout, Role, StoredModule


@dataclass
class WeightConverter:
    """Modules go by their stored names. Those that are `held` pass as they are stored.

    An `expanded` one is decoded, so the loader sees what the dense checkpoint would give it. The
    tensors of a `by_rows` one get a first dimension of rows. Only the `biased` have a use for a
    bias of zeros.
    """

    layout: Layout
    dtype: torch.dtype
    held: set[str] = field(default_factory=set)
    expanded: dict[str, StoredModule] = field(default_factory=dict)
    by_rows: dict[str, StoredModule] = field(default_factory=dict)
    biased: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        # A module's tensors may lie in two files, or come in two updates.
        self._arrived: defaultdict[str, dict[str, torch.Tensor]] = defaultdict(dict)

    def __call__(self, weights: Weights) -> Weights:
        for name, tensor in weights:
            parent, _, leaf = name.rpartition(".")
            module = self.expanded.get(parent) or self.by_rows.get(parent)
            if module is None or leaf not in module.leaves:
                if not (leaf == "bias" and self._is_padding(parent, tensor)):
                    yield name, tensor
                continue
            tensor, role = self.layout.convert(module, leaf, tensor), module.leaves[leaf]
            if parent in self.expanded:
                arrived = self._arrived[parent]
                arrived[leaf] = tensor.to("cpu", copy=True)  # Some loaders reuse their buffers.
                if len(arrived) == len(module.leaves):
                    dense = decoded(module, self._arrived.pop(parent))
                    yield f"{parent}.weight", dense.to(self.dtype)
            elif role is not Role.NONE:
                yield name, tensor.expand(module.rows, -1)

    def _is_padding(self, module: str, bias: torch.Tensor) -> bool:
        ours = module in self.held or module in self.expanded
        return self.layout.pads_biases and ours and module not in self.biased and not bias.any()
