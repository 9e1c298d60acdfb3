"""What Transformers can tell of a model from its config alone: its defaults and its tensors."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm_ext_ascend.files.shards import Header
from vllm_ext_ascend.planning.stored import Stored

_LAYER = re.compile(r".*?\.layers\.\d+(?=\.)")
# LongCat's drafter has one of a layer's two attentions and dense MLPs, and no experts.
_NOT_IN_LONGCATS_DRAFTER = re.compile(r"\.(1|mlp)\.")
_MTP_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
_ALWAYS_MTP = ("qwen3_next", "longcat_flash")
# Where a plan goes by a checkpoint's names, and Transformers has others. They apply in this order.
_AS_PUBLISHED = {
    "deepseek_v4": {
        **{"self_attn.": "attn.", "compressor.indexer.": "indexer.compressor."},
        **{"compressor.q_b_proj": "wq_b", "compressor.scorer.": "", "position_bias": "ape"},
        **{"q_a_proj": "wq_a", "q_b_proj": "wq_b", "o_a_proj": "wo_a", "o_b_proj": "wo_b"},
        **{"kv_proj": "wkv", "compressor.gate_proj": "compressor.wgate"},
    },
    "glm5_next_text": {"forget_gate.": ""},
}


def completed(stored: Stored) -> Stored:
    """A published config may leave out whatever its class assumes."""
    from vllm_ext_ascend.quantizer.family import settled_config

    logging.getLogger("transformers").setLevel(logging.ERROR)  # It advises on running the model.
    settled = settled_config(stored.config) if stored.model_type != "transformer" else None
    config = {**stored.config, **settled.to_dict()} if settled else stored.config
    whole = replace(stored, config=config)
    drafts = bool(stored.value(*_MTP_COUNTS) or whole.model_type in _ALWAYS_MTP)
    return replace(whole, imagine=lambda: _tensors(stored.config, whole, drafts))


def _tensors(config: Mapping[str, Any], stored: Stored, drafts: bool) -> dict[str, Header]:
    from vllm_ext_ascend.quantizer.family import Family

    dense = {key: value for key, value in config.items() if key != "quantization_config"}
    if (family := Family.of(dense, ())) is None:
        return {}
    tensors = {}
    for name, parameter in family.state.items():
        first, *others = parameter.shape or (1,)
        # LongCat's stack also has places for the experts that have no weights.
        stacked = len(others) == 2 and ".experts." in name and stored.experts
        tensors[name] = Header("BF16", (stored.experts if stacked else first, *others))
    tensors |= _drafter(tensors, stored) if drafts else {}
    for own, published in _AS_PUBLISHED.get(stored.model_type, {}).items():
        tensors = {name.replace(own, published): header for name, header in tensors.items()}
    return tensors


def _drafter(tensors: Mapping[str, Header], stored: Stored) -> dict[str, Header]:
    """Transformers has no MTP block. It is like the last layer that attends, after one matrix."""
    attending = (name for name in tensors if ".self_attn." in name)
    last = [match[0] for match in map(_LAYER.match, attending) if match][-1:]
    width = stored.value("hidden_size")
    found = {"mtp.eh_proj.weight": Header("BF16", (width, 2 * width))}
    longcat = stored.model_type == "longcat_flash"
    if longcat:
        found["mtp.embed_tokens.weight"] = Header("BF16", (stored.value("vocab_size"), width))
    for name, header in tensors.items() if last else ():
        own = name.removeprefix(f"{last[0]}.")
        if own != name and not (longcat and _NOT_IN_LONGCATS_DRAFTER.search(f".{own}")):
            found[f"mtp.layers.0.{own}"] = header
    return found
