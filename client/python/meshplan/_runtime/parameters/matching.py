"""Checks that a model has the tensors that a plan is for, and finds a program's other inputs."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshplan._capture.tracing.extra_inputs import EXTRA_INPUT_PREFIX
from meshplan._errors import InvalidRequest, require, some_of
from meshplan._model.tensor_types import check_type, named
from meshplan._model.tensors import ModelTensor, held_tensors
from meshplan.v1 import graph_pb2, plan_pb2, program_pb2

_KINDS = {
    graph_pb2.INPUT_KIND_PARAMETER: "parameter",
    graph_pb2.INPUT_KIND_BUFFER: "buffer",
    graph_pb2.INPUT_KIND_CONSTANT: "tensor attribute",
}


def planned_tensors(model: nn.Module, plan: plan_pb2.Plan) -> dict[str, ModelTensor]:
    """The model's parameters and buffers, and the tensor attributes that the plan reads."""
    planned = [parameter.input for parameter in plan.program.parameters]
    known = {value.name for value in planned}
    planned += [*state_of(plan.program), *state_of(plan.program.evaluation)]
    found = {held.names[0]: held for held in held_tensors(model)}
    for value in planned:
        _check(value, found.get(value.name), plan.HasField("precision"))
    for name, _ in model.named_parameters():
        require(name in known, f"the model has a parameter {name!r}, and the plan does not")
    read = {value.name for value in planned}
    return {
        name: held
        for name, held in found.items()
        if name in read or held.kind != graph_pb2.INPUT_KIND_CONSTANT
    }


def check_separate(tensors: Iterable[ModelTensor]) -> None:
    """Parameters that share their memory are tied, but only while they stay where they are."""
    by_start = defaultdict(list)
    for held in tensors:
        if type(held.tensor) is nn.Parameter and not held.tensor.is_meta and held.tensor.numel():
            by_start[held.tensor.data_ptr()].append(held.names[0])
    for names in by_start.values():
        require(
            len(names) == 1,
            f"{some_of(names)} share their memory, which placing them would undo. Tie them as "
            "one Parameter, as in `b.weight = a.weight`",
        )


def state_of(program: program_pb2.Program) -> list[graph_pb2.Input]:
    """The buffers and tensor attributes that it takes from the model."""
    return [
        x
        for x in program.inputs
        if x.kind in _KINDS and not (_is_literal(x) or x.name.startswith(EXTRA_INPUT_PREFIX))
    ]


def literals_of(program: program_pb2.Program) -> dict[str, Tensor]:
    return {x.name: literal(x) for x in program.inputs if _is_literal(x)}


def _is_literal(value: graph_pb2.Input) -> bool:
    return value.kind == graph_pb2.INPUT_KIND_CONSTANT and (
        bool(value.data) or 0 in value.type.shape
    )


def literal(value: graph_pb2.Input) -> Tensor:
    dtype, shape = named(torch.dtype, value.type.dtype), tuple(value.type.shape)
    require(
        min(shape, default=0) >= 0 and len(value.data) == math.prod(shape) * dtype.itemsize,
        f"constant {value.name!r}: its data does not fit its type",
    )
    if not value.data:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(value.data), dtype=dtype).view(shape).clone()


def _check(value: graph_pb2.Input, held: ModelTensor | None, has_precision: bool) -> None:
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
