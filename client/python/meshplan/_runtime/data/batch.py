"""Turns a step's arguments into the shapes of the global batch, and this rank's inputs."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from meshplan._distributed import ranks
from meshplan._distributed.mesh import Mesh
from meshplan._distributed.shares import Shares
from meshplan._errors import require, within
from meshplan._formats import sizes, structure
from meshplan._formats.sizes import Shapes
from meshplan._model.tensor_types import memory_order, meta_tensor, named, resized
from meshplan._runtime.data import rows
from meshplan._runtime.data.arguments import Signature
from meshplan.v1 import graph_pb2, plan_pb2, program_pb2


@dataclass(frozen=True)
class Batch:
    """One call of a step.

    Attributes:
        tensors: Those that this rank was given, by their places.
        shapes: Those of the global batch. Media of which it has none are left out.
        counts: For each tensor of which a local call has a part, the length of each data rank's.
    """

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    shapes: Shapes
    counts: Mapping[str, Sequence[int]]


class BatchReader:
    """Reads the calls of one job. In a local one, each data rank gives up to `share` rows.

    Each also gives the media of its own rows. Any other argument is the same on every rank.

    Attributes:
        largest: The shapes of the largest batch.
    """

    def __init__(self, model: nn.Module, plan: plan_pb2.Plan, mesh: Mesh) -> None:
        self._mesh, self.signature = mesh, Signature(model, plan.program)
        self._axes = sorted(axis for axis in plan.data_axes if mesh.sizes[axis : axis + 1] != [1])
        with within("data_axes"):
            structure.check_axes(self._axes, mesh.sizes)
        while self.signature.rows % mesh.size(self._axes):
            self._axes.pop()  # It splits inside the rows.
        self.data_size, self.data_rank = mesh.size(self._axes), mesh.position(self._axes)
        self.share = self.signature.rows // self.data_size
        self.largest = {k: tuple(x.type.shape) for k, x in self.signature.tensors.items()}
        self._fixed = {
            place: [
                not sizes.varies(plan.program.sizes, x, dim) for dim in range(len(x.type.shape))
            ]
            for place, x in self.signature.tensors.items()
        }
        self._padded = [k for k, x in self.signature.tensors.items() if x.HasField("pad")]
        self.is_padded = bool(self._padded)
        self._exchange: rows.RowExchange | None = None

    def survey(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], is_local: bool
    ) -> list[int] | None:
        """Tells all ranks each one's rows, and the longest of each dimension. All must call it.

        It refuses nothing, so that no rank waits for one that has failed.
        """
        if not (self._padded and self.data_size > 1 and ranks.has_peers()):
            return None
        counts = numpy.zeros((1 + len(self.signature.media), self.data_size), dtype=int)
        extents, has_failed = self._extents({}), True
        with contextlib.suppress(Exception):
            tensors = self.signature.read(args, kwargs, self._limit(is_local))
            counts[:, self.data_rank], extents = self._lengths(tensors), self._extents(tensors)
            has_failed = False
        return [
            -x
            for x in ranks.minimum([-x for x in (has_failed, *counts.ravel().tolist(), *extents)])
        ]

    def read(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        is_local: bool,
        survey: list[int] | None,
    ) -> Batch | None:
        """Checks a call. It returns None if another rank is about to refuse its own."""
        signature = self.signature
        tensors = signature.read(args, kwargs, self._limit(is_local))
        own, extents = self._lengths(tensors), self._extents(tensors)
        lengths = [[length] * (self.data_size if is_local else 1) for length in own]
        if survey and survey[0]:
            return None
        if survey and is_local:
            end = 1 + len(own) * self.data_size
            lengths, extents = numpy.reshape(survey[1:end], (len(own), -1)).tolist(), survey[end:]
            require(
                [each[self.data_rank] for each in lengths] == own,
                "ranks of one data_rank were given different rows",
            )
        require(sum(lengths[0]) > 0, "the batch has no rows")
        counts = dict.fromkeys(signature.with_rows, lengths[0])
        counts |= dict(zip(signature.media, lengths[1:], strict=True))
        shapes, longest = dict(self.largest), iter(extents)
        for place in self._padded:
            found = [next(longest) for _ in shapes[place]]
            shapes[place] = (sum(counts[place]), *found[1:]) if place in counts else (*found,)
        for place in signature.media:
            total, most = shapes[place][0], self.largest[place][0]
            require(
                total <= most,
                f"the ranks' {signature.name(place)!r} have {total} entries in all, but the plan "
                f"is for at most {most}",
            )
            if total == 0:
                del shapes[place]
        return Batch(args, kwargs, tensors, shapes, counts if is_local and self._axes else {})

    def filled(self, batch: Batch, with_rows: bool) -> Batch:
        """The batch with the largest size in each dimension for which the plan has only that."""

        def size(place: str, dim: int) -> int:
            is_spared = dim == 0 and (
                place in self.signature.media
                or (not with_rows and place in self.signature.with_rows)
            )
            is_filled = self._fixed[place][dim] and not is_spared
            return (self.largest if is_filled else batch.shapes)[place][dim]

        shapes = {
            x: tuple(size(x, dim) for dim in range(len(self._fixed[x]))) for x in batch.shapes
        }
        full = self.signature.with_rows if with_rows and batch.counts else ()
        counts = {**batch.counts, **{place: [self.share] * self.data_size for place in full}}
        return dataclasses.replace(batch, shapes=shapes, counts=counts)

    def shared(self, batch: Batch, is_local: bool) -> dict[str, Tensor]:
        """By their names, the tensors that all ranks must have been given alike."""
        own = self.signature.with_rows + self.signature.media if is_local else ()
        return {self.signature.name(k): x for k, x in batch.tensors.items() if k not in own}

    def as_captured(self, batch: Batch, shapes: Shapes) -> tuple[list[Any], dict[str, Any]]:
        """The call as a trace takes it, with meta tensors of these shapes."""

        def make(place: str) -> Tensor:
            type = self.signature.tensors[place].type
            if shapes[place] == self.largest[place]:
                return meta_tensor(type)
            return resized(named(torch.dtype, type.dtype), shapes[place], type.strides)

        return self.signature.as_captured(batch.args, batch.kwargs, {x: make(x) for x in shapes})

    def inputs(
        self, batch: Batch, program: program_pb2.Program
    ) -> tuple[dict[str, Tensor], Shares]:
        """This rank's part of the batch by the program's names, and its sizes. All must call it."""
        count = structure.micro_batch_count(program)
        free = sizes.free_values(program.sizes, program.inputs, batch.shapes)
        shares = Shares(program, free, self._mesh)
        if batch.counts and self._exchange is None:
            self._exchange = rows.RowExchange(self._mesh, self._axes)
        if self._mesh.is_idle:
            return {}, shares
        given = (value for value in program.inputs if value.kind in structure.USER_KINDS)
        return {x.name: _laid_out(self._own(batch, x, shares, count), x) for x in given}, shares

    def _own(self, batch: Batch, value: graph_pb2.Input, shares: Shares, count: int) -> Tensor:
        place, mesh = sizes.place_of(value), self._mesh
        tensor, shape = batch.tensors[place], batch.shapes[place]
        if counts := batch.counts.get(place):
            shape = counts[self.data_rank], *shape[1:]
        dtype = named(
            torch.dtype, self.signature.tensors[place].type.dtype
        )  # One without rows may have any.
        tensor = fill(tensor.to(dtype), shape, self.signature.tensors[place].pad)
        if not (counts or value.row_axes):
            return self._on_device(tensor)
        readers = rows.readers(value, shares, mesh, count)
        if counts:
            assert self._exchange is not None
            return self._exchange.own_rows(self._on_device(tensor), counts, readers, value.row_axes)
        is_read = readers == mesh.position(value.row_axes)
        return self._on_device(rows.joined(rows.chosen(tensor, is_read)))

    def _limit(self, is_local: bool) -> int:
        return self.share if is_local else self.signature.rows

    def _lengths(self, tensors: Mapping[str, Tensor]) -> list[int]:
        """The number of rows, and the length of each of the media."""
        count = next((len(tensors[place]) for place in self.signature.with_rows), self.share)
        return [count, *(len(tensors[place]) for place in self.signature.media)]

    def _extents(self, tensors: Mapping[str, Tensor]) -> list[int]:
        """The dimensions of all arguments that may be smaller. One without rows has no say."""
        found: list[int] = []
        for place in self._padded:
            is_empty = place not in tensors or tensors[place].shape[:1] == (0,)
            found += [0] * len(self.largest[place]) if is_empty else tensors[place].shape
        return found

    def _on_device(self, tensor: Tensor) -> Tensor:
        """A GPU reads pinned memory when it gets there, and the host need not wait for that.

        So even a pinned tensor is copied: by then, the caller may have put the next batch in it.
        """
        is_gpu = self._mesh.device.type == "cuda"
        if tensor.is_cpu and is_gpu:
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return tensor.to(self._mesh.device, non_blocking=is_gpu)


def fill(tensor: Tensor, shape: Sequence[int], pad: float) -> Tensor:
    """A tensor of this shape that begins with `tensor`, and has `pad` elsewhere."""
    if tensor.shape == tuple(shape):
        return tensor
    whole = tensor.new_full(tuple(shape), pad)
    if tensor.numel():
        whole[tuple(map(slice, tensor.shape))] = tensor
    return whole


def stacked(tensors: Sequence[Tensor], pad: float, blocks: int = 1) -> Tensor:
    """The rows of all, filled to the longest. Each of so many `blocks` is joined by itself."""
    shape = [max(sizes) for sizes in zip(*(x.shape[1:] for x in tensors), strict=True)]
    parts = (fill(x, [len(x), *shape], pad) for x in tensors)
    return torch.cat([torch.unflatten(x, 0, (blocks, -1)) for x in parts], 1).flatten(0, 1)


def _laid_out(tensor: Tensor, value: graph_pb2.Input) -> Tensor:
    """With its dimensions in memory as they were captured, which is what the plan has counted."""
    strides = tuple(value.type.strides)
    if tensor.stride() == strides:
        return tensor
    if not strides or 0 in strides:
        return tensor.contiguous()
    order = memory_order(strides)
    return tensor.permute(order).contiguous().movedim(tuple(range(len(order))), tuple(order))
