"""Carry a request's instruction to the renderer, and name the input at fault in a batch."""

from collections.abc import Callable, Iterator
from typing import Any

from vllm.exceptions import VLLMValidationError

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.models.wemm.renderer import INSTRUCTION
from vllm_ext_ascend.patching import wrap

# Clients of OpenAI's API may send tiktoken's ids, which would give wrong vectors with no error.
OWN_IDS = "model_token_ids"


def track_inputs(processor: Any) -> None:
    """Change one of vLLM's `PoolingIOProcessor`s, before its constructor binds `render`."""
    wrap(processor, "get_request_factory_online", _online)
    wrap(processor, "get_request_factory_offline", _offline)
    wrap(processor, "render", _render)


def _online(original: Callable[..., Any], context: Any) -> list[dict[str, Any]]:
    inputs, request = original(context), context.request
    if _holds_ids(getattr(request, "input", None)) and getattr(request, OWN_IDS, None) is not True:
        raise InputError(
            "the input is token ids, which may be another tokenizer's; send text (in LangChain, "
            f'pass check_embedding_ctx_length=False), or add "{OWN_IDS}": true if they are WeMM\'s'
        )
    options = getattr(request, "chat_template_kwargs", None) or {}
    instruction = options.get("instruction", getattr(request, "instruction", None))
    return [_noted(item, n, len(inputs), instruction, context) for n, item in enumerate(inputs)]


def _holds_ids(value: object) -> bool:
    return isinstance(value, int) or (isinstance(value, list) and any(map(_holds_ids, value)))


def _offline(original: Callable[..., Any], context: Any) -> tuple[Callable[[], Any], int]:
    inputs, count = original(context)
    extra = getattr(context.pooling_params, "extra_kwargs", None) or {}
    instruction = (extra.get("chat_template_kwargs") or {}).get("instruction")

    def noted() -> Iterator[dict[str, Any]]:
        return (_noted(item, n, count, instruction, context) for n, item in enumerate(inputs()))

    return noted, count


def _noted(
    item: dict[str, Any], index: int, count: int, instruction: object, context: Any
) -> dict[str, Any]:
    place = f"input[{index}]" if count > 1 else None
    if queries := getattr(context, "n_queries", None):
        place = f"queries[{index}]" if index < queries else f"documents[{index - queries}]"
        if index >= queries:  # A document keeps the vector that an index would hold.
            instruction = None
    return {**item, "wemm": (place, instruction)}


def _render(original: Callable[..., Any], item: dict[str, Any]) -> Any:
    place, instruction = item.get("wemm", (None, None))
    token = INSTRUCTION.set(instruction)
    try:
        return original(item)
    except (ValueError, VLLMValidationError) as error:
        if place is None:
            raise
        raise InputError(f"{place}: {error}") from error
    finally:
        INSTRUCTION.reset(token)
