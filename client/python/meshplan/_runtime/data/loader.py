"""`PlannedModel.loader`: cuts a data set into global batches, and gives a rank its rows of each."""

import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from meshplan._distributed import failures
from meshplan._errors import require
from meshplan._runtime.data.batch import BatchReader


class EpochHistory:
    """Tells a job that has finished its only pass from one that is about to begin its second.

    Both resume with a `start` of exactly one epoch, but the first asks for a seed that it has used.
    """

    def __init__(self) -> None:
        self.seeds: set[int | None] = set()  # Of the passes begun. A checkpoint keeps them.
        self._resumed: set[int | None] | None = set()

    def resume(self, seeds: set[int | None] | None) -> None:
        """`seeds` is None for a checkpoint of version 0.1, whose jobs all ended at that start."""
        self.seeds, self._resumed = set(seeds or ()), seeds

    def was_begun(self, seed: int | None) -> bool:
        """Whether that was before the job resumed."""
        return self._resumed is None or seed in self._resumed

    def begin(self, seed: int | None, is_empty: bool) -> None:
        self.seeds.add(seed)
        if is_empty:  # A job that asks again wants another epoch.
            self._resumed = set()


class Loader:
    """The rest of the epoch in which batch `start` lies, in the order that `seed` alone decides.

    Every pass over it gives the same batches. They depend on nothing about the cluster.
    """

    def __init__(
        self,
        batch: BatchReader,
        dataset: Any,
        collate_fn: Callable[[list[Any]], Any],
        seed: int | None,
        start: int,
        epochs: EpochHistory,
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
        self._epochs, epoch = epochs, range(0, len(dataset), batch.rows)
        is_over = not epoch or (start == len(epoch) and self._epochs.was_begun(seed))
        self._firsts = range(0) if is_over else epoch[start % len(epoch) :]

    def __len__(self) -> int:
        return len(self._firsts)

    def __iter__(self) -> Iterator[Any]:
        self._epochs.begin(self._seed, is_empty=not self._firsts)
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
