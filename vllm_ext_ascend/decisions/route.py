"""Add the route to vLLM's server."""

from argparse import Namespace
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from jinja2 import TemplateError
from starlette.datastructures import State
from starlette.types import Message
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.utils.api_utils import (
    load_aware_call,
    validate_json_request,
    with_cancellation,
)
from vllm.exceptions import VLLMValidationError
from vllm.renderers.hf import resolve_chat_template

from vllm_ext_ascend.compat import load_chat_template, require_supported
from vllm_ext_ascend.decisions.prompt import ChatPrompt, option_labels
from vllm_ext_ascend.decisions.protocol import ChoiceRequest, ChoiceResponse
from vllm_ext_ascend.decisions.serving import Chooser
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head import spec
from vllm_ext_ascend.logs import logger

# Far more than the JSON of any prompt that fits the context.
_BODY_BYTES = 2**16
_BODY_BYTES_A_TOKEN = 64


class BoundedRoute(APIRoute):
    """Stops reading a body as soon as it is too large for any prompt."""

    def get_route_handler(self) -> Callable[[Request], Any]:
        handle: Callable[[Request], Awaitable[Response]] = super().get_route_handler()

        async def bounded(request: Request) -> Response:
            context = request.app.state.engine_client.model_config.max_model_len
            limit, size = _BODY_BYTES + _BODY_BYTES_A_TOKEN * context, 0

            async def receive() -> Message:
                nonlocal size
                message = await request.receive()
                size += len(message.get("body", b""))
                if size > limit:
                    detail = f"the body is over {limit} bytes, more than the context can hold"
                    raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, detail)
                return message

            return await handle(Request(request.scope, receive))

        return bounded


router = APIRouter(route_class=BoundedRoute)


@router.post(
    "/v1/choice",
    dependencies=[Depends(validate_json_request)],
    response_model=ChoiceResponse,
    responses={400: {"model": ErrorResponse}, 413: {"model": ErrorResponse}},
)
@with_cancellation
@load_aware_call
async def create_choice(request: ChoiceRequest, raw_request: Request) -> Response:
    """Return the model's probability for each option, from one forward pass."""
    chooser = raw_request.app.state.ext_ascend_chooser
    if isinstance(chooser, str):
        raise VLLMValidationError(chooser)
    return JSONResponse((await chooser.choose(request)).model_dump())


class ChoicePlugin:
    name = "ext_ascend"
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        require_supported("/v1/choice")
        # Both of the plugin's names may be in VLLM_PLUGINS.
        if not hasattr(app.state, "ext_ascend_chooser"):
            app.state.ext_ascend_chooser = "the server is still starting"
            app.include_router(router)

    async def init_state(self, engine_client: EngineClient, state: State, args: Namespace) -> None:
        try:
            state.ext_ascend_chooser = _chooser(engine_client, args)
        except (InputError, TemplateError) as error:
            # The server's other routes still work, so this one says why it does not.
            state.ext_ascend_chooser = f"/v1/choice is unavailable: {error}"
            logger.warning(state.ext_ascend_chooser)


def _chooser(engine: EngineClient, args: Namespace) -> Chooser:
    model, tokenizer = engine.model_config, engine.renderer.tokenizer
    if not hasattr(tokenizer, "get_chat_template"):
        raise InputError("it needs a Hugging Face tokenizer; pass --tokenizer-mode hf")
    given = load_chat_template(args.chat_template)
    template = resolve_chat_template(tokenizer, given, None, model_config=model)
    prompt = ChatPrompt(tokenizer, template, args.default_chat_template_kwargs or {})
    head = spec.resolved(model)
    rows = (head["token_ids"], head["labels"]) if head else (None, None)
    return Chooser(engine, prompt, option_labels(tokenizer, *rows))
