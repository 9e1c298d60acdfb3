"""Tell vllm-ascend's config step what it cannot know about a checkpoint that this plugin loads."""

from collections.abc import Callable
from typing import Any

from vllm.config import ModelConfig, VllmConfig

from vllm_ext_ascend.constants import LOADER, METHOD
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.plugin import versions
from vllm_ext_ascend.weights.scheme import W8A8, Scheme

_FUSION, _WITH_SHARED_EXPERTS = "enable_fused_mc2", 3


def detect_quantization(original: Callable[[VllmConfig], None], vllm_config: VllmConfig) -> None:
    """Once a method is chosen, the original only logs: that the user chose it, or chose wrongly."""
    if not _is_ours(vllm_config.model_config):
        original(vllm_config)


def fit_options(original: Callable[[VllmConfig], None], vllm_config: VllmConfig) -> None:
    """Some of vllm-ascend's options read a layer's weights past its method."""
    original(config := vllm_config)
    if not (loaded := _loaded(config)):
        return
    extra = config.additional_config if isinstance(config.additional_config, dict) else {}
    if (extra.get("xlite_graph_config") or {}).get("enabled"):
        raise InputError(
            "xlite runs a model of its own, which cannot read the weights that this plugin loads; "
            "drop xlite_graph_config"
        )
    if extra.get("enable_dsa_cp") and _gathers_output_projections(config):
        raise InputError(
            "enable_dsa_cp joins the ranks' shares of o_proj, which this plugin quantizes with "
            "scales of their own; drop enable_dsa_cp, or use it on a node that only decodes"
        )
    # DeepSeek's loader goes by vLLM's count, and would leave vllm-ascend's spare experts empty.
    # From 0.35 on the vendor ignores these keys, and vLLM's --enable-eplb does the work.
    balancing = (extra.get("eplb_config") or {}) if versions.before("0.35") else {}
    if balancing.get("dynamic_eplb") and (spare := balancing.get("num_redundant_experts")):
        config.parallel_config.eplb_config.num_redundant_experts = spare
    experts = [scheme for model, method in loaded for scheme in _second_matmuls(model, method)]
    backend = config.kernel_config.moe_backend
    if experts and backend.startswith("deep_gemm_mega_moe"):
        raise InputError(
            f"--moe-backend {backend} cannot work: its fused operator cannot read the quantized "
            "experts that this plugin loads; drop --moe-backend"
        )
    if extra.get(_FUSION) and (other := next((each for each in experts if each != W8A8), None)):
        logger.warning("%s is turned off: it takes W8A8 experts, but these are %s", _FUSION, other)
        config.additional_config = extra | {_FUSION: 0}
    elif extra.get(_FUSION) == _WITH_SHARED_EXPERTS:
        raise InputError(
            f"{_FUSION} of {_WITH_SHARED_EXPERTS} reads the shared experts' weights itself, but "
            "this plugin holds them in another form; set it to 2"
        )


def _is_ours(model: ModelConfig) -> bool:
    return model.quantization in (LOADER, METHOD)


def _loaded(config: VllmConfig) -> list[tuple[ModelConfig, Any]]:
    """The options hold for the whole worker, so a drafter counts too."""
    target = config.model_config
    drafter = config.speculative_config and config.speculative_config.draft_model_config
    loaded = [(target, config.quant_config)] if _is_ours(target) else []
    if drafter and _is_ours(drafter) and drafter.model != target.model:
        loaded.append((drafter, VllmConfig.get_quantization_config(drafter, config.load_config)))
    return loaded


def _gathers_output_projections(config: VllmConfig) -> bool:
    """vllm-ascend ignores the option for attention that has no indexer."""
    model, transfer = config.model_config, config.kv_transfer_config
    prefills = transfer is None or transfer.is_kv_producer
    if not (_is_ours(model) and hasattr(model.hf_text_config, "index_topk") and prefills):
        return False
    names = config.quant_config.inventory.modules
    stored = any(name.endswith((".o_proj", ".wo_a", ".wo_b")) for name in names)
    return stored or config.quant_config.options.int8_weights


def _second_matmuls(model: ModelConfig, method: Any) -> set[Scheme]:
    """Return the schemes in which routed experts would hold their down projections."""
    modules = method.inventory.modules.items()
    stored = {(m.scheme, m.rows, m.columns) for name, m in modules if ".experts." in name}
    if method.options.int8_weights and model.is_moe and not stored:
        stored = {(None, model.get_hidden_size(), model.get_hidden_size())}
    return {method.options.experts(*each, model.dtype, second=True) for each in stored}
