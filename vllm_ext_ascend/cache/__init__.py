"""The KV cache in int8. On Ascend it is rotated, and its scales come from a pass at start-up."""
