"""Faults of vLLM that give wrong answers with no error, mended for every model."""
