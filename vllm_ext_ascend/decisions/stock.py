"""Say which requests go to vLLM's own scorer, which has two of the routes from 0.35.

The choice never depends on a request's size, so one more option cannot change who answers.
"""

import json
from collections.abc import Callable
from typing import Any

from starlette.datastructures import State

from vllm_ext_ascend.decisions.serving import SDK_MODEL
from vllm_ext_ascend.decisions.systemone import MEDIA

# Where vLLM keeps each route's handler, which is None for a model that it does not support.
_HANDLERS = {
    "/v1/systemone": "serving_structured_decisions",
    "/v1/decisions": "openai_serving_decisions",
}
_ONLY_VLLMS = (*MEDIA, "joint", "chat_template_kwargs")


def body_for_stock(
    state: State, path: str, body: bytes, find_head: Callable[[str], Any] | None
) -> bytes | None:
    """Return the body to pass on, or None if the request is for this plugin's scorer."""
    handler = getattr(state, _HANDLERS.get(path, ""), None)
    if handler is None:
        return None
    from vllm.entrypoints.openai.decisions.strategies import NextTokenStrategy

    # Any other strategy is for a model that was trained on vLLM's prompt, or that has no logits.
    made_for_it = type(handler.strategy) is not NextTokenStrategy
    try:
        request = json.loads(body)
        questions, method = request["questions"], request.pop("method", None)
        names = questions if isinstance(questions, dict) else [q.get("name") for q in questions]
        unasked = made_for_it or any(map(request.get, _ONLY_VLLMS))
        if not (method == "vllm" or (method is None and unasked)):
            return None
        if find_head and any(find_head(name) for name in names if name):
            return None
        if request.get("model") == SDK_MODEL and SDK_MODEL not in handler.models.lora_requests:
            request["model"] = handler.models.model_name()
        return json.dumps(request).encode()
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None  # Ours says what is wrong.
