"""The differentiable collectives that a program calls to change how a tensor is split.

Each works along one mesh axis, and the plan names both its forward and its backward. The server's
replay allocates and frees as these functions do, so change the two together.

Where devices hold uneven shares, each fills its own to one length, and takes the filling out of
what it gets. No operator ever sees it.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshplan._distributed.mesh import Mesh
from meshplan._distributed.shares import Cells, Shares
from meshplan._errors import require
from meshplan._formats.structure import check_axes
from meshplan._model.tensor_types import as_bytes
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
    return blocks.flatten(split.dim, split.dim + 2)


def _as_real(x: Tensor) -> Tensor:
    """NCCL has no complex numbers, and PyTorch hides that in its other collectives only."""
    return torch.view_as_real(x) if x.is_complex() else x


@dataclass(frozen=True)
class _Change:
    """One direction of a collective. Each method is one kind."""

    group: dist.ProcessGroup
    size: int
    coordinate: int
    source: Split
    target: Split

    def identity(self, x: Tensor) -> Tensor:
        return x.view_as(x)

    def slice(self, x: Tensor) -> Tensor:
        return part(x, self.target, self.size, self.coordinate)

    def pad(self, x: Tensor) -> Tensor:
        shape = list(x.shape)
        shape[self.source.dim] *= self.size
        padded = x.new_zeros(shape)
        own = parts(padded, self.source, self.size)[self.coordinate]
        own.copy_(x.view(own.shape))
        return padded

    def mask(self, x: Tensor) -> Tensor:
        if self.coordinate > 0:
            return x.new_zeros(x.shape)
        return x.clone(memory_format=torch.contiguous_format)

    def all_reduce(self, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def all_gather(self, x: Tensor) -> Tensor:
        stacked = x.new_empty((self.size, *x.shape))
        all_gather(as_bytes(stacked), as_bytes(x.contiguous()), group=self.group)
        return _join(stacked, self.source)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        sent = parts(x, self.target, self.size).contiguous()
        own = x.new_empty(sent.shape[1:])
        reduce_scatter(_as_real(own).view(-1), _as_real(sent).view(-1), group=self.group)
        return own.flatten(self.target.dim, self.target.dim + 1)

    def all_to_all(self, x: Tensor) -> Tensor:
        sent = parts(x, self.target, self.size).contiguous()
        received = x.new_empty(sent.shape)
        dist.all_to_all_single(as_bytes(received), as_bytes(sent), group=self.group)
        del sent
        return _join(received.flatten(self.target.dim + 1, self.target.dim + 2), self.source)

    def mirror(self, x: Tensor) -> Tensor:
        sent, received = x.contiguous(), x.new_empty(x.shape)
        peer = self.size - 1 - self.coordinate
        counts = [x.nbytes * (each == peer) for each in range(self.size)]
        dist.all_to_all_single(as_bytes(received), as_bytes(sent), counts, counts, self.group)
        return received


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
}

_Direction = Callable[[Tensor], Tensor]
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


def _unevenly(change: "partial[Tensor]", dims: Sequence[_Uneven], x: Tensor) -> Tensor:
    """Does what `change` does for even shares."""
    if change.func in (_Change.slice, _Change.pad):
        return _regrouped(x, [each[:3] for each in dims])

    def regroup(x: Tensor, changes: list[tuple[int, Cells, Cells]]) -> Tensor:
        return _regrouped(x, changes) if any(old != new for _, old, new in changes) else x

    result = change(regroup(x, [(d, old, dict.fromkeys(old, room)) for d, old, _, room in dims]))
    return regroup(result, [(d, dict.fromkeys(new, room), new) for d, _, new, room in dims])


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: _Direction, backward: _Direction) -> Tensor:
        ctx.direction = backward
        return forward(x.resolve_conj())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.direction(gradient.resolve_conj()), None, None


def build_collective(message: placement_pb2.Collective, mesh: Mesh) -> Callable[..., Tensor]:
    """A differentiable function that does what `message` says, and saves nothing.

    It takes the tensor, and if the message has uneven dimensions the `Shares` of its micro-batch.
    """
    require(message.axes, "its collective has no axis")
    check_axes(message.axes, mesh.sizes)
    (axis,) = message.axes
    require(message.size == mesh.sizes[axis], "its collective's size is not its axis's")
    require(
        message.forward in _KINDS and message.backward in _KINDS, "its collective has no valid kind"
    )
    place = mesh.process_group(axis), message.size, mesh.coordinate(axis)
    forward = partial(_KINDS[message.forward], _Change(*place, message.source, message.target))
    backward = partial(_KINDS[message.backward], _Change(*place, message.target, message.source))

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

    return uneven_collective if message.uneven else collective
