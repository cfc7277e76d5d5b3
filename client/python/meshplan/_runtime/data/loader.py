"""`PlannedModel.loader`: cuts a data set into global batches, and gives a rank its rows of each."""

import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from meshplan._capture.python_state.random_draws import leaving_generators
from meshplan._distributed import failures, ranks
from meshplan._errors import require
from meshplan._model import arguments
from meshplan._runtime.data import packing
from meshplan._runtime.data.batch import BatchReader, fill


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
    A collate function that puts all its samples into one row is called for each row of a batch.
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
        self._order: Any = range(len(dataset))
        if seed is not None:
            generator = torch.Generator("cpu").manual_seed(int(seed) % 2**64)
            self._order = torch.randperm(len(dataset), generator=generator, device="cpu").numpy()
        with failures.communicating():
            self._rows_each = self._probe() if len(dataset) and batch.is_padded else 1
            self._packed = None if self._rows_each else self._pack()
        step = max(batch.signature.rows // max(self._rows_each, 1), 1)
        self._step, epoch = step, range(0, len(dataset), step)
        self._epochs, epoch = epochs, epoch if self._packed is None else range(len(self._packed))
        is_over = not epoch or (start == len(epoch) and self._epochs.was_begun(seed))
        self._firsts = range(0) if is_over else epoch[start % len(epoch) :]

    def __len__(self) -> int:
        return len(self._firsts)

    def __iter__(self) -> Iterator[Any]:
        self._epochs.begin(self._seed, is_empty=not self._firsts)
        for first in self._firsts:
            with failures.communicating():  # The others are about to wait in a step.
                if self._packed is None:
                    collated = self._own_part(self._order[first : first + self._step])
                else:
                    collated = self._own_packed(self._packed[first])
            yield collated

    def _collated(self, indices: Iterable[int]) -> Any:
        return self._collate([self._dataset[int(index)] for index in indices])

    def _own_part(self, indices: Sequence[int]) -> Any:
        start = self._batch.data_rank * self._batch.share
        rows = slice(start, start + self._batch.share)
        if self._rows_each > 1:  # Only the collate function knows which rows a sample gets.
            return self._map_rows(lambda _, x: x[rows], self._collated(indices))
        if len(indices[rows]):
            return self._collated(indices[rows])
        # Few collate functions take an empty list.
        return self._map_rows(lambda _, x: x[:0], self._collated(indices[:1]))

    def _own_packed(self, rows: Sequence[Sequence[int]]) -> Any:
        start = self._batch.data_rank * self._batch.share
        own = [
            self._collated(self._order[x] for x in row) for row in rows[start:][: self._batch.share]
        ]
        if not own:
            return self._map_rows(lambda _, x: x[:0], self._collated([self._order[rows[0][0]]]))
        tensors = [self._with_rows(each) for each in own]

        def stack(place: str, first: Tensor) -> Tensor:
            if place not in tensors[0]:
                return first
            parts, value = [each[place] for each in tensors], self._batch.signature.tensors[place]
            shape = [max(sizes) for sizes in zip(*(x.shape for x in parts), strict=True)]
            return torch.cat([fill(part, shape, value) for part in parts])

        return self._map_rows(stack, own[0])

    def _probe(self) -> int:
        """The rows that a sample gets, or 0 if the collate function packs several into one row."""
        start = self._batch.data_rank * self._batch.share
        index = self._order[start if start < len(self._order) else 0]
        with leaving_generators():
            one, two = (self._with_rows(self._collated([index] * count)) for count in (1, 2))
        shapes = self._batch.largest
        rows = ((len(x), len(two[k])) for k, x in one.items() if x.ndim == len(shapes[k]))
        of_one, of_two = next(rows, (1, 2))
        return 0 if of_two == 1 else of_one if of_two == 2 * of_one else 1

    def _pack(self) -> list[list[list[int]]]:
        shapes = (self._batch.largest[place] for place in self._batch.signature.with_rows)
        room = max((shape[1] for shape in shapes if len(shape) > 1), default=1)
        return packing.pack(self._lengths(), self._batch.signature.rows, room)

    def _lengths(self) -> list[int]:
        """The tokens of each sample, in this epoch's order. The ranks share the counting."""
        with failures.agreeing(), leaving_generators():
            samples = self._order[ranks.rank() :: ranks.count()]
            found = (self._with_rows(self._collated([index])).values() for index in samples)
            own = [max((x.size(1) for x in tensors if x.ndim > 1), default=1) for tensors in found]
        shares = ranks.from_all(own)
        return [shares[at % len(shares)][at // len(shares)] for at in range(len(self._order))]

    def _map_rows(self, change: Callable[[str, Tensor], Tensor], collated: Any) -> Any:
        """Its keys or positions are those of a step's arguments."""
        signature = self._batch.signature

        def visit(at: str, leaf: Any) -> Any:
            place = signature.place(at[2:] or "0")
            has_rows = isinstance(leaf, Tensor) and leaf.ndim > 0
            is_changed = has_rows and (
                place in signature.with_rows or (not place and len(leaf) == 1)
            )
            return change(place or at, leaf) if is_changed else leaf

        return arguments.map_leaves(visit, [collated], {})[0][0]

    def _with_rows(self, collated: Any) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        self._map_rows(found.setdefault, collated)
        return {k: x for k, x in found.items() if k in self._batch.signature.with_rows}
