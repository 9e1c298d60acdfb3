"""What only vLLM 0.30 needs. Once the floor rises, this folder is deleted."""
