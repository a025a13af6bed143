"""The one exception that reaches the user as a message and not as a traceback."""


class UserError(Exception):
    """Bad usage or input. The message names the cause and the remedy."""

    def __init__(self, message: str, exit_code: int = 2) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Ambiguous(UserError):
    """A name stands for several jobs."""
