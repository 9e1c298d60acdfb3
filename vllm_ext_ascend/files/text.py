"""Open a text file, however it is compressed and encoded."""

import contextlib
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from vllm_ext_ascend.errors import InputError, first_line
from vllm_ext_ascend.logs import logger

MAX_RECORD = 16 * 2**20  # Characters.
_SAMPLE = 2**16
# What Windows saves as "ANSI" in western Europe, China, Japan, Korea and Russia.
_CODE_PAGES = ["cp1252", "gb18030", "cp950", "cp932", "cp949", "cp1251"]
_FIX = "save it as text, JSON Lines or CSV in UTF-8"
_UNDECODED = re.compile("[\0\udc80-\udcff]")


def read_lines(path: Path) -> Iterator[str]:
    """Yield each line with its end. A line longer than `MAX_RECORD` comes in pieces."""
    from xopen import xopen

    if not path.exists() or path.is_dir():
        raise InputError(f"{path} is not a file; check the path")
    with path.open("rb") as raw, _reporting_damage(path):
        # Without its name, which may mislead, xopen goes by the file's content.
        nameless = os.fdopen(raw.fileno(), "rb", closefd=False)
        file = io.BufferedReader(xopen(nameless, "rb", threads=0), _SAMPLE)  # type: ignore[type-var]
        encoding = _encoding(start := file.peek())
        if b"\0" in start and not encoding.startswith(("utf_16", "utf_32")):
            raise InputError(f"{path} is not UTF-8 text; {_FIX}")
        if encoding in _CODE_PAGES:
            logger.warning(
                f"{path} is not UTF-8, and is read as {encoding}; if wrongly, save it as UTF-8"
            )
        with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 2), ""), 1):
                if _UNDECODED.search(line):
                    raise InputError(f"{path}, line {number}, is not UTF-8 text; {_FIX}")
                yield line.removeprefix("\ufeff")  # Joined files have a mark each.


def too_long(place: str) -> InputError:
    return InputError(
        f"{place}, has a record of more than {MAX_RECORD:,} characters; split it, or save its "
        "text as a plain file"
    )


def _encoding(start: bytes) -> str:
    marked, _ = charset_normalizer.utils.identify_sig_or_bom(start)
    # The sample may end within a character. However odd its text, valid UTF-8 is UTF-8.
    whole = start.rstrip(bytes(range(0x80, 0x100))) if len(start) > _SAMPLE // 16 else start
    fits = charset_normalizer.from_bytes(
        whole, threshold=float("inf"), cp_isolation=["utf_8", *_CODE_PAGES]
    )
    found = {name: fit for fit in fits for name in fit.could_be_from_charset}
    if marked or "utf_8" in found or not found:
        return marked or "utf_8"
    return min((name for name in _CODE_PAGES if name in found), key=found.__getitem__)


@contextlib.contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each decompressor has errors of its own.
        cause = first_line(error)
        raise InputError(f"{path} is truncated or damaged ({cause}); copy it again") from error
