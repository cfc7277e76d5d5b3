"""Takes over a model's tensors, and places them as a program says."""

import math
from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from meshplan._apply import collectives
from meshplan._apply.groups import Group
from meshplan._apply.mesh import Mesh, has_peers
from meshplan._apply.segments import local_groups, local_parameters
from meshplan._apply.validate import require
from meshplan._errors import InvalidRequest
from meshplan._state import Held, held_tensors
from meshplan._tensor_types import check_type, named
from meshplan.v1 import graph_pb2, placement_pb2, program_pb2

_KINDS = {
    graph_pb2.INPUT_KIND_PARAMETER: "parameter",
    graph_pb2.INPUT_KIND_BUFFER: "buffer",
    graph_pb2.INPUT_KIND_CONSTANT: "tensor attribute",
}


class Weights:
    """The tensors that a program reads besides the batch. They are there after `take_over`."""

    def __init__(self, model: nn.Module, program: program_pb2.Program) -> None:
        """Refuses a model that the program is not for, and changes nothing."""
        self.groups: dict[int, Group] = {}  # This mesh's, by their index in the program.
        self.ungrouped: dict[str, Tensor] = {}  # The other parameters.
        self.buffers: dict[str, Tensor] = {}  # With the constants.
        self._program = program
        self._held = {held.names[0]: held for held in held_tensors(model)}
        state = [value for value in program.inputs if value.kind in _KINDS]
        self._literals = {value.name: _literal(value) for value in state if _is_literal(value)}
        self._buffer_names = [value.name for value in state if not _is_literal(value)]

        planned = [parameter.input for parameter in program.parameters]
        for value in (*planned, *(value for value in state if not _is_literal(value))):
            _check(value, self._held.get(value.name))
        known = {value.name for value in planned}
        for name, _ in model.named_parameters():
            require(name in known, f"the model has a parameter {name!r}, and the plan does not")

    def take_over(self, mesh: Mesh) -> None:
        """Replaces the model's tensors a group at a time, so that each whole one is freed."""
        program = self._program
        parameters = {i: program.parameters[i] for i in local_parameters(program, mesh.index)}
        for group in local_groups(program, mesh.index):
            message = program.groups[group]
            axes = set(mesh.axes).difference(message.shard_axes, message.replicate_axes)
            members = (parameters.pop(index) for index in message.parameters)
            placed = {p.input.name: self._place(p, axes, mesh, contiguous=True) for p in members}
            self.groups[group] = Group(message, placed, mesh)
            for name, stored in self.groups[group].by_name().items():
                self._held[name].replace(stored)
        for parameter in parameters.values():
            name = parameter.input.name
            self.ungrouped[name] = self._replace(name, self._place(parameter, mesh.axes, mesh))
        for name in self._buffer_names:
            self.buffers[name] = self._replace(name, _from_rank_0(self._held[name].tensor, mesh))
        self.buffers |= {name: x.to(mesh.device) for name, x in self._literals.items()}

    def _replace(self, name: str, tensor: Tensor) -> Tensor:
        self._held[name].replace(tensor)
        return tensor

    def _place(
        self,
        parameter: program_pb2.Parameter,
        axes: Collection[int],
        mesh: Mesh,
        contiguous: bool = False,
    ) -> nn.Parameter:
        """This rank's part of a parameter: a DTensor over `axes`, if there are any."""
        original = self._held[parameter.input.name].tensor
        own = _from_rank_0(original, mesh)
        if not mesh.axes and own is original and isinstance(original, nn.Parameter):
            return original
        own = own.detach().contiguous() if contiguous else own.detach()
        placements = [(axis, parameter.placement[axis]) for axis in sorted(axes)]
        for axis, placement in placements:
            if placement.HasField("split"):
                own = collectives.part(
                    own, placement.split, mesh.sizes[axis], mesh.coordinate(axis)
                )
        if placements:
            own = DTensor.from_local(
                own,
                mesh.submesh(axes),
                [_dtensor_placement(placement) for _, placement in placements],
                shape=original.shape,
                stride=_global_strides(original, own),
            )
        return nn.Parameter(own, original.requires_grad)


def _global_strides(whole: Tensor, own: Tensor) -> tuple[int, ...]:
    layout = torch.contiguous_format if own.is_contiguous() else torch.preserve_format
    return torch.empty_like(whole, device="meta", memory_format=layout).stride()


def _dtensor_placement(placement: placement_pb2.AxisPlacement) -> Placement:
    if not placement.HasField("split"):
        return Replicate()
    dim, blocks = placement.split.dim, placement.split.blocks
    return Shard(dim) if blocks == 1 else _StridedShard(dim, split_factor=blocks)


def _from_rank_0(tensor: Tensor, mesh: Mesh) -> Tensor:
    """The tensor on the mesh's device, with rank 0's values."""
    tensor = tensor.to(mesh.device)
    if has_peers():
        sent = tensor.detach().contiguous()
        dist.broadcast(sent.view(-1).view(torch.uint8), 0)  # As bytes, which every backend has.
        if not tensor.is_contiguous() and not torch.equal(tensor, sent):
            tensor.detach().copy_(sent)
    return tensor


def _is_literal(value: graph_pb2.Input) -> bool:
    return value.kind == graph_pb2.INPUT_KIND_CONSTANT and (
        bool(value.data) or 0 in value.type.shape
    )


def _literal(value: graph_pb2.Input) -> Tensor:
    dtype, shape = named(torch.dtype, value.type.dtype), tuple(value.type.shape)
    require(
        min(shape, default=0) >= 0 and len(value.data) == math.prod(shape) * dtype.itemsize,
        f"constant {value.name!r}: its data does not fit its type",
    )
    if not value.data:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(value.data), dtype=dtype).view(shape).clone()


def _check(value: graph_pb2.Input, held: Held | None) -> None:
    what = f"{_KINDS.get(value.kind, 'parameter')} {value.name!r}"
    if held is None or held.kind != value.kind:
        raise InvalidRequest(f"the plan is for another model: this one has no {what}")
    tensor = held.tensor
    require(not isinstance(tensor, DTensor), f"{what} is already distributed: apply a plan once")
    require(
        not tensor.is_meta,
        f"{what} is on the meta device: give apply a model with real weights",
    )
    check_type(what, tensor, value.type)
    require(
        set(held.names[1:]) == set(value.aliases),
        f"{what} is tied to {held.names[1:]}, but in the plan to {list(value.aliases)}",
    )
    if value.kind == graph_pb2.INPUT_KIND_PARAMETER:
        trained = (
            value.requires_grad if value.HasField("requires_grad") else tensor.is_floating_point()
        )
        require(
            tensor.requires_grad == trained,
            f"{what} has requires_grad={tensor.requires_grad}, but the plan is for {trained}",
        )
