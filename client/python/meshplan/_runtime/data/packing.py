"""Packs samples into the rows of batches, so that all rows have about equally many tokens."""

import heapq
from collections.abc import Iterable


def pack(lengths: Iterable[int], rows: int, room: int) -> list[list[list[int]]]:
    """For each batch, the positions of the samples in each row that has any.

    Each sample goes to the row with the fewest tokens, and a batch ends before the first that does
    not fit there. So samples stay in order, and two rows differ by at most one sample's length. One
    that is longer than `room` gets a row to itself, which the step then refuses.
    """
    batches: list[list[list[int]]] = []
    loads: list[tuple[int, int]] = []  # A heap of each row's tokens and index.
    for position, length in enumerate(lengths):
        if not loads or 0 < loads[0][0] > room - length:
            batches.append([[] for _ in range(rows)])
            loads = [(0, row) for row in range(rows)]
        tokens, row = loads[0]
        heapq.heapreplace(loads, (tokens + length, row))
        batches[-1][row].append(position)
    return [[row for row in batch if row] for batch in batches]
