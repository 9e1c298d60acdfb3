"""Leave to vLLM 0.35's own routes what they can answer, so that loading ours changes nothing."""

import json
from collections.abc import Container
from typing import Any

from starlette.datastructures import State

from vllm_ext_ascend.decisions.serving import SDK_MODEL

# Where vLLM keeps each route's handler, which is None for a model that it does not support.
_HANDLERS = {
    "/v1/systemone": "serving_structured_decisions",
    "/v1/decisions": "openai_serving_decisions",
}


def body_for_stock(state: State, path: str, body: bytes, heads: Container[str]) -> bytes | None:
    """Return the body to pass on, or None if the request is for this plugin's scorer."""
    handler = getattr(state, _HANDLERS.get(path, ""), None)
    if handler is None:
        return None
    try:
        request = json.loads(body)
        questions = request["questions"]
        names = questions if isinstance(questions, dict) else [q.get("name") for q in questions]
        if "method" in request or _too_many(questions, handler.limits):
            return None
        if any(name in heads for name in names):
            return None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None  # Ours says what is wrong.
    if request.get("model") == SDK_MODEL and SDK_MODEL not in handler.models.lora_requests:
        return json.dumps(request | {"model": handler.models.model_name()}).encode()
    return body


def _too_many(questions: Any, limits: Any) -> bool:
    return len(questions) > limits.max_questions or any(
        len(question.get("criteria") or question.get("choices") or ()) > limits.max_options
        for question in (questions.values() if isinstance(questions, dict) else questions)
    )
