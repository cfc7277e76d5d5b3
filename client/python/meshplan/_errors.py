"""The errors that a caller can act on."""


class InvalidRequest(ValueError):
    """Bad input. The message names the field, node or line."""


class Infeasible(Exception):
    """No plan fits the budget. The same request succeeds with `min_memory_budget` bytes."""

    def __init__(self, message: str, min_memory_budget: int) -> None:
        super().__init__(message, min_memory_budget)  # Pickling rebuilds it from these.
        self.min_memory_budget = min_memory_budget

    def __str__(self) -> str:
        return str(self.args[0])
