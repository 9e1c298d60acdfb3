"""Who loads a checkpoint, how each layer is held, and whether it fits. No torch and no vLLM."""
