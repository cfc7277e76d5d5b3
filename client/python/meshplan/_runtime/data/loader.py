"""`PlannedModel.loader` for a data set with a length: cuts its epochs into global batches."""

import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from meshplan._capture.python_state.random_draws import leaving_generators
from meshplan._distributed import failures, ranks
from meshplan._runtime.data import packing
from meshplan._runtime.data.batch import BatchReader
from meshplan._runtime.data.collating import Collator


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
    """The batches from number `start` on, in the order that `seed` alone decides.

    Without `epochs` they are the rest of that batch's epoch. With it they reach to the end of so
    many, of which each has the next seed. Every pass gives the same batches, which depend on
    nothing about the cluster. Its state is the number of the next one.
    """

    def __init__(
        self,
        batch: BatchReader,
        dataset: Any,
        collate_fn: Callable[[list[Any]], Any],
        seed: int | None,
        start: int,
        epochs: int | None,
        workers: int,
        history: EpochHistory,
    ) -> None:
        self._dataset, self._seed, self._workers = dataset, seed, workers
        self._history, self._has_epochs, self._rank = history, epochs is not None, batch.data_rank
        order = self._order(0)
        with failures.communicating():
            own = batch.data_rank * batch.share
            probed = order[own if own < len(order) else 0 :][: int(batch.is_padded)]
            with leaving_generators():
                self._collator = Collator(batch, collate_fn, [dataset[int(x)] for x in probed])
            self._tokens = self._count_tokens() if self._collator.packs else None
        self._counts = [len(self._batches(epoch)) for epoch in range(epochs or 1)]
        self.load_state_dict({"next": start})

    def __len__(self) -> int:
        return sum(self._counts) - self._first

    def __iter__(self) -> Iterator[Any]:
        self._history.begin(self._seed, is_empty=not len(self))
        self._next = self._start
        for epoch, count in enumerate(self._counts):
            first = self._first - sum(self._counts[:epoch])
            if first >= count:
                continue
            own = _OwnRows(self._batches(epoch), functools.partial(self._collate, epoch))
            numbers = range(max(first, 0), count)
            collated = iter(DataLoader(own, sampler=numbers, **loader_options(self._workers)))
            for _ in numbers:
                with failures.communicating():  # The others are about to wait in a step.
                    rows = next(collated)
                self._next += 1
                yield rows

    def state_dict(self) -> dict[str, int]:
        return {"next": self._next}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._start = self._next = start = state["next"]
        count = sum(self._counts)
        is_over = not count or (start == count and self._history.was_begun(self._seed))
        self._first = min(start, count) if self._has_epochs or is_over else start % count

    def _order(self, epoch: int) -> Any:
        if self._seed is None:
            return numpy.arange(len(self._dataset))
        generator = torch.Generator("cpu").manual_seed((int(self._seed) + epoch) % 2**64)
        return torch.randperm(len(self._dataset), generator=generator, device="cpu").numpy()

    def _batches(self, epoch: int) -> Sequence[Any]:
        """Each has the indices of its samples, by row if they are packed."""
        order, collator = self._order(epoch), self._collator
        if self._tokens is None:
            return numpy.split(order, range(0, len(order), collator.samples))[1:]
        packed = packing.pack(self._tokens[order].tolist(), collator.rows, collator.room)
        return [[order[row] for row in rows] for rows in packed]

    def _collate(self, epoch: int, number: int, batch: Any) -> Any:
        if get_worker_info():  # So that a batch is the same after a restart.
            seed_generators((self._seed, epoch, number, self._rank))
        return self._collator.own_part(list(batch), lambda index: self._dataset[int(index)])

    def _count_tokens(self) -> Any:
        """Of each sample. The ranks share the counting."""
        with failures.agreeing(), leaving_generators():
            indices = range(len(self._dataset))[ranks.rank() :: ranks.count()]
            own = [self._collator.tokens(self._dataset[index]) for index in indices]
        tokens = numpy.zeros(len(self._dataset), dtype=int)
        for rank, share in enumerate(ranks.from_all(own)):
            tokens[rank :: ranks.count()] = share
        return tokens


class _OwnRows(Dataset[Any]):
    def __init__(self, batches: Sequence[Any], collate: Callable[[int, Any], Any]) -> None:
        self._batches, self._collate = batches, collate

    def __getitem__(self, number: int) -> Any:
        return self._collate(number, self._batches[number])


def loader_options(workers: int) -> dict[str, Any]:
    """For a `DataLoader` whose items are whole batches. It leaves the user's generator alone."""
    return {
        "batch_size": None,
        "collate_fn": lambda batch: batch,
        "num_workers": workers,
        "multiprocessing_context": "fork" if workers else None,
        "generator": torch.Generator("cpu").manual_seed(0),
    }


def seed_generators(key: object) -> None:
    """Those of Python, NumPy and PyTorch."""
    random.seed(repr(key))
    numpy.random.seed(random.getrandbits(32))
    torch.default_generator.manual_seed(random.getrandbits(63))
