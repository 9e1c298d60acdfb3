"""Where the plugin enters vLLM. Every vLLM process reads this, so it imports nothing heavy.

Each wrapper does nothing unless a setting or a checkpoint asks for it.
"""

import functools
import importlib
from types import ModuleType

from vllm_ext_ascend import compat
from vllm_ext_ascend.decisions import hooks as decision_hooks
from vllm_ext_ascend.draft import hooks as draft_hooks
from vllm_ext_ascend.files import hooks as file_hooks
from vllm_ext_ascend.layers import hooks as layer_hooks
from vllm_ext_ascend.models import CLASSES
from vllm_ext_ascend.models.wemm import ARCHITECTURE as WEMM
from vllm_ext_ascend.models.wemm import hooks as wemm_hooks
from vllm_ext_ascend.patching import Hook, after_import

HOOKS = [
    Hook(
        "vllm.config.vllm:VllmConfig.try_verify_and_update_config",
        "lifecycle:read_settings",
        "The one step that every front end takes with a whole config, before any worker starts.",
    ),
    Hook(
        "vllm.model_executor.model_loader.base_loader:BaseModelLoader.create_model",
        "lifecycle:create_model",
        "Swaps leaves of any model class, between its construction and its weights.",
    ),
    Hook(
        "vllm.sampling_params:SamplingParams.verify",
        "lifecycle:verify_request",
        "Refuses a request for tokens that a compact head lacks.",
    ),
    Hook(
        "vllm.transformers_utils.config:HFConfigParser.parse",
        "models.longcat.published:parse_config",
        "LongCat-Flash's config names no model_type, so 0.30 would need its remote code.",
        when=compat.needs_model_type,
    ),
    Hook(
        "vllm_ascend.worker.worker:NPUWorker.reload_weights",
        "models.norms:fold_after_reload",
        "A reload may write to a norm's weight directly, and leave its folded copy behind.",
    ),
    *file_hooks.HOOKS,
    *layer_hooks.HOOKS,
    *draft_hooks.HOOKS,
    *wemm_hooks.HOOKS,
    *decision_hooks.HOOKS,
]


@functools.cache
def install() -> None:
    after_import("vllm.model_executor.layers.quantization", _register_quantization)
    after_import("vllm.model_executor.models.registry", _register_models)
    after_import("vllm.model_executor.models.config", _register_config_steps)
    for hook in HOOKS:
        hook.install()


def _register_quantization(_: ModuleType) -> None:
    importlib.import_module(f"{__package__}.layers.config")


def _register_models(registry: ModuleType) -> None:
    for architecture, path in CLASSES.items():
        registry.ModelRegistry.register_model(architecture, f"{__package__}.models.{path}")


def _register_config_steps(config: ModuleType) -> None:
    config.MODELS_CONFIG_MAP[WEMM] = config.MODELS_CONFIG_MAP["Qwen3_5ForConditionalGeneration"]
