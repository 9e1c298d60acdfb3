"""Which layer gets which scheme, and how its weights are rounded."""
