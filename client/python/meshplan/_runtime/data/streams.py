"""`PlannedModel.loader` for a stream: a data set that can only be read in order.

Every rank reads the whole stream, and collates its own rows. So the global batches, and the
loader's state, are the same on every rank and on every cluster.
"""

import copy
import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from meshplan._capture.python_state.random_draws import leaving_generators
from meshplan._distributed import failures
from meshplan._runtime.data import packing
from meshplan._runtime.data.batch import BatchReader
from meshplan._runtime.data.collating import Collator
from meshplan._runtime.data.loader import loader_options, seed_generators


class StreamLoader:
    """One pass over `epochs` readings of a stream, less the first `start` batches."""

    def __init__(
        self,
        batch: BatchReader,
        stream: Any,
        collate_fn: Callable[[list[Any]], Any],
        start: int,
        epochs: int,
        workers: int,
    ) -> None:
        self._batches = _Batches(batch, stream, collate_fn, epochs)
        self._loader = StatefulDataLoader(self._batches, **loader_options(workers))
        self._start, self._next = start, 0

    def __iter__(self) -> Iterator[Any]:
        collated = iter(self._loader)
        while True:
            with failures.communicating():  # The others are about to wait in a step.
                found = list(itertools.islice(collated, 1))
            if not found:
                return
            self._next += 1
            if self._next > self._start:
                yield found[0]

    def state_dict(self) -> dict[str, Any]:
        return {"next": self._next, "loader": copy.deepcopy(self._loader.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._next = state["next"]
        self._loader.load_state_dict(state["loader"])


class _Batches(IterableDataset[Any]):
    """A stream with a `state_dict` resumes by that, and any other by reading up to its place."""

    def __init__(
        self, batch: BatchReader, stream: Any, collate_fn: Callable[[list[Any]], Any], epochs: int
    ) -> None:
        self._batch, self._stream, self._collate, self._epochs = batch, stream, collate_fn, epochs
        self._is_stateful = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
        self._epoch = self._read = 0  # `_read` counts the samples of this epoch.
        self._held: list[Any] = []  # One that is read, and belongs to the next batch.
        self._resumed: Any = None  # The stream's own state, until it has been given that.

    def __iter__(self) -> Iterator[Any]:
        collator = None
        while self._epoch < self._epochs:
            samples = self._samples()
            while first := self._held or list(itertools.islice(samples, 1)):
                with leaving_generators():
                    collator = collator or Collator(self._batch, self._collate, first)
                batch = self._take(collator, itertools.chain(first, samples))
                yield self._own_part(collator, batch)
            self._epoch, self._read = self._epoch + 1, 0

    def state_dict(self) -> dict[str, Any]:
        is_begun = self._is_stateful and self._read
        own = (self._resumed or self._stream.state_dict()) if is_begun else None
        # torchdata compares the leaves of successive states, which a sample need not allow.
        return {"epoch": self._epoch, "read": self._read, "rest": pickle.dumps((self._held, own))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._epoch, self._read = state["epoch"], state["read"]
        self._held, self._resumed = pickle.loads(state["rest"])

    def _samples(self) -> Iterator[Any]:
        if self._epochs > 1 and hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(self._epoch)
        skipped = self._read if self._resumed is None else 0
        if self._resumed is not None:
            self._stream.load_state_dict(self._resumed)
        for sample in itertools.islice(self._stream, skipped, None):
            self._read, self._resumed = self._read + 1, None
            yield sample
        self._resumed = None

    def _take(self, collator: Collator, samples: Iterator[Any]) -> list[Any]:
        self._held = []
        if not collator.packs:
            return list(itertools.islice(samples, collator.samples))
        rows = packing.Rows[Any](collator.rows, collator.room)
        refused = itertools.dropwhile(lambda x: rows.add(x, collator.tokens(x)), samples)
        self._held = list(itertools.islice(refused, 1))
        return rows.filled()

    def _own_part(self, collator: Collator, batch: list[Any]) -> Any:
        """What the stream draws stays the same on all ranks, whatever collating draws."""
        worker = get_worker_info()
        with leaving_generators():
            seed_generators((self._epoch, self._read, worker and worker.id, self._batch.data_rank))
            return collator.own_part(batch, lambda sample: sample)
