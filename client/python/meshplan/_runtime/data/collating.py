"""Turns the samples of a global batch into this rank's collated rows. It talks to no other rank."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from meshplan._capture.python_state.random_draws import leaving_generators
from meshplan._model import arguments
from meshplan._runtime.data.batch import BatchReader, stacked


class Collator:
    """Wraps the user's collate function, which it first tries on `sample`, if there is one.

    Attributes:
        packs: The function puts all its samples into one row, so it is called for each row.
        samples: Otherwise, how many a global batch has.
        rows, room: The rows of the largest batch, and the tokens of each.
    """

    def __init__(
        self, batch: BatchReader, collate: Callable[[list[Any]], Any], sample: Sequence[Any]
    ) -> None:
        self._signature, self._collate = batch.signature, collate
        self._own = slice(batch.data_rank * batch.share, (batch.data_rank + 1) * batch.share)
        self._rows_each = self._probe(sample[0]) if sample and batch.is_padded else 1
        self.packs, self.rows = self._rows_each == 0, batch.signature.rows
        self.samples = max(self.rows // max(self._rows_each, 1), 1)
        shapes = (batch.largest[place] for place in batch.signature.with_rows)
        self.room = max((shape[1] for shape in shapes if len(shape) > 1), default=1)

    def own_part(self, batch: Sequence[Any], read: Callable[[Any], Any]) -> Any:
        """`batch` lists what `read` makes samples of. If it packs, it has a list for each row."""

        def collated(items: Sequence[Any]) -> Any:
            return self._collate([read(item) for item in items])

        signature = self._signature
        if self._rows_each > 1:  # Only the collate function knows which rows a sample gets.
            return self._map(lambda _, x: x[self._own], collated(batch), signature.with_rows)
        if not batch[self._own]:  # Few collate functions take an empty list.
            first = collated(batch[0][:1] if self.packs else batch[:1])
            return self._map(lambda _, x: x[:0], first, signature.with_rows + signature.media)
        if not self.packs:
            return collated(batch[self._own])
        return self._stacked([collated(row) for row in batch[self._own]])

    def tokens(self, sample: Any) -> int:
        with leaving_generators():
            tensors = self._with_rows(self._collate([sample])).values()
        return max((x.size(1) for x in tensors if x.ndim > 1), default=1)

    def _stacked(self, rows: Sequence[Any]) -> Any:
        tensors = [self._with_rows(each) for each in rows]

        def stack(place: str, first: Tensor) -> Tensor:
            if place not in tensors[0]:
                return first
            return stacked([each[place] for each in tensors], self._signature.tensors[place].pad)

        return self._map(stack, rows[0], self._signature.with_rows)

    def _probe(self, sample: Any) -> int:
        """The rows that a sample gets, or 0 if the collate function packs several into one row."""
        with leaving_generators():
            one, two = (self._with_rows(self._collate([sample] * count)) for count in (1, 2))
        planned = self._signature.tensors
        rows = (
            (len(x), len(two[k])) for k, x in one.items() if x.ndim == len(planned[k].type.shape)
        )
        of_one, of_two = next(rows, (1, 2))
        return 0 if of_two == 1 else of_one if of_two == 2 * of_one else 1

    def _map(
        self, change: Callable[[str, Tensor], Tensor], collated: Any, places: Collection[str]
    ) -> Any:
        """Its keys or positions are those of a step's arguments."""

        def visit(at: str, leaf: Any) -> Any:
            place = self._signature.place(at[2:] or "0")
            has_rows = isinstance(leaf, Tensor) and leaf.ndim > 0
            is_changed = has_rows and (place in places or (not place and len(leaf) == 1))
            return change(place or at, leaf) if is_changed else leaf

        return arguments.map_leaves(visit, [collated], {})[0][0]

    def _with_rows(self, collated: Any) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        self._map(found.setdefault, collated, self._signature.with_rows)
        return {k: x for k, x in found.items() if k in self._signature.with_rows}
