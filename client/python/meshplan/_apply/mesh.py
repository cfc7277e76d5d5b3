"""This rank's place among the devices."""

import math
import warnings
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from meshplan._errors import InvalidRequest
from meshplan.v1 import placement_pb2


def has_peers() -> bool:
    """Whether other ranks really exist. On the `fake` process group they do not."""
    return dist.is_initialized() and dist.get_world_size() > 1 and dist.get_backend() != "fake"


def choose_device(model: nn.Module, planned_type: str) -> torch.device:
    """The current GPU if the plan is for GPUs and there is one, and else the model's device."""
    if planned_type == "cuda" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    if device.type != planned_type:
        warnings.warn(
            f"the plan is for {planned_type!r} and runs on {device.type!r}, "
            "where its peak and step time do not hold",
            stacklevel=3,
        )
    return device


class Mesh:
    """A plan's mesh over the default process group. Axes are given by their index in the plan."""

    def __init__(self, mesh: placement_pb2.Mesh, device: torch.device) -> None:
        self.device = device
        self.sizes = [axis.size for axis in mesh.axes]
        self._names = [axis.name for axis in mesh.axes]
        _check_world_size(math.prod(self.sizes))
        # Axes of size 1 are left out, and with none left there is no process group.
        self.axes = [axis for axis, size in enumerate(self.sizes) if size > 1]
        if self.axes:
            shape = tuple(self.sizes[axis] for axis in self.axes)
            self._mesh = init_device_mesh(device.type, shape, mesh_dim_names=self._named(self.axes))

    def coordinate(self, axis: int) -> int:
        return self._mesh.get_local_rank(self._names[axis])

    def process_group(self, axis: int) -> dist.ProcessGroup:
        return self._mesh.get_group(self._names[axis])

    def submesh(self, axes: Iterable[int]) -> DeviceMesh:
        """The devices that differ from this one only along `axes`."""
        return self._mesh[self._named(axes)]

    def flattened(self, *dimensions: Iterable[int]) -> DeviceMesh:
        """Like `submesh`, with each set of axes that is not empty merged into one dimension."""
        parts = [self.submesh(axes) for axes in dimensions if axes]
        parts = [part._flatten() if part.ndim > 1 else part for part in parts]
        return DeviceMesh._concatenate(parts) if len(parts) > 1 else parts[0]

    def _named(self, axes: Iterable[int]) -> tuple[str, ...]:
        return tuple(self._names[axis] for axis in sorted(axes))


def _check_world_size(devices: int) -> None:
    if not dist.is_initialized():
        if devices > 1:
            raise InvalidRequest(
                f"the plan is for {devices} ranks: call torch.distributed.init_process_group first"
            )
    elif devices != dist.get_world_size():
        raise InvalidRequest(
            f"the plan is for a world size of {devices}, but this one is {dist.get_world_size()}"
        )
