"""Take what identifies a machine or its user out of an error message."""

import os
import platform
import re
from typing import Any

_SECRET = re.compile("TOKEN|KEY|SECRET|PASS|CREDENTIAL|AUTH|^(LOGNAME|USER|USERNAME)$", re.I)
_PATTERNS = {
    "<url>": r"\b[a-z][a-z0-9+.-]*://\S+",
    "<address>": r"\S+@\S+|\b\d{1,3}(\.\d{1,3}){3}\b"
    r"|(?<![\w:])([0-9a-f]{0,4}:){2,7}[0-9a-f]{1,4}\b",
    # A path may hold spaces, so a quoted one goes whole, and another up to its last slash.
    "<path>": r"""(?<=['"])[^'"]*/[^'"]*(?=['"])|[^\s(=]*/(.*/)?[^\s,;:)]*""",
    "<key>": r"\b(hf_|sk-|ms-)[\w-]{16,}",
}


def anonymous(text: str) -> str:
    host = platform.node()
    private = {host, host.partition(".")[0]}
    private |= {value for name, value in os.environ.items() if _SECRET.search(name)}
    for value in sorted(private, key=len, reverse=True):
        if value and not (value.isdigit() and len(value) < 6):  # Such as a number of tokens.
            # A short name, such as vm, may also be part of a word.
            edge = r"(?![^\W_])" if len(value) < 6 else ""
            pattern = edge.replace("?!", "?<!") + re.escape(value) + edge
            text = re.sub(pattern, "<private>", text, flags=re.I)
    for mark, pattern in _PATTERNS.items():
        text = re.sub(pattern, mark, text, flags=re.I)
    return text


def without_identities(value: Any, message: bool = False) -> Any:
    """Only messages are free text. Versions, which can look like addresses, stay."""
    if isinstance(value, dict):
        free = ("problem", "problems", "features")
        return {k: without_identities(v, message or k in free) for k, v in value.items()}
    if isinstance(value, list):
        return [without_identities(each, message) for each in value]
    return anonymous(value) if message and isinstance(value, str) else value
