"""Takes over a model's tensors, and places them as a program says."""

import math
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from meshplan._apply import shards
from meshplan._apply.groups import Group, make_group
from meshplan._apply.mesh import Mesh
from meshplan._apply.structure import local_groups, local_parameters
from meshplan._errors import InvalidRequest, require
from meshplan._files import StrPath
from meshplan._state import Held, held_tensors
from meshplan._tensor_types import check_type, named
from meshplan._weights.patchwork import Patchwork
from meshplan.v1 import graph_pb2, placement_pb2, plan_pb2, program_pb2

_KINDS = {
    graph_pb2.INPUT_KIND_PARAMETER: "parameter",
    graph_pb2.INPUT_KIND_BUFFER: "buffer",
    graph_pb2.INPUT_KIND_CONSTANT: "tensor attribute",
}

# A pipeline leaves other stages' parameters on meta, where they would pass for uninitialized.
_DISTRIBUTED = weakref.WeakSet[nn.Module]()


@dataclass(frozen=True)
class Stored:
    """What this rank has of one of the model's tensors."""

    held: Held
    tensor: Tensor  # On the meta device if only other meshes of a pipeline have it.
    shard: shards.Shard

    @property
    def patchwork(self) -> Patchwork:
        return self.shard.of(self.tensor)


