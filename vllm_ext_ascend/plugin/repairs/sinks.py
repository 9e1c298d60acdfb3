"""Give attention with sinks on Ascend the window that the model was trained with.

A window counts the token itself. vllm-ascend passes it as CANN's `pre_tokens`, which does not.
"""

from typing import Any


def after_init(attention: Any) -> None:
    if attention.sinks is not None and attention.sliding_window:
        attention.sliding_window -= 1
