"""The routes of the server."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client.exposition import choose_encoder
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Send

from ..core.errors import UserError
from ..prompts.openai import Endpoint
from .access import TENANT_SCOPE_KEY, AccessMiddleware, AccessPolicy
from .errors import ApiError
from .fields import parse_call
from .service import Service
from .tokenization import detokenize_body, tokenize_body
from .transport import DeferredResponse, ReplySender, decode_body, read_body


async def _convert_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{request.method} {request.scope['path']:.200}: {error.detail}")
    return (error if isinstance(error, ApiError) else ApiError(400, str(error))).build_response()


def build_app(service: Service, policy: AccessPolicy, max_body_bytes: int) -> FastAPI:
    # Telemetry would export error messages, which quote prompts.
    app = FastAPI(openapi_url=None, redirect_slashes=False, telemetry={"exclude": lambda _scope: True})
    app.state.service = service
    app.add_middleware(AccessMiddleware, policy=policy)
    for error_class in ApiError, UserError, HTTPException, ClientDisconnect:
        app.add_exception_handler(error_class, _convert_error)
    model = {"id": service.model_name, "object": "model", "created": int(time.time()), "owned_by": "specpipe"}
    model["max_model_len"] = service.pipeline.capacity
    uses_model_defaults = service.pipeline.stages.logits.model_defaults

    async def run_call(request: Request, endpoint: Endpoint, send: Send) -> None:
        with service.reserve_sequences(1):
            data = await read_body(request, max_body_bytes)
            call = await service.run_in_worker(lambda: parse_call(decode_body(data), endpoint, uses_model_defaults))
            service.validate_model(call.fields.model)
            with service.reserve_sequences(service.count_sequences(call) - 1):
                reply = await service.run_in_worker(service.build_reply, call, request.scope[TENANT_SCOPE_KEY])
                await ReplySender(service, reply, request.receive, send).run_call()

    async def convert_body(request: Request, convert: Callable[[Service, dict[str, Any]], Any]) -> Response:
        with service.reserve_sequences(1):
            data = await read_body(request, max_body_bytes)
            content = await service.run_in_worker(lambda: to_json(convert(service, decode_body(data))))
        return Response(content, media_type="application/json")

    @app.post("/v1/chat/completions")
    async def create_chat_completion(request: Request) -> Response:
        return DeferredResponse(partial(run_call, request, "chat"))

    @app.post("/v1/completions")
    async def create_completion(request: Request) -> Response:
        return DeferredResponse(partial(run_call, request, "completions"))

    @app.post("/tokenize")
    async def tokenize_text(request: Request) -> Response:
        return await convert_body(request, tokenize_body)

    @app.post("/detokenize")
    async def detokenize_tokens(request: Request) -> Response:
        return await convert_body(request, detokenize_body)

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        service.validate_model(name)
        return model

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def get_health() -> dict[str, str]:
        service.validate_health()
        return {"status": "ok"}

    @app.get("/metrics")
    async def get_metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), media_type=content_type)

    return app
