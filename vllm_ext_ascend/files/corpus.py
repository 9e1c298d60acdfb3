"""Stream the text of a corpus: plain text or JSON Lines, as people save them."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from vllm_ext_ascend.errors import InputError

_COMPRESSED: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",  # Before UTF-16, whose mark begins this one.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_PASSAGE = 1000  # Characters.
_FORMS = 'write one {"text": ...} or {"messages": [...]} on each line'


def read_passages(path: Path) -> Iterator[str]:
    """Yield each record of JSON Lines, or plain text a few lines at a time."""
    lines = itertools.dropwhile(lambda line: not line[1].strip(), _lines(path))
    if (first := next(lines, None)) is None:
        raise InputError(f"{path} holds no text; give a corpus like the model's answers")
    named = {".jsonl", ".ndjson", ".json"} & {suffix.lower() for suffix in path.suffixes[-2:]}
    if named or re.match(r'\s*(\[\s*)?\{\s*"', first[1]):
        for number, line in itertools.chain([first], lines):
            if line.strip():
                yield _record(line, f"{path}, line {number}")
    else:
        yield from _passages(line for _, line in itertools.chain([first], lines))


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with contextlib.ExitStack() as stack:
        file: Any = stack.enter_context(path.open("rb"))
        try:
            for magic, decompress in _COMPRESSED.items():
                if re.match(magic, file.peek(10)):
                    file = stack.enter_context(decompress(file))
            start = file.peek(4)
            encoding = next(
                (e for mark, e in _ENCODINGS.items() if start.startswith(mark)), "utf-8"
            )
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
            for number, line in enumerate(text, start=1):
                if re.search("[\0\udc80-\udcff]", line):
                    raise InputError(
                        f"{path}, line {number}, is not UTF-8 text; save it as UTF-8 text or "
                        "JSON Lines"
                    )
                yield number, line.removeprefix("\ufeff")  # Joined files have a mark each.
        except (EOFError, OSError, UnicodeError, lzma.LZMAError, zlib.error) as error:
            raise InputError(f"{path} is truncated or damaged ({error}); copy it again") from error


def _passages(lines: Iterable[str]) -> Iterator[str]:
    passage = ""
    for line in lines:
        # Blank lines stay with the line before them, since tokenizers join line breaks.
        if len(passage) >= _PASSAGE and line.strip():
            yield from _cut(passage)
            passage = ""
        passage += line
    yield from _cut(passage)


def _cut(text: str) -> Iterator[str]:
    """Cut a very long line, before a space where it has any."""
    pieces = re.finditer(rf".{{1,{4 * _PASSAGE}}}(?= |\Z)|.{{{4 * _PASSAGE}}}", text, re.DOTALL)
    return (piece[0] for piece in pieces)


def _record(line: str, place: str) -> str:
    try:
        record = json.loads(line, strict=False)
    except ValueError as error:
        raise InputError(f"{place}, is not a whole JSON record; {_FORMS}") from error
    fields = record if isinstance(record, dict) else {}
    text, messages = fields.get("text"), fields.get("messages")
    if isinstance(messages, list) and all(isinstance(m, dict) and "role" in m for m in messages):
        text = "\n".join(part for message in messages for part in _message(message, place))
    elif text is None and "text" in fields:  # An empty cell of an exported table.
        text = ""
    elif not isinstance(text, str):
        found = f"the keys {', '.join(fields)}" if fields else "no keys"
        raise InputError(f"{place}, has {found}, but no text and no list of messages; {_FORMS}")
    return text.encode(errors="ignore").decode()  # JSON can spell half a surrogate pair.


def _message(message: dict[str, Any], place: str) -> Iterator[str]:
    if not {"content", "tool_calls"} & message.keys():
        raise InputError(f"{place}, has a message without content; {_FORMS}")
    for key in ("reasoning_content", "reasoning", "content", "tool_calls"):
        value = message.get(key)
        for part in value if isinstance(value, list) else [value]:
            if isinstance(part, dict) and key == "tool_calls":
                yield json.dumps(part.get("function", part), ensure_ascii=False)
            elif text := part.get("text") if isinstance(part, dict) else part:
                yield str(text)
