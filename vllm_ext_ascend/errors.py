"""The error that the plugin raises for bad input."""


class InputError(ValueError):
    """A file, setting or request cannot be used. The message is one line: cause, then fix."""


def first_line(error: BaseException) -> str:
    """Return another library's error as a cause that fits into one line."""
    if type(error).__name__ == "ValidationError" and hasattr(error, "errors"):
        # Pydantic's first line only counts the faults.
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        cause = " ".join(fault["msg"].removeprefix("Value error, ").split())
        return f"{place}: {cause}" if place else cause
    return str(error).strip().partition("\n")[0] or type(error).__name__
