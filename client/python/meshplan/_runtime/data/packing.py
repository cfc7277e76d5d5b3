"""Packs samples into the rows of batches, so that all rows have about equally many tokens."""

import heapq
from collections.abc import Iterable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Rows(Generic[Item]):
    """The rows of one batch, as they are filled.

    Each sample goes to the row with the fewest tokens, and a batch ends before the first that does
    not fit there. So samples stay in order, and two rows differ by at most one sample's length. One
    that is longer than `room` gets a row to itself, which the step then refuses.
    """

    def __init__(self, rows: int, room: int) -> None:
        self._rows: list[list[Item]] = [[] for _ in range(rows)]
        self._loads = [(0, row) for row in range(rows)]  # A heap of each row's tokens and index.
        self._room = room

    def add(self, item: Item, length: int) -> bool:
        """Returns whether it fits."""
        tokens, row = self._loads[0]
        if 0 < tokens > self._room - length:
            return False
        heapq.heapreplace(self._loads, (tokens + length, row))
        self._rows[row].append(item)
        return True

    def filled(self) -> list[list[Item]]:
        return [row for row in self._rows if row]


def pack(lengths: Iterable[int], rows: int, room: int) -> list[list[list[int]]]:
    """For each batch, the positions of the samples in each row that has any."""
    batches: list[Rows[int]] = []
    for position, length in enumerate(lengths):
        while not (batches and batches[-1].add(position, length)):
            batches.append(Rows(rows, room))
    return [batch.filled() for batch in batches]
