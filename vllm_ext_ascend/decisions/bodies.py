"""Read a request's body, compressed or not, and stop as soon as it is too large."""

import gzip
import io
import sys
import zlib
from http import HTTPStatus
from typing import Any

from fastapi import HTTPException, Request
from starlette.types import Message

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Far more than the JSON of a state that fits the context, and its questions.
_BODY_BYTES = 2**18
_BODY_BYTES_A_TOKEN = 64
_OPENERS: dict[str, Any] = {"zstd": zstd.open, "gzip": gzip.open}


async def read_body(request: Request, context: int) -> bytes:
    limit, body = _BODY_BYTES + _BODY_BYTES_A_TOKEN * context, bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(body, limit)
    encoding = request.headers.get("content-encoding", "").strip().lower()
    if encoding in ("", "identity"):
        return bytes(body)
    if encoding not in _OPENERS:
        detail = f"Content-Encoding must be {' or '.join(_OPENERS)}, or absent"
        raise HTTPException(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, detail)
    try:
        with _OPENERS[encoding](io.BytesIO(body)) as stream:
            decoded = stream.read(limit + 1)
    except (zstd.ZstdError, zlib.error, OSError, EOFError) as error:
        detail = f"the body is not valid {encoding}: {error}"
        raise HTTPException(HTTPStatus.BAD_REQUEST, detail) from error
    _check_size(decoded, limit)
    return decoded


def with_body(request: Request, body: bytes) -> Request:
    """Return the request as if it had come with `body`. It still hears a hang-up."""
    waiting = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        return waiting.pop() if waiting else await request.receive()

    return Request(request.scope, receive)


def _check_size(body: bytes | bytearray, limit: int) -> None:
    if len(body) > limit:
        detail = f"the body is over {limit} bytes, more than the context can hold"
        raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, detail)
