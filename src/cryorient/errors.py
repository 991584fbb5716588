"""The one exception that bad input raises."""


class InputError(ValueError):
    """An input or option that cannot be used. The message is one line: the file, then the cause."""
