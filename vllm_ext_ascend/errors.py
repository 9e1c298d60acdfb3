"""The error that the plugin raises for bad input."""


class InputError(ValueError):
    """A file, setting or request cannot be used. The message is one line: cause, then fix."""


def first_line(error: BaseException) -> str:
    """Return another library's error as a cause that fits into one line."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
