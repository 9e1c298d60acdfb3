"""Safetensors folders, the hub, corpora, and writes that are whole or absent."""
