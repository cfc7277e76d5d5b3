"""The errors that a caller can act on."""

from collections.abc import Sequence

_MOST_NAMES = 8


def some_of(names: Sequence[str]) -> str:
    """A list of names that is short enough for a message."""
    shown = ", ".join(map(repr, names[:_MOST_NAMES]))
    return shown if len(names) <= _MOST_NAMES else f"{shown} and {len(names) - _MOST_NAMES} more"


class InvalidRequest(ValueError):
    """Bad input. The message names the field, node or line."""


class Infeasible(Exception):
    """No plan fits the budget. The same request succeeds with `min_memory_budget` bytes."""

    def __init__(self, message: str, min_memory_budget: int) -> None:
        super().__init__(message, min_memory_budget)  # Pickling rebuilds it from these.
        self.min_memory_budget = min_memory_budget

    def __str__(self) -> str:
        return str(self.args[0])
