"""The `fp8_int4` quantization method for vLLM."""
