"""`Shares`: the values of a program's sizes on this rank, for one batch or micro-batch.

A plan splits the largest batch evenly. A smaller one is spread over the same positions, so a device
gets the elements whose positions it would hold. Its share is never larger than planned, and may be
empty. Five of at most eight rows, on four devices:

    position   0 1 | 2 3 | 4 5 | 6 7
    row        0 1 | . 2 | . 3 | 4 .

A size's positions are first divided into equal *slots*, each with a number of elements that are
spread evenly over it. Most sizes have one slot. The rows have one for each micro-batch, and a count
has one for each row of its mask. Where a plan gives faster devices more rows, a micro-batch has one
for each position along mesh axis 0.
"""

import copy
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy

from meshplan._distributed.mesh import Mesh
from meshplan._errors import require
from meshplan._formats import sizes, structure
from meshplan.v1 import graph_pb2, program_pb2, size_pb2

Cut = tuple[int, int, int]  # The blocks, the parts of each, and which of those is taken.
Cells = dict[int, int]  # Of the equal cells of a size's positions, the elements in some, by cell.


class Shares:
    """A size that depends on a count is known once `learn` has been told that count.

    Attributes:
        parts: The number of micro-batches that have rows.
    """

    def __init__(self, program: program_pb2.Program, free: Mapping[int, int], mesh: Mesh) -> None:
        self.table, self._schedule = program.sizes, program.schedule
        self.parts = self._micro_batches = structure.micro_batch_count(program)
        self._free, self._mesh = free, mesh
        self._part: int | None = None
        self._slots: dict[int, Any] = {}
        self._values: list[float] = []
        if self._schedule.row_shares and (rows := sizes.rows_of(program)) is not None:
            self._deal_out_rows(rows, free.get(rows, self._schedule.rows))
        self._compute()

    def __getitem__(self, index: int) -> int:
        require(math.isfinite(self._values[index]), f"size {index} of the plan has no value")
        return int(self._values[index])

    def real(self, index: int) -> float:
        return self._values[index]

    def shape_of(self, type: graph_pb2.TensorType) -> tuple[int, ...]:
        return tuple(map(self.__getitem__, type.sizes)) or tuple(type.shape)

    def of_part(self, index: int) -> "Shares":
        """Those of one micro-batch."""
        if self._micro_batches == 1 or not self.table:
            return self
        part = copy.copy(self)
        part._part, part._slots = index, dict(self._slots)
        part._compute()
        return part

    def learn(self, count: int, rows: int | None, counts: Sequence[int]) -> None:
        """Sets a count, from those of its mask's rows. `rows` is their size, if that varies."""
        taken = numpy.ones(1, dtype=bool)
        for digit in () if rows is None else sizes.digits(self.table, rows):
            own = numpy.diff(self.edges(digit, int(self.table[digit].value))) > 0
            taken = numpy.outer(taken, own).ravel()
        slots = numpy.zeros(len(counts) if rows is None else len(taken), dtype=numpy.int64)
        slots[slice(None) if rows is None else taken] = counts
        self._slots[count] = slots
        self._compute()

    def edges(self, index: int, cells: int) -> Any:
        """Where each of so many equal cells of a size's positions begins, and the last one ends."""
        slots = self._slots[index] if index in self._slots else numpy.array([self[index]])
        slot, rest = numpy.divmod(numpy.arange(cells + 1) * len(slots), cells)
        counts = numpy.append(slots, 0)
        starts = numpy.cumsum(counts) - counts
        return starts[slot] - (-rest * counts[slot] // cells)

    def cells_of(self, *indices: int) -> tuple[list[Cells], int]:
        """What this rank holds under several shares of one size, in cells that suit them all.

        It also returns the most elements that any cell has, on any rank.
        """
        wholes, cuts = zip(*map(self._taken_apart, indices), strict=True)
        require(len(set(wholes)) == 1, "a collective's sizes are no shares of one size")
        lengths = numpy.diff(self.edges(wholes[0], _cells(*cuts)))
        held = (numpy.flatnonzero(_chosen(each, len(lengths))) for each in cuts)
        return [{int(x): int(lengths[x]) for x in each} for each in held], int(lengths.max())

    def micro_batch_runs(self, digit: int, blocks: int, index: int) -> list[tuple[int, int]]:
        """The start and length of what a micro-batch has of each block of this rank's digit."""
        whole, cuts = self._taken_apart(digit)
        cut = blocks, self._micro_batches, index
        lengths = numpy.diff(self.edges(whole, _cells([*cuts, cut])))
        held = _chosen(cuts, len(lengths))
        by_part = lengths[held].reshape(blocks, self._micro_batches, -1).sum(2).ravel().tolist()
        runs = zip(itertools.accumulate(by_part, initial=0), by_part, strict=False)
        return list(runs)[index :: self._micro_batches]

    def _taken_apart(self, index: int) -> tuple[int, list[Cut]]:
        size, mesh = self.table[index], self._mesh
        if size.op not in (size_pb2.SIZE_OP_SHARE, size_pb2.SIZE_OP_END):
            return index, []
        cuts = [(x.blocks, mesh.sizes[x.axis], mesh.coordinate(x.axis)) for x in size.cuts]
        return size.operands[0], cuts

    def _compute(self) -> None:
        self._values = []
        for index, size in enumerate(self.table):
            self._values.append(self._value(index, size, [self._values[x] for x in size.operands]))

    def _value(self, index: int, size: size_pb2.Size, operands: Sequence[float]) -> float:
        if index in self._free:
            return self._free[index]
        if index in self._slots:
            return int(self._slots[index].sum())
        is_early = size.op == size_pb2.SIZE_OP_PART and self._part is None
        if is_early or size.op == size_pb2.SIZE_OP_COUNT or any(map(math.isnan, operands)):
            return math.nan
        match size.op:
            case size_pb2.SIZE_OP_PARTS:
                return self._deal_out_rows(size.operands[0], self[size.operands[0]])
            case size_pb2.SIZE_OP_PART:
                slots = self._slots[size.operands[0]]
                by_part = slots.reshape(size.cuts[0].blocks, self._micro_batches, -1)
                self._slots[index] = by_part[:, self._part].ravel()
                return int(self._slots[index].sum())
            case size_pb2.SIZE_OP_SHARE | size_pb2.SIZE_OP_END:
                whole, cuts = self._taken_apart(index)
                edges = self.edges(whole, _cells(cuts))
                held = _chosen(cuts, len(edges) - 1)
                is_end = size.op == size_pb2.SIZE_OP_END
                return int(edges[1:][held][-1] if is_end else numpy.diff(edges)[held].sum())
        return sizes.compute(size, operands)

    def _deal_out_rows(self, rows: int, count: int) -> int:
        """As few micro-batches as have room share them evenly."""
        most = self._schedule.rows if self._schedule.row_shares else self.table[rows].value
        self.parts = max(math.ceil(count / (most / self._micro_batches)), 1)
        used = _in_proportion(count, [1] * self.parts)
        slots = numpy.pad(used, (0, self._micro_batches - self.parts))
        self._slots[rows] = rows_by_position(self._schedule, slots).ravel()
        return self.parts


def rows_by_position(schedule: program_pb2.Schedule, rows: Any) -> Any:
    """Of a micro-batch's rows, those at each position along axis 0. Equal shares count as one."""
    shares = schedule.row_shares
    weights = (
        numpy.repeat([x.rows for x in shares], [x.positions for x in shares]) if shares else [1]
    )
    return _in_proportion(rows, weights)


def _in_proportion(counts: Any, weights: Any) -> Any:
    """Each count in parts, along a new dimension. While it is at most the weights' sum, no part is
    more than its weight."""
    ends = numpy.cumsum(weights)
    return numpy.diff(-(-numpy.multiply.outer(counts, ends) // ends[-1]), prepend=0)


def _cells(*cuts: Sequence[Cut]) -> int:
    """The least number of equal cells of which each of these takes whole ones."""
    return math.lcm(*(blocks * parts for each in cuts for blocks, parts, _ in each))


def _chosen(cuts: Sequence[Cut], cells: int) -> Any:
    """For each cell, whether all the cuts take it."""
    chosen = numpy.ones(cells, dtype=bool)
    for blocks, parts, own in cuts:
        chosen &= numpy.arange(cells) * (blocks * parts) // cells % parts == own
    return chosen
