"""Serve WeMM with its own input format, if it is quantized or its architecture is asked for."""

from vllm_ext_ascend.patching import Hook

HOOKS = [
    Hook(
        "vllm.config.vllm:VllmConfig.try_verify_and_update_config",
        "models.wemm.startup:check_config",
        "Refuses options under which WeMM would give other vectors.",
    ),
    Hook(
        "vllm.renderers.registry:RendererRegistry.load_renderer",
        "models.wemm.startup:load_renderer",
        "WeMM has an input format of its own, and vLLM picks a renderer by tokenizer alone.",
    ),
    Hook(
        "vllm.entrypoints.pooling.base.io_processor:PoolingIOProcessor.__init__",
        "models.wemm.startup:create_io_processor",
        "A renderer sees neither a request's instruction nor an input's place in its batch.",
    ),
]
