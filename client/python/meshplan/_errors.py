"""The exceptions that callers can catch, and helpers that word their messages."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Sequence
from types import UnionType

_MOST_NAMES = 8


def some_of(names: Sequence[str]) -> str:
    """A list of names that is short enough for a message."""
    shown = ", ".join(map(repr, names[:_MOST_NAMES]))
    return shown if len(names) <= _MOST_NAMES else f"{shown} and {len(names) - _MOST_NAMES} more"


def closest(word: str, known: Iterable[str]) -> str | None:
    """What a word that may be misspelt was meant to be, if anything is near."""
    return next(iter(difflib.get_close_matches(word.lower(), list(known), n=1)), None)


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about a word that is not among a few known ones."""
    choices = list(known)
    near = closest(word, choices)
    return f"the closest is {near}" if near else f"try {', '.join(choices)}"


def described(error: Exception) -> str:
    """Another program's error, on one line that is short enough for a message."""
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message[:300]}{'...' if len(message) > 300 else ''}"


class InvalidRequest(ValueError):
    """Bad input. The message names the field, node or line."""


class Infeasible(Exception):
    """No plan fits the budget. The same request succeeds with `min_memory_budget` bytes."""

    def __init__(self, message: str, min_memory_budget: int) -> None:
        super().__init__(message, min_memory_budget)  # Pickling rebuilds it from these.
        self.min_memory_budget = min_memory_budget

    def __str__(self) -> str:
        return str(self.args[0])


def require(condition: object, problem: str) -> None:
    """Raises InvalidRequest with the message `problem` unless the condition holds."""
    if not condition:
        raise InvalidRequest(problem)


@contextlib.contextmanager
def within(field: str) -> Iterator[None]:
    """Puts the name of a field before the message of an InvalidRequest."""
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"{field}: {error}") from None


def require_type(name: str, value: object, kind: type | UnionType, what: str) -> None:
    """`what` is the kind in words, such as "a mapping"."""
    require(isinstance(value, kind), f"{name} must be {what}, not a {type(value).__name__}")
