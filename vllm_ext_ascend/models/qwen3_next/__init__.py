"""Qwen3-Next and its MTP drafter."""

# Whether they get their NPU layers. It is kept in hf_config, a part of the compile cache's key.
NPU_LAYERS = "ext_ascend_npu_layers"