class Weights:
    """The tensors that a program reads besides the batch. They are there after `place`."""

    def __init__(self, model: nn.Module, plan: plan_pb2.Plan) -> None:
        """Refuses a model that the plan is not for, and changes nothing."""
        self.groups: dict[int, Group] = {}  # This mesh's, by their index in the program.
        self.ungrouped: dict[str, Tensor] = {}  # The other parameters.
        self.buffers: dict[str, Tensor] = {}  # With the constants.
        self.evaluation_buffers: dict[str, Tensor] = {}  # Its literals may reuse names.
        self.stored: dict[str, Stored] = {}
        self.source: StrPath | None = None  # The folder or file that they were read from.
        self._model, self._program = model, plan.program
        require(model not in _DISTRIBUTED, "the model is already distributed: apply a plan once")

        programs = plan.program, plan.program.evaluation
        self._literals = [
            {x.name: _literal(x) for x in p.inputs if _is_literal(x)} for p in programs
        ]
        planned = [parameter.input for parameter in plan.program.parameters]
        known = {value.name for value in planned}
        planned += [
            x for p in programs for x in p.inputs if x.kind in _KINDS and not _is_literal(x)
        ]
        found = {held.names[0]: held for held in held_tensors(model)}
        for value in planned:
            _check(value, found.get(value.name), plan.HasField("precision"))
        for name, _ in model.named_parameters():
            require(name in known, f"the model has a parameter {name!r}, and the plan does not")
        read = {value.name for value in planned}
        self.held = {
            name: held
            for name, held in found.items()
            if name in read or held.kind != graph_pb2.INPUT_KIND_CONSTANT
        }

    def place(self, mesh: Mesh, kept: Collection[str]) -> None:
        """Makes room for this rank's shards, and leaves the model as it is.

        They have no values yet. A `kept` tensor that needs no change is its own room.
        """
        program = self._program
        homes = _homes(program, mesh)
        axes = {index: group.shard_axes for group in program.groups for index in group.parameters}
        tensors = dict(self._place_parameters(mesh, kept))
        for index, parameter in enumerate(program.parameters):
            name = parameter.input.name
            if (tensor := tensors.get(name)) is None:
                original = self.held[name].tensor
                tensor = torch.empty_like(original, dtype=_dtype(parameter), device="meta")
                tensor = nn.Parameter(tensor, original.requires_grad)
            shard = shards.parameter_shard(parameter, axes.get(index, ()), mesh, homes[name])
            self.stored[name] = Stored(self.held[name], tensor, shard)

        state = {}
        for name, held in self.held.items():
            if name not in self.stored:
                state[name] = _room(held.tensor, held.tensor.dtype, mesh, name in kept)
                shard = shards.whole_shard(held.tensor.shape, mesh, homes.get(name, 0))
                self.stored[name] = Stored(held, state[name], shard)
        self.buffers, self.evaluation_buffers = (
            state | {name: tensor.to(mesh.device) for name, tensor in literals.items()}
            for literals in self._literals
        )

    def hand_over(self, name: str) -> None:
        """Puts a stored tensor in the model, which frees the original."""
        self.held[name].replace(self.stored[name].tensor)
        if self.stored[name].tensor.is_meta:
            _DISTRIBUTED.add(self._model)

    def _place_parameters(self, mesh: Mesh, kept: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        program = self._program
        parameters = {i: program.parameters[i] for i in local_parameters(program, mesh.index)}
        for index in local_groups(program, mesh.index):
            message = program.groups[index]
            axes = set(mesh.axes).difference(message.shard_axes, message.replicate_axes)
            members = [parameters.pop(member) for member in message.parameters]
            self.groups[index] = make_group(
                message, {p.input.name: self._split(p, axes, mesh) for p in members}, mesh
            )
            yield from self.groups[index].by_name().items()
        for parameter in parameters.values():
            name = parameter.input.name
            if any(placement.HasField("split") for placement in parameter.placement):
                self.ungrouped[name] = self._split(parameter, mesh.axes, mesh)
            else:
                self.ungrouped[name] = self._whole(parameter, mesh, name in kept)
        yield from self.ungrouped.items()

    def _split(
        self, parameter: program_pb2.Parameter, axes: Collection[int], mesh: Mesh
    ) -> nn.Parameter:
        """Contiguous room for this rank's part: a DTensor over `axes`, if there are any."""
        whole = torch.empty(tuple(parameter.input.type.shape), device="meta")
        shape = list(whole.shape)
        for axis in axes:
            if parameter.placement[axis].HasField("split"):
                shape[parameter.placement[axis].split.dim] //= mesh.sizes[axis]
        own = torch.empty(shape, dtype=_dtype(parameter), device=mesh.device)
        if axes:
            placements = [_dtensor_placement(parameter.placement[axis]) for axis in sorted(axes)]
            own = DTensor.from_local(
                own, mesh.submesh(axes), placements, shape=whole.shape, stride=whole.stride()
            )
        return nn.Parameter(own, self.held[parameter.input.name].tensor.requires_grad)

    def _whole(self, parameter: program_pb2.Parameter, mesh: Mesh, is_kept: bool) -> nn.Parameter:
        """Room with the model's own strides, for which the program's views are valid."""
        original = self.held[parameter.input.name].tensor
        own = _room(original, _dtype(parameter), mesh, is_kept)
        if mesh.axes:
            own = DTensor.from_local(own.detach(), mesh.submesh(mesh.axes))
        elif isinstance(own, nn.Parameter):
            return own
        return nn.Parameter(own.detach(), original.requires_grad)


def _room(original: Tensor, dtype: torch.dtype, mesh: Mesh, is_kept: bool) -> Tensor:
    if is_kept and not original.is_meta:
        return original.to(mesh.device, dtype)
    return torch.empty_like(original, dtype=dtype, device=mesh.device)


def _homes(program: program_pb2.Program, mesh: Mesh) -> dict[str, int]:
    """For each tensor, one mesh of the pipeline that is sure to have its current value."""
    homes = {
        name: index % mesh.count
        for index, stage in enumerate(program.stages)
        for segment in stage.segments
        for name in segment.inputs
    }
    for index in range(mesh.count):
        homes |= {program.parameters[i].input.name: index for i in local_parameters(program, index)}
    return homes


def _dtype(parameter: program_pb2.Parameter) -> torch.dtype:
    return named(torch.dtype, parameter.input.type.dtype)


def _dtensor_placement(placement: placement_pb2.AxisPlacement) -> Placement:
    if not placement.HasField("split"):
        return Replicate()
    dim, blocks = placement.split.dim, placement.split.blocks
    return Shard(dim) if blocks == 1 else _StridedShard(dim, split_factor=blocks)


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


def _check(value: graph_pb2.Input, held: Held | None, has_precision: bool) -> None:
    what = f"{_KINDS.get(value.kind, 'parameter')} {value.name!r}"
    if held is None or held.kind != value.kind:
        raise InvalidRequest(f"the plan is for another model: this one has no {what}")
    tensor, is_parameter = held.tensor, value.kind == graph_pb2.INPUT_KIND_PARAMETER
    require(not isinstance(tensor, DTensor), f"{what} is already distributed: apply a plan once")
    dtype = named(torch.dtype, value.type.dtype)
    if has_precision and is_parameter and tensor.is_floating_point() and dtype.is_floating_point:
        check_type(what, torch.empty_like(tensor, dtype=dtype, device="meta"), value.type)
    else:
        check_type(what, tensor, value.type)
    require(
        set(held.names[1:]) == set(value.aliases),
        f"{what} is tied to {held.names[1:]}, but in the plan to {list(value.aliases)}",
    )
    if is_parameter:
        trained = (
            value.requires_grad if value.HasField("requires_grad") else tensor.is_floating_point()
        )
        require(
            tensor.requires_grad == trained,
            f"{what} has requires_grad={tensor.requires_grad}, but the plan is for {trained}",
        )
