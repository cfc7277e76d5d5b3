"""The differentiable collectives that a program calls to change how a tensor is split.

Each works within a group of devices, or between a device and its host. The plan names both its
forward and its backward. The server's replay allocates and frees as these functions do, so change
the two together.

Where devices hold uneven shares, each fills its own to one length, and takes the filling out of
what it gets. No operator ever sees it.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshplan._distributed import host
from meshplan._distributed.flights import Flight, Running, Start
from meshplan._distributed.mesh import Mesh
from meshplan._distributed.shares import Cells, Shares
from meshplan._errors import require
from meshplan._formats.structure import check_axes
from meshplan._model.tensor_types import as_bytes, widened
from meshplan._torch.distributed import all_gather, reduce_scatter
from meshplan.v1 import placement_pb2
from meshplan.v1.placement_pb2 import Split


def part(whole: Tensor, split: Split, size: int, coordinate: int) -> Tensor:
    """A contiguous copy of what one of `size` devices holds."""
    own = parts(whole, split, size)[coordinate].clone(memory_format=torch.contiguous_format)
    return own.flatten(split.dim, split.dim + 1)


def parts(whole: Tensor, split: Split, size: int) -> Tensor:
    """A view with the device first, and the split dimension as (blocks, rest)."""
    rest = whole.size(split.dim) // (split.blocks * size)
    return torch.unflatten(whole, split.dim, (split.blocks, size, rest)).movedim(split.dim + 1, 0)


def _join(stacked: Tensor, split: Split) -> Tensor:
    """The whole tensor, from the devices' local tensors stacked."""
    rest = stacked.size(split.dim + 1) // split.blocks
    blocks = torch.unflatten(stacked, split.dim + 1, (split.blocks, rest)).movedim(0, split.dim + 1)
    return _contiguous(blocks).flatten(split.dim, split.dim + 2)


def _contiguous(x: Tensor) -> Tensor:
    """CUDA copies a strided tensor element by element, so fewer and wider ones are quicker."""
    if x.is_contiguous() or not x.is_cuda:
        return x.contiguous()
    return widened(x).contiguous().view(x.dtype)


def _as_real(x: Tensor) -> Tensor:
    """NCCL has no complex numbers, and PyTorch hides that in its other collectives only."""
    return torch.view_as_real(x) if x.is_complex() else x


@dataclass(frozen=True)
class _Change:
    """One direction of a collective. Each public method starts one kind."""

    group: dist.ProcessGroup
    size: int
    coordinate: int
    overlaps: bool
    source: Split
    target: Split

    def identity(self, x: Tensor) -> Flight:
        return Flight(x.view_as(x))

    def slice(self, x: Tensor) -> Flight:
        return Flight(part(x, self.target, self.size, self.coordinate))

    def pad(self, x: Tensor) -> Flight:
        padded = x.new_zeros(self._whole_shape(x))
        own = parts(padded, self.source, self.size)[self.coordinate]
        own.copy_(x.view(own.shape))
        return Flight(padded)

    def omit(self, x: Tensor) -> Flight:
        return Flight(x.new_full((), math.nan).expand(self._whole_shape(x)))

    def mask(self, x: Tensor) -> Flight:
        if self.coordinate > 0:
            return Flight(x.new_zeros(x.shape))
        return Flight(x.clone(memory_format=torch.contiguous_format))

    def all_reduce(self, x: Tensor) -> Flight:
        total = x.clone(memory_format=torch.contiguous_format)
        return Flight(total, self._call(dist.all_reduce, total))

    def all_gather(self, x: Tensor) -> Flight:
        stacked = x.new_empty((self.size, *x.shape))
        wait = self._call(all_gather, as_bytes(stacked), as_bytes(_contiguous(x)))
        return Flight(stacked, wait, partial(_join, split=self.source))

    def reduce_scatter(self, x: Tensor) -> Flight:
        sent = _contiguous(parts(x, self.target, self.size))
        own = x.new_empty(sent.shape[1:])
        wait = self._call(reduce_scatter, _as_real(own).view(-1), _as_real(sent).view(-1))
        return Flight(own.flatten(self.target.dim, self.target.dim + 1), wait)

    def all_to_all(self, x: Tensor) -> Flight:
        sent = _contiguous(parts(x, self.target, self.size))
        received, dim = x.new_empty(sent.shape), self.target.dim + 1
        wait = self._call(dist.all_to_all_single, as_bytes(received), as_bytes(sent))
        return Flight(received.flatten(dim, dim + 1), wait, partial(_join, split=self.source))

    def mirror(self, x: Tensor) -> Flight:
        peer = self.size - 1 - self.coordinate
        return self._pass_on(x, peer, peer)

    def shift(self, x: Tensor) -> Flight:
        return self._pass_on(x, self.coordinate - 1, self.coordinate + 1)

    def _pass_on(self, x: Tensor, sender: int, receiver: int) -> Flight:
        sent, received = x.contiguous(), x.new_empty(x.shape)
        counts = (
            [x.nbytes * (each == peer % self.size) for each in range(self.size)]
            for peer in (sender, receiver)
        )
        wait = self._call(dist.all_to_all_single, as_bytes(received), as_bytes(sent), *counts)
        return Flight(received, wait)

    def _whole_shape(self, x: Tensor) -> list[int]:
        shape = list(x.shape)
        shape[self.source.dim] *= self.size
        return shape

    def _call(self, function: Callable[..., Any], *args: Any) -> Callable[[], object] | None:
        """Returns what waits for it, if it overlaps. That holds the arguments."""
        work = function(*args, group=self.group, async_op=self.overlaps)
        return (lambda: (work.wait(), args)) if self.overlaps else None


