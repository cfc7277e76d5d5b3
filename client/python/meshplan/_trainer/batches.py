"""Finds the largest batch that a trainer's loader can give, and joins several of its batches."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from meshplan._capture.python_state.random_draws import leaving_generators
from meshplan._distributed import failures, ranks
from meshplan._errors import require
from meshplan._runtime.data.batch import stacked

Batch = dict[str, Any]
Shapes = dict[str, list[int]]

# A data set of which so many samples have equal shapes is taken to have no others.
_SAMPLES = 256
# They tell flash attention what `position_ids` tell all others, and change with each batch.
_FLASH_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def arguments_in(collated: Any) -> Batch:
    require(
        isinstance(collated, Mapping),
        f"data_collator must return a mapping, not a {type(collated).__name__}",
    )
    dropped = _FLASH_ARGUMENTS if "position_ids" in collated else ()
    return {name: x for name, x in collated.items() if name not in dropped}


def has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


class Batches:
    """What one rank's loader gives. Every rank makes one.

    Attributes:
        example: A batch of one sample, which has all the keys that any has.
        pads: The value that fills each tensor with rows.
    """

    def __init__(self, loader: Any, rows: int, token: int, pads: Mapping[str, float]) -> None:
        """A batch has up to `rows` samples. `token` fills those that hold tokens."""
        self._loader, self._rows = loader, rows
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        with failures.agreeing(), leaving_generators():
            self._samples = list(self._first_samples())
            require(self._samples, "train_dataset is empty")
            self._shapes = [_shapes(self._collated([sample])) for sample in self._samples]
            fullest = self._shapes.index(max(self._shapes, key=len))
            self.example = self._collated([self._samples[fullest]])
            self._blocks = self._find_blocks()
        tensors = ((name, x) for name, x in self.example.items() if has_rows(x))
        self.pads = {name: _pad_for(name, x, token) for name, x in tensors} | dict(pads)

    def largest(self, max_length: int | None) -> Shapes:
        """Bounds on the shapes. The ranks share the reading of a data set whose samples differ."""
        with failures.agreeing(), leaving_generators():
            is_ragged = any(shapes != self._shapes[0] for shapes in self._shapes)
            found: Iterable[tuple[Any, Shapes]] = zip(self._samples, self._shapes, strict=True)
            if is_ragged and not self._is_stream:
                dataset = self._loader.dataset
                samples = (dataset[x] for x in range(len(dataset))[ranks.rank() :: ranks.count()])
                found = ((x, _shapes(self._collated([x]))) for x in samples)
            own = [_shapes(self._collated([x] * self._rows)) for x in _extremes(found)]
        shapes = _bounds([each for part in ranks.from_all(own) for each in part])
        if not (self._is_stream and any(ranks.from_all(is_ragged))):
            return shapes
        require(
            max_length and "input_ids" in shapes,
            "train_dataset is a stream whose samples differ in size, so give `trainer` the largest "
            "batch of one rank as kwargs=",
        )
        rows, length = shapes["input_ids"][:2]
        longest = (max_length or 0) * (self._rows if rows == 1 else 1)  # It may pack them.
        return {
            name: [each[0], max(longest, length), *each[2:]] if each[1:2] == [length] else each
            for name, each in shapes.items()
        }

    def joined(self, parts: Sequence[Batch], media: Collection[str]) -> Batch:
        """One batch with the rows of all, as long as the longest. A part may lack the `media`."""
        for part in parts:
            require(
                {*part, *media} == self.example.keys(),
                f"a batch has {list(part)}, but the first had {list(self.example)}",
            )
        values = {
            name: [x[name] for x in parts if x.get(name) is not None] for name in self.example
        }
        return {name: self._join(name, x) if x else None for name, x in values.items()}

    def _join(self, name: str, values: Sequence[Any]) -> Any:
        if len(values) == 1:
            return values[0]
        if not has_rows(values[0]):
            require(
                all(repr(x) == repr(values[0]) for x in values),
                f"{name!r} differs between batches, but is no tensor with rows that can be joined",
            )
            return values[0]
        return stacked(values, self.pads[name], self._blocks[name])

    def _first_samples(self) -> Iterable[Any]:
        dataset = self._loader.dataset
        if self._is_stream:
            return itertools.islice(dataset, _SAMPLES)
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))
        return (dataset[index] for index in order[:_SAMPLES].tolist())

    def _collated(self, samples: Sequence[Any]) -> Batch:
        return arguments_in(self._loader.collate_fn(list(samples)))

    def _find_blocks(self) -> dict[str, int]:
        """A sample may get a row in each of several blocks, as DPO's chosen and rejected do."""
        tensors = {name: x for name, x in self.example.items() if has_rows(x)}
        counts = set[int]()  # Tensors with as many rows are laid out alike.
        undecided = {name for name, x in tensors.items() if len(x) > 1}
        for sample in itertools.takewhile(lambda _: undecided, self._samples):
            one, two = self._collated([sample]), self._collated([sample, sample])
            for name in undecided & one.keys():
                in_blocks = one[name].repeat_interleave(2, 0)
                if not in_blocks.equal(torch.cat([one[name]] * 2)):
                    undecided.remove(name)
                    if two[name].equal(in_blocks):
                        counts.add(len(one[name]))
        return {name: len(x) if len(x) in counts else 1 for name, x in tensors.items()}


def _extremes(found: Iterable[tuple[Any, Shapes]]) -> list[Any]:
    """For each dimension of each tensor, a sample for which it is largest."""
    best: dict[tuple[str, int], tuple[int, Any]] = {}
    for sample, shapes in found:
        for name, shape in shapes.items():
            for dim, size in enumerate(shape):
                if size > best.get((name, dim), (-1,))[0]:
                    best[name, dim] = size, sample
    return list({id(sample): sample for _, sample in best.values()}.values())


def _pad_for(name: str, example: Tensor, token: int) -> float:
    if name.endswith("labels") and example.is_signed():
        return -100
    return token if name.endswith("input_ids") else 0


def _shapes(batch: Batch) -> Shapes:
    return {name: list(x.shape) for name, x in batch.items() if has_rows(x)}


def _bounds(found: Sequence[Shapes]) -> Shapes:
    return {
        name: [max(sizes) for sizes in zip(*(x[name] for x in found if name in x), strict=True)]
        for name in max(found, key=len)
    }
