"""`ParameterLayout`: how one parameter is split over the ranks, and which meshes store it.

The first program that uses a parameter chooses its layout. Later programs must keep it.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from meshplan._distributed import host
from meshplan._distributed.mesh import Mesh
from meshplan._formats import structure
from meshplan._model.tensor_types import name_of
from meshplan._runtime.parameters import shards
from meshplan._runtime.parameters.groups import allocate_sharded
from meshplan._torch.dtensors import StridedShard, with_own_part
from meshplan.v1 import placement_pb2, planner_pb2, program_pb2


@dataclass(frozen=True)
class ParameterLayout:
    """The layout of one parameter.

    Attributes:
        parameter: Its type, and how it is split while it is used.
        group: The dimension and the axes by which FSDP2 stores it. The other fields do not count.
        meshes: The pipeline's meshes that store it. A tied parameter may be on several.
    """

    parameter: program_pb2.Parameter
    group: program_pb2.ParameterGroup
    meshes: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.parameter.input.type.shape)

    def is_like(self, other: "ParameterLayout") -> bool:
        """Whether a program that expects `other` can use a parameter here, on a mesh of both."""
        return self._layout() == other._layout()

    def shard(self, mesh: Mesh) -> shards.Shard:
        return shards.parameter_shard(self.parameter, self.group, mesh, self.meshes[-1])

    def allocate(
        self, like: Tensor, dtype: torch.dtype, mesh: Mesh, may_reuse: bool = False
    ) -> Tensor:
        """Storage for this rank's part of `like`, without values. It is on meta on other meshes.

        With `may_reuse`, a parameter that is not split keeps its values, and its memory if it can.
        """
        if mesh.index not in self.meshes:
            return nn.Parameter(
                torch.empty(self.shape, dtype=dtype, device="meta"), like.requires_grad
            )
        if self.group.shard_axes or self.group.replicate_axes:
            return allocate_sharded(
                self.as_used(like, dtype, mesh), self.group, mesh, self.parameter.on_host
            )
        if self.parameter.on_host:
            own = host.empty(self._local_shape(mesh.axes, mesh), dtype, mesh.device)
            if isinstance(used := self.as_used(like, dtype, mesh), DTensor):
                own = with_own_part(used, own)
            return nn.Parameter(own, like.requires_grad)
        if any(placement.HasField("split") for placement in self.parameter.placement):
            return self._split(like, dtype, mesh.device, mesh.axes, mesh)
        # It has the model's own strides, for which the program's views are valid.
        strides = (
            self.parameter.input.type.strides or torch.empty(self.shape, device="meta").stride()
        )
        if may_reuse and not like.is_meta:
            own = like.to(mesh.device, dtype)
        else:
            own = torch.empty_strided(self.shape, tuple(strides), dtype=dtype, device=mesh.device)
        if mesh.axes:
            own = DTensor.from_local(own.detach(), mesh.submesh(mesh.axes))
        return own if own is like else nn.Parameter(own.detach(), like.requires_grad)

    def as_used(self, like: Tensor, dtype: torch.dtype, mesh: Mesh) -> nn.Parameter:
        """On meta, the parameter as it is when its group has gathered it."""
        axes = set(mesh.axes).difference(self.group.shard_axes, self.group.replicate_axes)
        return self._split(like, dtype, torch.device("meta"), axes, mesh)

    def message(self, name: str, dtype: torch.dtype, mesh: Mesh) -> planner_pb2.ResidentParameter:
        shape = self._local_shape(mesh.axes, mesh)
        if self.group.shard_axes:
            dim = self.group.shard_dim
            shape[dim] = math.ceil(shape[dim] / mesh.size(self.group.shard_axes))
        return planner_pb2.ResidentParameter(
            name=name,
            placement=self.parameter.placement,
            shard_axes=sorted(self.group.shard_axes),
            replicate_axes=sorted(self.group.replicate_axes),
            shard_dim=self.group.shard_dim,
            on_host=self.parameter.on_host,
            meshes=self.meshes,
            dtype=name_of(dtype),
            stored_bytes=math.prod(shape) * dtype.itemsize,
        )

    def _layout(self) -> tuple[object, ...]:
        axes = sorted(self.group.shard_axes), sorted(self.group.replicate_axes)
        place = list(self.parameter.placement), self.parameter.on_host
        return self.shape, place, axes, self.group.shard_dim

    def _local_shape(self, axes: Collection[int], mesh: Mesh) -> list[int]:
        shape = list(self.shape)
        for axis in axes:
            if self.parameter.placement[axis].HasField("split"):
                shape[self.parameter.placement[axis].split.dim] //= mesh.sizes[axis]
        return shape

    def _split(
        self,
        like: Tensor,
        dtype: torch.dtype,
        device: torch.device,
        axes: Collection[int],
        mesh: Mesh,
    ) -> nn.Parameter:
        """A contiguous, empty parameter for this rank's part: a DTensor over `axes`, if any."""
        own = torch.empty(self._local_shape(axes, mesh), dtype=dtype, device=device)
        if axes:
            whole = torch.empty(self.shape, device="meta")
            splits = structure.splits_in_turn(self.parameter, mesh.sizes)
            placements = [_dtensor_placement(splits.get(axis)) for axis in sorted(axes)]
            own = DTensor.from_local(
                own, mesh.submesh(axes), placements, shape=whole.shape, stride=whole.stride()
            )
        return nn.Parameter(own, like.requires_grad)


def layouts_in(program: program_pb2.Program) -> Iterator[tuple[str, ParameterLayout]]:
    """Where a program stores each of its parameters."""
    groups = {member: group for group in program.groups for member in group.parameters}
    held = [
        set(structure.local_parameters(program, x)) for x in range(structure.mesh_count(program))
    ]
    for index, parameter in enumerate(program.parameters):
        meshes = tuple(mesh for mesh, own in enumerate(held) if index in own)
        group = groups.get(index, program_pb2.ParameterGroup())
        yield parameter.input.name, ParameterLayout(parameter, group, meshes)


def _dtensor_placement(split: placement_pb2.Split | None) -> Placement:
    if split is None:
        return Replicate()
    dim, blocks = split.dim, split.blocks
    return Shard(dim) if blocks == 1 else StridedShard(dim, split_factor=blocks)
