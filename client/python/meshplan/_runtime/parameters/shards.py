"""`Shard`: which elements of a tensor this rank stores.

It is computed from the program, because DTensor's own offsets are wrong or missing for a dimension
that is split in several blocks, as a fused query, key and value is.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshplan._distributed.mesh import Mesh
from meshplan._distributed.ranks import has_peers
from meshplan._formats import structure
from meshplan._model.slices import TensorSlices
from meshplan._model.tensor_types import as_bytes
from meshplan.v1 import program_pb2


@dataclass(frozen=True)
class Shard:
    """This rank's part of one tensor. A parameter's gradient and optimizer state have the same."""

    shape: tuple[int, ...]
    # For each dimension, the global indices that the local tensor has, in its order.
    runs: Sequence[Sequence[range]]
    # Of the ranks that store equal copies, this one speaks for all.
    is_first: bool
    # The mesh axes along which ranks have different parts.
    axes: Sequence[int] = ()

    def of(self, tensor: Tensor) -> TensorSlices:
        """Views of what this rank has of `tensor`."""
        tensor = tensor.detach()
        boxes: dict[tuple[int, ...], Tensor] = {}
        if not tensor.is_meta:
            boxes = {(): tensor.to_local() if isinstance(tensor, DTensor) else tensor}
        for dim, runs in enumerate(self.runs):
            starts = list(itertools.accumulate(map(len, runs), initial=0))
            boxes = {
                (*offsets, run.start): box.narrow(dim, start, len(run))
                for offsets, box in boxes.items()
                for start, run in zip(starts, runs, strict=False)
                if run or not self.shape[dim]
            }
        return TensorSlices(self.shape, tensor.dtype, boxes)

    def gather(self, tensor: Tensor, device: torch.device, to: int | None = None) -> Tensor:
        """A whole copy on every rank, or only on rank `to`. All must call it."""
        whole = torch.zeros(self.shape, dtype=tensor.dtype, device=device)
        if self.is_first or not has_peers():
            TensorSlices.whole(whole).copy_from(self.of(tensor))
        if has_peers():
            # One rank gives each byte and the others 0, so the sum is exact for any dtype.
            data = as_bytes(whole)
            if to is None:
                dist.all_reduce(data)
            else:
                dist.reduce(data, to)
        return whole


def whole_shard(shape: Sequence[int], mesh: Mesh) -> Shard:
    """The shard of a tensor that every rank has whole."""
    is_first = mesh.index == 0 and not any(map(mesh.coordinate, mesh.axes))
    return Shard(tuple(shape), [[range(size)] for size in shape], is_first)


def parameter_shard(
    parameter: program_pb2.Parameter, group: program_pb2.ParameterGroup, mesh: Mesh, mesh_index: int
) -> Shard:
    """This rank's shard, given its group. The copy on mesh `mesh_index` is the first."""
    shape, shard_axes, dim = tuple(parameter.input.type.shape), group.shard_axes, group.shard_dim
    runs = [[range(size)] for size in shape]
    copies = set(mesh.axes).difference(shard_axes)
    for axis, split in structure.splits_in_turn(parameter, mesh.sizes).items():
        copies.remove(axis)
        (run,) = runs[split.dim]
        block = len(run) // split.blocks
        length = block // mesh.sizes[axis]
        starts = run[mesh.coordinate(axis) * length :: max(block, 1)]
        runs[split.dim] = [range(start, start + length) for start in starts]
    if shard_axes and shape[dim]:  # FSDP2 chunks it, and leaves the last ranks less or nothing.
        (run,) = runs[dim]
        length = math.ceil(len(run) / mesh.size(shard_axes))
        runs[dim] = [run[mesh.position(sorted(shard_axes)) * length :][:length]]
    is_first = mesh.index == mesh_index and not any(map(mesh.coordinate, copies))
    return Shard(shape, runs, is_first, [axis for axis in mesh.axes if axis not in copies])
