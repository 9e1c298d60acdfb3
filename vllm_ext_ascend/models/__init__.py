"""Subclasses of model classes."""

CLASSES = {
    "Qwen3NextForCausalLM": "qwen3_next.model:Qwen3NextForCausalLM",
    "Qwen3NextMTP": "qwen3_next.mtp:Qwen3NextMTP",
    "LongcatFlashForCausalLM": "longcat.model:LongcatFlashForCausalLM",
    "LongCatFlashMTPModel": "longcat.mtp:LongCatFlashMTP",
    "WeMMEmbedding": "wemm.engine:WeMMEmbedding",
}
