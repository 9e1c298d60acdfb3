"""Matmuls on quantized weights. They know no file and no vLLM layer."""