_KINDS = {
    placement_pb2.COLLECTIVE_KIND_IDENTITY: _Change.identity,
    placement_pb2.COLLECTIVE_KIND_SLICE: _Change.slice,
    placement_pb2.COLLECTIVE_KIND_PAD: _Change.pad,
    placement_pb2.COLLECTIVE_KIND_MASK: _Change.mask,
    placement_pb2.COLLECTIVE_KIND_ALL_GATHER: _Change.all_gather,
    placement_pb2.COLLECTIVE_KIND_REDUCE_SCATTER: _Change.reduce_scatter,
    placement_pb2.COLLECTIVE_KIND_ALL_REDUCE: _Change.all_reduce,
    placement_pb2.COLLECTIVE_KIND_ALL_TO_ALL: _Change.all_to_all,
    placement_pb2.COLLECTIVE_KIND_MIRROR: _Change.mirror,
    placement_pb2.COLLECTIVE_KIND_SHIFT: _Change.shift,
    placement_pb2.COLLECTIVE_KIND_OMIT: _Change.omit,
}

_Uneven = tuple[int, Cells, Cells, int]  # A dimension, its cells before and after, and their room.


def _regrouped(x: Tensor, changes: Sequence[tuple[int, Cells, Cells]]) -> Tensor:
    """A new tensor with other cells along some dimensions. Zeros stand for what `x` lacks."""
    shape = list(x.shape)
    for dim, _, wanted in changes:
        shape[dim] = sum(wanted.values())
    result = x.new_zeros(shape)
    pairs = [(x, result)]
    for dim, held, wanted in changes:
        runs = _common_runs(held, wanted)
        pairs = [
            (source.narrow(dim, start, length), target.narrow(dim, place, length))
            for source, target in pairs
            for start, place, length in runs
        ]
    for source, target in pairs:
        target.copy_(source)
    return result


def _common_runs(held: Cells, wanted: Cells) -> list[list[int]]:
    """For each run of elements that both have, its start in either, and its length."""
    starts = dict(zip(held, itertools.accumulate(held.values(), initial=0), strict=False))
    runs: list[list[int]] = []
    for cell, place in zip(wanted, itertools.accumulate(wanted.values(), initial=0), strict=False):
        if not (length := min(wanted[cell], held.get(cell, 0))):
            continue
        if runs and (starts[cell] - runs[-1][0], place - runs[-1][1]) == (runs[-1][2],) * 2:
            runs[-1][2] += length
        else:
            runs.append([starts[cell], place, length])
    return runs


def _unevenly(change: "partial[Flight]", dims: Sequence[_Uneven], x: Tensor) -> Flight:
    """Does what `change` does for even shares."""
    if change.func in (_Change.slice, _Change.pad):
        return Flight(_regrouped(x, [each[:3] for each in dims]))

    def regroup(x: Tensor, changes: list[tuple[int, Cells, Cells]]) -> Tensor:
        return _regrouped(x, changes) if any(old != new for _, old, new in changes) else x

    before = [(d, old, dict.fromkeys(old, room)) for d, old, _, room in dims]
    after = [(d, dict.fromkeys(new, room), new) for d, _, new, room in dims]
    return Flight(regroup(change(regroup(x, before)).finish(), after))


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Start, backward: Start) -> Tensor:
        ctx.direction = backward
        return forward(x.resolve_conj()).finish()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.direction(gradient.resolve_conj()).finish(), None, None


def _directions(
    message: placement_pb2.Collective, mesh: Mesh
) -> tuple["partial[Flight]", "partial[Flight]"]:
    kinds = message.forward, message.backward
    if kinds == (placement_pb2.COLLECTIVE_KIND_FROM_HOST, placement_pb2.COLLECTIVE_KIND_TO_HOST):
        return partial(host.fetch, mesh.device), partial(host.send)
    require(message.axes, "its collective has no axis")
    check_axes(message.axes, mesh.sizes)
    axes = sorted(message.axes)
    require(message.size == mesh.size(axes), "its collective's size is not that of its axes")
    require(all(kind in _KINDS for kind in kinds), "its collective has no valid kind")
    place = mesh.process_group(*axes), message.size, mesh.position(axes), message.overlaps
    return (
        partial(_KINDS[message.forward], _Change(*place, message.source, message.target)),
        partial(_KINDS[message.backward], _Change(*place, message.target, message.source)),
    )


def build_collective(
    message: placement_pb2.Collective, mesh: Mesh
) -> Callable[..., Tensor | Running]:
    """A differentiable function that does what `message` says, and saves nothing.

    It takes the tensor, and if the message has uneven dimensions the `Shares` of its micro-batch.
    One that overlaps only starts.
    """
    forward, backward = _directions(message, mesh)
    require(not (message.overlaps and message.uneven), "an uneven collective cannot overlap")

    def start(x: Tensor) -> Running:
        return Running(x, forward, backward, mesh.device)

    def collective(x: Tensor) -> Tensor:
        result: Tensor = _Collective.apply(x, forward, backward)  # type: ignore[no-untyped-call]
        return result

    def uneven_collective(x: Tensor, shares: Shares) -> Tensor:
        there, back = list[_Uneven](), list[_Uneven]()
        for each in message.uneven:
            (before, after), room = shares.cells_of(each.input_size, each.output_size)
            require(x.size(each.dim) == sum(before.values()), "a tensor is not its planned share")
            there.append((each.dim, before, after, room))
            back.append((each.dim, after, before, room))
        directions = partial(_unevenly, forward, there), partial(_unevenly, backward, back)
        result: Tensor = _Collective.apply(x, *directions)  # type: ignore[no-untyped-call]
        return result

    return start if message.overlaps else uneven_collective if message.uneven else collective
