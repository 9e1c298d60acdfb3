"""Open a text file, however it is compressed and encoded."""

import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

from vllm_ext_ascend.errors import InputError, first_line
from vllm_ext_ascend.logs import logger

MAX_RECORD = 16 * 2**20  # Characters.
_SAMPLE = 2**16
_FIX = "name its encoding with --encoding, or save it as UTF-8"
_UNDECODED = re.compile("[\0\udc80-\udcff]")


class NotTextError(InputError):
    """A file is of a kind that holds no plain text, such as an image or an archive."""


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield each line with its end. A line longer than `MAX_RECORD` comes in pieces."""
    from xopen import xopen

    if not path.exists() or path.is_dir():
        raise InputError(f"{path} is not a file; check the path")
    with path.open("rb") as raw:
        # Without its name, which may mislead, xopen goes by the file's content.
        nameless = os.fdopen(raw.fileno(), "rb", closefd=False)
        try:
            file = io.BufferedReader(xopen(nameless, "rb", threads=0), _SAMPLE)  # type: ignore[type-var]
            used = encoding or _detect(file.peek())
            if not used or "\0" in file.peek().decode(used, "replace"):
                raise NotTextError(f"{path} holds binary data; if it is text, {_FIX}")
            if not encoding and not used.startswith("utf"):
                logger.warning(f"{path} is not UTF-8, and is read as {used}; if wrongly, {_FIX}")
            with io.TextIOWrapper(file, used, errors="surrogateescape") as text:
                for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 2), ""), 1):
                    if _UNDECODED.search(line):
                        raise InputError(f"{path}, line {number}, is not {used} text; {_FIX}")
                    yield line.removeprefix("\ufeff")  # Joined files have a mark each.
        except (InputError, ImportError, MemoryError):
            raise
        except UnicodeError as error:
            raise InputError(f"cannot decode {path} ({first_line(error)}); {_FIX}") from error
        except Exception as error:  # Each decompressor has errors of its own.
            cause = first_line(error)
            raise InputError(f"{path} is truncated or damaged ({cause}); copy it again") from error


def take(lines: Iterator[str], size: int) -> Iterator[str]:
    """Yield lines until they have more than `size` characters, and leave the rest."""
    while size >= 0 and (line := next(lines, None)) is not None:
        size -= len(line)
        yield line


def too_long(place: str) -> InputError:
    return InputError(
        f"{place}, has a record of more than {MAX_RECORD:,} characters; split it, or save its "
        "text as a plain file"
    )


def _detect(start: bytes) -> str | None:
    import chardet

    # ASCII, up to a character that the sample may cut, says nothing of the rest of the file.
    if start[: _SAMPLE - 3].isascii():
        return "utf-8"
    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(start, encoding_era=era, prefer_superset=True, compat_names=False)
    return found["encoding"]
