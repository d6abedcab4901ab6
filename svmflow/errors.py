"""The exception for invalid user input, and helpers that format its messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """An error in the user's data, parameters or setup. Commands print it with no traceback.

    `parameter` is the key of params.yaml that the message tells the user to change, if any.
    """

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


def quote_text(text: object, max_length: int = 60) -> str:
    """Return `text` in double quotes, sanitized and truncated to `max_length` characters."""
    sanitized = sanitize_text(str(text))
    return f'"{sanitized[: max_length - 1]}…"' if len(sanitized) > max_length else f'"{sanitized}"'


def sanitize_text(text: str) -> str:
    """Replace line breaks, control codes and other unprintable characters with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def format_close_matches(query: str, candidates: Iterable[str], max_count: int = 3) -> str:
    """Return up to `max_count` of the `candidates` most similar to `query`, quoted and joined."""
    by_casefold = {name.casefold(): name for name in candidates}
    close_matches = get_close_matches(query.casefold(), by_casefold, max_count)
    matches = close_matches or get_close_matches(query.casefold(), by_casefold, max_count, cutoff=0)
    return ", ".join(quote_text(by_casefold[match]) for match in matches)
