"""Cuts a data set into global batches, and gives a rank its rows of each."""

import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from meshplan._apply import failures
from meshplan._apply.batch import BatchReader
from meshplan._errors import require


class Loader:
    """Every pass over it gives the same batches. They depend on nothing about the cluster."""

    def __init__(
        self,
        batch: BatchReader,
        dataset: Any,
        collate_fn: Callable[[list[Any]], Any],
        seed: int | None,
        start: int,
    ) -> None:
        require(
            hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"),
            f"dataset must have a length and take indices, unlike a {type(dataset).__name__}",
        )
        require(callable(collate_fn), f"collate_fn must be a function, not {collate_fn!r}")
        require(isinstance(seed, numbers.Integral | None), f"seed must be an integer, not {seed!r}")
        require(
            isinstance(start, numbers.Integral) and start >= 0,
            f"start must be a count of batches, not {start!r}",
        )
        self._batch, self._dataset, self._collate, self._seed = batch, dataset, collate_fn, seed
        self._firsts = range(0, len(dataset), batch.rows)[start:]

    def __len__(self) -> int:
        return len(self._firsts)

    def __iter__(self) -> Iterator[Any]:
        order: Any = range(len(self._dataset))
        if self._seed is not None:
            generator = torch.Generator("cpu").manual_seed(int(self._seed) % 2**64)
            order = torch.randperm(len(order), generator=generator, device="cpu")
        for first in self._firsts:
            with failures.communicating():  # The others are about to wait in a step.
                collated = self._own_part(order[first : first + self._batch.rows])
            yield collated

    def _own_part(self, indices: Sequence[int]) -> Any:
        if len(own := indices[self._batch.own_rows]):
            return self._collate([self._dataset[int(index)] for index in own])
        # Few collate functions take an empty list.
        return self._batch.without_rows(self._collate([self._dataset[int(indices[0])]]))
