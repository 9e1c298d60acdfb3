"""Files on disk: checkpoints, head files and the quantizer. Nothing here imports vLLM."""
