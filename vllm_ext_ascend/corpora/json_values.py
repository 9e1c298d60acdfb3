"""Stream JSON Lines, indented values or the items of an array, within limits."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_ext_ascend.corpora.text import MAX_RECORD, take, too_long
from vllm_ext_ascend.errors import InputError

MAX_DEPTH = 100
# Python's parser takes NaN, raw tabs and half a surrogate pair, which streaming parsers refuse.
_DECODER = json.JSONDecoder(strict=False)
_BETWEEN = re.compile(r"[\s,]*")


def read_values(path: Path, lines: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """Yield each value's place and the value. An outer array gives its items instead."""
    text, at, number, in_array = "", 0, 1, False
    while True:
        start = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        number, at = number + text.count("\n", at, start), start
        place = f"{path}, line {number}"
        if text.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        try:
            value, end = _DECODER.raw_decode(text, at)
            if _is_deeper(value, MAX_DEPTH):
                raise RecursionError
        except RecursionError:
            raise InputError(f"{place}, is nested more than {MAX_DEPTH} deep; flatten it") from None
        except ValueError as error:
            text, at = text[at:], 0
            unfinished = _ran_out(error)
            if unfinished and len(text) > MAX_RECORD:
                raise too_long(place) from None
            # Doubling keeps the time of a long record linear.
            if unfinished and (more := "".join(take(lines, len(text)))):
                text += more
                continue
            if text or in_array:
                cause = getattr(error, "msg", error) if text else "the array never closes"
                raise InputError(
                    f"{place}, is not a whole JSON record ({cause}); repair or remove it"
                ) from None
            return
        if end - at > MAX_RECORD:
            raise too_long(place)
        yield place, value
        number, at = number + text.count("\n", at, end), end


def _ran_out(error: ValueError) -> bool:
    """Whether more text could cure the error: it lies in an open string or in the last token."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or len(error.doc) - error.pos < 16
    )


def _is_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not depth or any(_is_deeper(item, depth - 1) for item in items)
