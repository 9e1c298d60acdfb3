"""Add the routes to vLLM's server."""

import json
import uuid
from argparse import Namespace
from collections.abc import Awaitable, Callable
from datetime import datetime, timezone
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from starlette import exceptions
from starlette.datastructures import State
from starlette.requests import ClientDisconnect
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.utils.api_utils import (
    load_aware_call,
    validate_json_request,
    with_cancellation,
)
from vllm.exceptions import VLLMValidationError

from vllm_ext_ascend.chat import Chat
from vllm_ext_ascend.decisions import choice, openai, systemone
from vllm_ext_ascend.decisions.bodies import read_body, with_body
from vllm_ext_ascend.decisions.fitting import service, wire
from vllm_ext_ascend.decisions.scorer import Scorer
from vllm_ext_ascend.decisions.serving import Decisions
from vllm_ext_ascend.decisions.stock import body_for_stock
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head import spec
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.plugin.features import DECISIONS
from vllm_ext_ascend.plugin.versions import load_chat_template, require_supported

Handler = Callable[[Request], Awaitable[Response]]
_CLIENT_CLOSED_REQUEST = 499


class DecisionRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Any]:
        ours: Handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            state, handler = request.app.state, ours
            model = state.engine_client.model_config
            try:
                body = await read_body(request, model.max_model_len)
            except ClientDisconnect:
                return Response(status_code=_CLIENT_CLOSED_REQUEST)
            decisions = state.ext_ascend_decisions
            find = decisions.scorer.methods.heads.find if isinstance(decisions, Decisions) else None
            passed = not spec.resolved(model) and body_for_stock(state, self.path, body, find)
            if passed:
                handler, body = state.ext_ascend_replaced[self.path], passed
            try:
                response = await handler(with_body(request, body))
            except exceptions.HTTPException as error:
                # vLLM gives its own shape only to FastAPI's subclass.
                raise HTTPException(error.status_code, error.detail) from error
            response.headers["x-typesafe-request-id"] = uuid.uuid4().hex
            return response

        return handle


router = APIRouter()


def _add_route(path: str, answer: Callable[..., Any], request_type: Any, reply_type: Any) -> None:
    @with_cancellation
    @load_aware_call
    async def respond(request: Any, raw_request: Request) -> Response:
        try:
            reply = await answer(request, Decisions.of(raw_request))
            return JSONResponse(reply.model_dump(exclude_unset=True))
        except InputError as error:
            parameter = getattr(error, "parameter", None)
            raise VLLMValidationError(str(error), parameter=parameter) from error

    async def decide(request: request_type, raw_request: Request) -> Response:
        # vLLM's wrapper gives None for a client that has hung up.
        return await respond(request, raw_request) or Response(status_code=_CLIENT_CLOSED_REQUEST)

    router.add_api_route(
        path,
        decide,
        methods=["POST"],
        description=answer.__doc__ or "Return the model's probability for each option.",
        dependencies=[Depends(validate_json_request)],
        response_model=reply_type,
        responses={status: {"model": ErrorResponse} for status in (400, 404, 413)},
        route_class_override=DecisionRoute,
    )


_add_route("/v1/choice", choice.answer, choice.ChoiceRequest, choice.ChoiceResponse)
_add_route(
    "/v1/systemone", systemone.answer, systemone.SystemOneRequest, systemone.SystemOneResponse
)
_add_route("/v1/decisions", openai.answer, openai.DecisionsRequest, openai.DecisionsResponse)
_add_route(wire.SETUP, service.serve_setup, wire.SetupRequest, wire.Setup)
_add_route(wire.STATE, service.serve_state, wire.StateRequest, wire.State)


@router.get("/v1/heads")
async def list_heads(raw_request: Request) -> Response:
    """The fitted heads that are served, and the files that were refused."""
    heads = Decisions.of(raw_request).scorer.methods.heads
    served = [*filter(None, [heads.compact]), *(head for _, head in sorted(heads.served.items()))]
    listed = [
        {
            "name": head.title,
            "question": head.wording.question,
            "classes": list(head.classes),
            "threshold": head.threshold,
            "hash": head.digest,
        }
        for head in served
    ]
    # Escaped to ASCII, since a file's name need not be valid UTF-8.
    reply = json.dumps({"object": "list", "data": listed, "refused": heads.refused})
    return Response(reply, media_type="application/json")


@router.get("/v1/models")
async def show_available_models(raw_request: Request) -> Response:
    """vLLM's list, and the same under the key that typesafe-sdk reads."""
    reply = await raw_request.app.state.ext_ascend_replaced["/v1/models"](raw_request)
    listed = json.loads(reply.body)
    listed["models"] = [
        {
            "name": card["id"],
            "description": f"{card['root']}, served by vLLM",
            "release_date": str(datetime.fromtimestamp(card["created"], timezone.utc).date()),
        }
        for card in listed["data"]
    ]
    return JSONResponse(listed, headers={"x-typesafe-request-id": uuid.uuid4().hex})


class ChoicePlugin:
    name = "ext_ascend"
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        require_supported("Decisions")
        # Both of the plugin's names may be in VLLM_PLUGINS.
        if hasattr(app.state, "ext_ascend_decisions"):
            return
        app.state.ext_ascend_decisions = "the server is still starting"
        paths = {getattr(route, "path", None) for route in router.routes}
        replaced = [r for r in app.routes if isinstance(r, APIRoute) and r.path in paths]
        app.state.ext_ascend_replaced = {r.path: r.get_route_handler() for r in replaced}
        for route in replaced:
            app.router.routes.remove(route)
        app.include_router(router)

    async def init_state(self, engine_client: EngineClient, state: State, args: Namespace) -> None:
        if isinstance(getattr(state, "ext_ascend_decisions", None), Decisions):
            return
        chat = Chat.of_renderer(
            engine_client.renderer,
            load_chat_template(args.chat_template),
            args.default_chat_template_kwargs,
            args.chat_template_content_format,
        )
        try:
            DECISIONS.require()
            scorer = Scorer(engine_client.vllm_config, chat)
        except InputError as error:
            if spec.beside(engine_client.model_config):
                raise
            # The server's other routes still work, so these say why they do not.
            state.ext_ascend_decisions = f"decisions are unavailable: {error}"
            logger.warning(state.ext_ascend_decisions)
            return
        decisions = Decisions(engine_client, state.openai_serving_models, scorer)
        await decisions.start()
        state.ext_ascend_decisions = decisions
