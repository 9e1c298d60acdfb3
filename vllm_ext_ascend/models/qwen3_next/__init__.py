"""Qwen3-Next and its MTP drafter."""
