"""The exception for invalid user input."""


class UserError(ValueError):
    """Invalid input. The message names the file or setting, and what is wrong with it."""


def get_first_line(error: BaseException) -> str:
    """Return the first line of a library's error, for quoting in a one-line message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def describe_error(error: Exception) -> str:
    """Return a UserError's message, or another error's type and first line."""
    if isinstance(error, UserError):
        return str(error)
    return f"{type(error).__name__}: {get_first_line(error)}"
