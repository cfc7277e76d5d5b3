"""The differentiable collectives that a program calls to change how a tensor is split.

Each works along one mesh axis, and the plan names both its forward and its backward. The server's
replay allocates and frees as these functions do, so change the two together.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshplan._distributed.mesh import Mesh
from meshplan._errors import require
from meshplan._formats.structure import check_axes
from meshplan._torch.distributed import all_gather, reduce_scatter
from meshplan.v1 import placement_pb2
from meshplan.v1.placement_pb2 import Split


def part(whole: Tensor, split: Split, size: int, coordinate: int) -> Tensor:
    """A contiguous copy of what one of `size` devices holds."""
    own = parts(whole, split, size)[coordinate].clone(memory_format=torch.contiguous_format)
    return own.flatten(split.dim, split.dim + 1)


def parts(whole: Tensor, split: Split, size: int) -> Tensor:
    """A view with the device first, and the split dimension as (blocks, rest)."""
    return torch.unflatten(whole, split.dim, (split.blocks, size, -1)).movedim(split.dim + 1, 0)


def _join(stacked: Tensor, split: Split) -> Tensor:
    """The whole tensor, from the devices' local tensors stacked."""
    blocks = torch.unflatten(stacked, split.dim + 1, (split.blocks, -1)).movedim(0, split.dim + 1)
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
        all_gather(stacked.view(-1), x.contiguous().view(-1), group=self.group)
        return _join(stacked, self.source)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        sent = parts(x, self.target, self.size).contiguous()
        own = x.new_empty(sent.shape[1:])
        reduce_scatter(_as_real(own).view(-1), _as_real(sent).view(-1), group=self.group)
        return own.flatten(self.target.dim, self.target.dim + 1)

    def all_to_all(self, x: Tensor) -> Tensor:
        sent = parts(x, self.target, self.size).contiguous()
        received = x.new_empty(sent.shape)
        dist.all_to_all_single(received, sent, group=self.group)
        del sent
        return _join(received.flatten(self.target.dim + 1, self.target.dim + 2), self.source)


_KINDS = {
    placement_pb2.COLLECTIVE_KIND_IDENTITY: _Change.identity,
    placement_pb2.COLLECTIVE_KIND_SLICE: _Change.slice,
    placement_pb2.COLLECTIVE_KIND_PAD: _Change.pad,
    placement_pb2.COLLECTIVE_KIND_MASK: _Change.mask,
    placement_pb2.COLLECTIVE_KIND_ALL_GATHER: _Change.all_gather,
    placement_pb2.COLLECTIVE_KIND_REDUCE_SCATTER: _Change.reduce_scatter,
    placement_pb2.COLLECTIVE_KIND_ALL_REDUCE: _Change.all_reduce,
    placement_pb2.COLLECTIVE_KIND_ALL_TO_ALL: _Change.all_to_all,
}

_Direction = Callable[[Tensor], Tensor]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: _Direction, backward: _Direction) -> Tensor:
        ctx.direction = backward
        return forward(x.resolve_conj())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.direction(gradient.resolve_conj()), None, None


def build_collective(message: placement_pb2.Collective, mesh: Mesh) -> _Direction:
    """A differentiable function that does what `message` says, and saves nothing."""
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

    return collective
