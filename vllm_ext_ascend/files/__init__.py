"""Safetensors folders, the hubs, and writes that are whole or absent."""
