"""Decide which tensors of a dense checkpoint become FP8 or int4."""

import fnmatch
import re
from collections.abc import Mapping, Sequence

from vllm_ext_ascend.constants import GROUP_SIZE
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import FLOATS, Header
from vllm_ext_ascend.weights.fp8_int4 import Kind

# Matrices that stay as they are, by their module's name.
_KEPT = re.compile(
    r"""
      (^|\.) (mtp\w* | experts | router) (\.|$)           # drafters, routed experts, routers
    | (^|\.) (gate | shared_expert_gate) (\.wg)? $        # more routers
    | (^|\.) (lm_head | score | classifier | pooler) (\.|$) | ^(output | head) $   # heads
    | (^|\.) (\w*(embed|_emb)\w* | wte | wpe | shared | relative_attention_bias) $  # tables
    | (^|\.) \w*norm\w* $
    | (^|\.) kv_b_proj $                                  # latent attention reads it as dense
    """,
    re.VERBOSE,
)
_FP8 = re.compile("self_attn|linear_attn|down_proj")


def plan(
    headers: Mapping[str, Header], layers: int | None, keep: Sequence[str] = ()
) -> dict[str, Kind]:
    """Return the kind of each weight to compress, for a backbone of this many `layers`."""
    matrices = {
        name.removesuffix(".weight"): header.shape[1]
        for name, header in headers.items()
        if name.endswith(".weight") and len(header.shape) == 2 and header.dtype in FLOATS
    }
    kept = set()
    for pattern in keep:
        if not (matches := fnmatch.filter(matrices, f"*{pattern.removesuffix('.weight')}*")):
            raise InputError(f"--keep {pattern} matches no matrix; give part of a module's name")
        kept.update(matches)
    kinds = {
        f"{module}.weight": kind
        for module, columns in matrices.items()
        if module not in kept and (kind := _kind(module, columns, layers))
    }
    if not kinds:
        raise InputError("the checkpoint has no linear layer or embedding left to quantize")
    return kinds


def _kind(module: str, columns: int, layers: int | None) -> Kind | None:
    # DeepSeek and GLM store their MTP block as one more layer than the config counts.
    index = re.match(r"model\.(?:language_model\.)?layers\.(\d+)\.", module)
    if index and layers is not None and int(index[1]) >= layers:
        return None
    if module.rpartition(".")[2] == "embed_tokens" and "mtp" not in module:
        return Kind.FP8_EMBEDDING
    if _KEPT.search(module):
        return None
    return Kind.FP8 if _FP8.search(module) or columns % GROUP_SIZE else Kind.INT4
