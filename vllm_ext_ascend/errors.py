"""The error that the plugin raises for bad input."""


class InputError(ValueError):
    """A file, setting or request cannot be used. The message is one line: cause, then fix."""
