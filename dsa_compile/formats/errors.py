"""The one exception that every layer raises for bad input."""


class DsaError(ValueError):
    """A checkpoint, option or argument cannot be used. The message names the cause."""
