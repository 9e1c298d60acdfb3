"""Files that are kept between runs. Each ends in a checksum, so a damaged one counts as missing."""

import contextlib
import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from vllm_ext_ascend.logs import logger

_NAME = "vllm-ext-ascend"
_CHECKSUM_BYTES = 32


def find(name: str) -> Iterator[tuple[Path, bytes]]:
    """Yield each intact copy of a file, with its content."""
    for folder in _folders(create=False):
        try:
            stored = (folder / name).read_bytes()
        except OSError:
            continue
        content = stored[:-_CHECKSUM_BYTES]
        if stored == _sealed(content):
            yield folder / name, content
        else:
            logger.warning("%s is damaged, and is not used", folder / name)


def keep(name: str, content: bytes) -> Iterator[Path]:
    """Write a file whole, to one folder after another, for as long as the caller asks for more."""
    for folder in _folders(create=True):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as stage:
                (Path(stage) / name).write_bytes(_sealed(content))
                (Path(stage) / name).replace(folder / name)
        except OSError as error:
            logger.warning(
                "cannot keep %s in %s (%s); set XDG_CACHE_HOME to a writable folder",
                *(name, folder, error.strerror),
            )
        else:
            yield folder / name


def _sealed(content: bytes) -> bytes:
    return content + hashlib.sha256(content).digest()


def _folders(create: bool) -> Iterator[Path]:
    """Yield the user's cache, then a spare folder for when that is read-only."""
    with contextlib.suppress(RuntimeError):  # A container's user may have no home.
        yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / _NAME
    with contextlib.suppress(OSError):
        spare = Path(tempfile.gettempdir()) / f"{_NAME}-{os.getuid()}"
        if create:
            spare.mkdir(0o700, exist_ok=True)
        # Code is loaded from it, so it must be one that nobody else can have filled.
        info = spare.lstat()
        if stat.S_ISDIR(info.st_mode) and info.st_uid == os.getuid() and not info.st_mode & 0o022:
            yield spare
