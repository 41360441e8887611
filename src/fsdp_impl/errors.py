"""The one exception that this package raises."""


class FSDPError(RuntimeError):
    """Sharded training cannot give what one process would; the message names the cause and fix."""
