"""`Mesh`: this rank's coordinates among a plan's devices, and the process groups along each axis.

Ranks are numbered with the pipeline outermost, and then the plan's axes in order. Every rank must
create every process group, even one that it is not in.

A plan may use only the first of its cluster's ranks. The others are *idle*: they have no stage and
no parameter, make the same calls as all, and are sent each step's results.
"""

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshplan._distributed import devices, ranks
from meshplan._errors import require
from meshplan._formats.structure import collective_nodes, mesh_count
from meshplan._torch.distributed import join_flattened
from meshplan._torch.tracing import unset_fake_temporarily
from meshplan.v1 import program_pb2

PIPELINE_AXIS = "meshplan_pipeline"


def world_size(program: program_pb2.Program) -> int:
    return mesh_count(program) * math.prod(axis.size for axis in program.mesh.axes)


class Mesh:
    """This rank's mesh, which is number `index` of the `count` that a pipeline passes through.

    Axes are given by their index in the plan.

    Attributes:
        is_idle: This rank is in none of them. Its `index` is `count`, and its coordinates are 0.
        is_partial: Some rank lacks a stage, and so that stage's parameters.
    """

    def __init__(self, program: program_pb2.Program, device: torch.device, most: int = 0) -> None:
        """The job has the program's ranks, or else the `most` that its cluster has."""
        self.device = devices.take(device)
        self.sizes = [axis.size for axis in program.mesh.axes]
        self._names = [axis.name for axis in program.mesh.axes]
        self.count = mesh_count(program)
        used = world_size(program)
        idle = range(used, _checked_world_size(used, most))
        self.is_partial = self.count > 1 or bool(idle)
        self.index = (
            min(dist.get_rank() // math.prod(self.sizes), self.count) if self.is_partial else 0
        )
        self.is_idle = self.index == self.count
        # Axes of size 1 are left out, and with none left there is no process group.
        self.axes = [axis for axis, size in enumerate(self.sizes) if size > 1]
        grid = {self._names[axis]: self.sizes[axis] for axis in self.axes}
        if self.count > 1:
            grid = {PIPELINE_AXIS: self.count} | grid
        if grid:
            with unset_fake_temporarily():  # A mesh reads its ranks from a tensor.
                members = torch.arange(used, device="cpu").view(tuple(grid.values()))
                self._mesh = DeviceMesh(device.type, members, mesh_dim_names=tuple(grid))
        self.with_idle = None  # Rank 0 and the idle ranks, if this is one of them.
        if idle and ranks.has_peers():
            group = dist.new_group([0, *idle])
            self.with_idle = group if dist.get_rank() in (0, *idle) else None
        if self.count > 1 and ranks.has_peers() and not self.is_idle:
            # NCCL makes a group's communicator in its first call, which all ranks must be in.
            dist.all_reduce(torch.zeros(1, device=self.device), group=self.pipeline_group())
        self._groups: dict[tuple[int, ...], dist.ProcessGroup] = {}
        self.prepare(program)

    def prepare(self, program: program_pb2.Program) -> None:
        """Creates the process groups that a program needs. Every rank calls it."""
        sets = [axes for each in program.groups for axes in (each.replicate_axes, each.shard_axes)]
        sets += [node.collective.axes for node in collective_nodes(program)]
        for axes in dict.fromkeys(map(tuple, sets)):
            if len(axes) > 1:
                self.flattened(axes)

    def pipeline_group(self) -> dist.ProcessGroup:
        """The devices with this one's coordinates, one of each mesh. There must be several."""
        return self._mesh.get_group(PIPELINE_AXIS)

    def group_of(self, meshes: tuple[int, ...]) -> dist.ProcessGroup:
        """The part of the pipeline group in these meshes. Every rank calls it, in them or not."""
        if meshes not in self._groups:
            size = math.prod(self.sizes)
            members = [[mesh * size + place for mesh in meshes] for place in range(size)]
            self._groups[meshes] = dist.new_subgroups_by_enumeration(members)[0]
        return self._groups[meshes]

    def coordinate(self, axis: int) -> int:
        return 0 if self.is_idle else self._mesh.get_local_rank(self._names[axis])

    def size(self, axes: Iterable[int]) -> int:
        """The number of devices that differ only along `axes`."""
        return math.prod(self.sizes[axis] for axis in axes)

    def position(self, axes: Iterable[int]) -> int:
        """This rank's index among those, with the first of `axes` outermost."""
        index = 0
        for axis in axes:
            index = index * self.sizes[axis] + self.coordinate(axis)
        return index

    def process_group(self, *axes: int) -> dist.ProcessGroup:
        if len(axes) > 1:
            return self.flattened(axes).get_group()
        return self._mesh.get_group(*self._named(axes))

    def submesh(self, axes: Iterable[int]) -> DeviceMesh:
        """The devices that differ from this one only along `axes`."""
        return self._mesh[self._named(axes)]

    def flattened(self, *dimensions: Iterable[int]) -> DeviceMesh:
        """Like `submesh`, with each set of axes that is not empty merged into one dimension."""
        parts = [self.submesh(axes) for axes in dimensions if axes]
        with unset_fake_temporarily():
            return join_flattened(parts)

    def _named(self, axes: Iterable[int]) -> tuple[str, ...]:
        return tuple(self._names[axis] for axis in sorted(axes))


def _checked_world_size(size: int, most: int) -> int:
    hint = "call torch.distributed.init_process_group first"
    require(size == 1 or dist.is_initialized(), f"the plan is for {size} ranks: {hint}")
    found = dist.get_world_size() if dist.is_initialized() else 1
    wanted = f"{size} or {most}" if most > size else size
    require(
        found in (size, max(most, size)),
        f"the plan is for a world size of {wanted}, but this one is {found}",
    )
    return found
