"""Gets each rank the rows of a batch that its program reads, and no others.

A program deals the rows of each micro-batch out to the ranks. In a local step, each rank is given
one run of the global batch instead. With two micro-batches on two ranks:

    row                  0 1 2 3 4 5 6 7
    is given to rank     0 0 0 0 1 1 1 1
    is read by rank      0 0 1 1 0 0 1 1
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch import Tensor

from meshplan._distributed import ranks
from meshplan._distributed.mesh import Mesh
from meshplan._distributed.shares import Shares
from meshplan._formats import sizes
from meshplan._model.tensor_types import as_bytes
from meshplan.v1 import graph_pb2


def readers(value: graph_pb2.Input, shares: Shares, mesh: Mesh, micro_batches: int) -> Any:
    """For each row of an input, the position along its `row_axes` of the ranks that read it."""
    rows, parts = shares.shape_of(value.type)[0], mesh.size(value.row_axes)
    if parts == 1:
        return numpy.zeros(rows, dtype=int)
    cells = micro_batches * parts
    if value.type.sizes:
        major = sizes.digits(shares.table, value.type.sizes[0])[0]
        lengths = numpy.diff(shares.edges(major, cells)) * (rows // shares[major])
    else:
        lengths = rows // cells
    return numpy.repeat(numpy.arange(cells) % parts, lengths)


def chosen(tensor: Tensor, is_chosen: Any) -> list[Tensor]:
    """The runs of rows for which a flag is set. An empty one stands for none."""
    borders = numpy.flatnonzero(numpy.diff(is_chosen, prepend=False, append=False))
    return [tensor[start:end] for start, end in borders.reshape(-1, 2).tolist()] or [tensor[:0]]


def joined(runs: Sequence[Tensor]) -> Tensor:
    return runs[0] if len(runs) == 1 else torch.cat(list(runs))


class RowExchange:
    """Among the ranks that differ along the axes by which a local step's rows are given."""

    def __init__(self, mesh: Mesh, axes: Sequence[int]) -> None:
        """Every rank makes one."""
        self._mesh, self._axes = mesh, axes
        flat = mesh.flattened(axes) if axes and (len(axes) > 1 or not mesh.is_idle) else None
        self._group = None if flat is None or mesh.is_idle else flat.get_group()

    def own_rows(
        self, given: Tensor, counts: Sequence[int], readers: Any, axes: Sequence[int]
    ) -> Tensor:
        """From what this rank was given to what it reads. All must call it.

        `counts` has the rows that each was given, and `readers` are positions along `axes`.
        """
        mesh = self._mesh
        grid = numpy.unravel_index(range(len(counts)), [mesh.sizes[axis] for axis in self._axes])
        coordinates = dict(zip(self._axes, grid, strict=True))
        positions = numpy.zeros(len(counts), dtype=int)  # Of each peer, along `axes`.
        for axis in axes:
            positions = positions * mesh.sizes[axis] + coordinates.get(axis, mesh.coordinate(axis))
        givers, own = numpy.repeat(numpy.arange(len(counts)), counts), mesh.position(self._axes)
        of_given, is_read = readers[givers == own], readers == positions[own]
        reading = numpy.isin(readers, positions)
        if len(set(positions)) == len(counts) and (positions[givers] == readers)[reading].all():
            return joined(chosen(given, of_given == positions[own]))

        sent = numpy.bincount(of_given, minlength=mesh.size(axes))[positions]
        runs = [x for each in positions[sent > 0] for x in chosen(given, of_given == each)]
        received = numpy.bincount(givers[is_read], minlength=len(counts))
        result = given.new_zeros((int(received.sum()), *given.shape[1:]))
        row_bytes = math.prod(given.shape[1:]) * given.itemsize
        if ranks.has_peers():
            dist.all_to_all_single(
                as_bytes(result),
                as_bytes(joined(runs or [given[:0]]).contiguous()),
                (received * row_bytes).tolist(),
                (sent * row_bytes).tolist(),
                group=self._group,
            )
        return result
