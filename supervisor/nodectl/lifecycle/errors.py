"""The exceptions that `nodectl.client` exports. Tracebacks show them under that public name."""


class NodectlError(Exception):
    """The request was refused, or got no answer. `code` is what the command would exit with."""

    __module__ = "nodectl.client"

    def __init__(self, message: str, code: int = 1) -> None:
        super().__init__(message)
        self.code = code


class NotRunningError(NodectlError):
    """The node is not running."""

    __module__ = "nodectl.client"

    def __init__(self, message: str) -> None:
        super().__init__(message, 3)
