"""Read a request's body, compressed or not, and stop as soon as it is too large."""

import importlib
import io
import sys
import zlib
from http import HTTPStatus

from fastapi import HTTPException, Request
from starlette.types import Message

# Far more than the JSON of a state that fits the context, and its questions.
_BODY_BYTES = 2**18
_BODY_BYTES_A_TOKEN = 64
# Imported on use, so that an install with --no-deps serves every other body.
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_CODECS = {"zstd": _ZSTD, "gzip": "gzip"}


async def read_body(request: Request, context: int) -> bytes:
    limit, body = _BODY_BYTES + _BODY_BYTES_A_TOKEN * context, bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(body, limit)
    encoding = request.headers.get("content-encoding", "").strip().lower()
    if encoding in ("", "identity"):
        return bytes(body)
    if encoding not in _CODECS:
        detail = f"Content-Encoding must be {' or '.join(_CODECS)}, or absent"
        raise HTTPException(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, detail)
    codec = importlib.import_module(_CODECS[encoding])
    try:
        with codec.open(io.BytesIO(body)) as stream:
            decoded = stream.read(limit + 1)
    except (getattr(codec, "ZstdError", zlib.error), OSError, EOFError) as error:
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
