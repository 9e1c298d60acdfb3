"""Routed experts that stay quantized: their weights, and a method for each kind of device."""
