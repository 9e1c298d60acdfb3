"""Quantized weights as layers of vLLM and of Transformers."""
