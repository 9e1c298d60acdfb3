"""A quantized weight as Transformers sees it, on the same kernels."""
