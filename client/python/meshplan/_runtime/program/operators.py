"""Resolves a plan's node to a PyTorch operator, and decodes its arguments.

A plan is untrusted, so it may call only ATen's operators that are allowed here, meshplan's own, and
those that the user has listed in `custom_ops`.
"""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import fx

from meshplan._distributed.mesh import Mesh
from meshplan._errors import require
from meshplan._formats.structure import check_axes
from meshplan._model.tensor_types import named
from meshplan._operators import own
from meshplan._torch.operators import OpOverload, registered_names, schema
from meshplan.v1 import graph_pb2

# What stands for each tensor, by its name, and for each size, by its kind of argument and index.
Values = Mapping[str | tuple[str, int], fx.Node]

# ATen's public operators are allowed, and of its private ones, which may skip checks, only these.
_PRIVATE = re.compile(
    r"__i?(and|or|xor|lshift|rshift)__"
    r"|_(to_copy|unsafe_view|softmax|log_softmax|safe_softmax|grouped_mm|scaled_mm|int_mm"
    r"|weight_norm|fused_rms_norm|convolution|conj|is_all_true|is_any_true|native_batch_norm_legit"
    r"|native_batch_norm_legit_no_training|adaptive_avg_pool\dd|upsample_\w+|scaled_dot_product_\w+)"
)
# Public ones that reach files, or change a tensor's storage.
_REFUSED = re.compile(r"from_file|set_?|set_data|shallow_copy_data_|resize\w*|\w*sparse\w*")


@functools.cache
def _allowed() -> frozenset[str]:
    """Names such as "aten::add.Tensor". TorchScript's own, such as `save`, are not among them."""
    names = (
        (full, full.removeprefix("aten::").partition(".")[0])
        for full in registered_names()
        if full.startswith("aten::")
    )
    return frozenset(
        full
        for full, name in names
        if (_PRIVATE.fullmatch(name) if name.startswith("_") else not _REFUSED.fullmatch(name))
    )


def resolve(node: graph_pb2.Node, custom_ops: Collection[str]) -> OpOverload:
    """The operator that a node calls. Outside ATen, its name must be in `custom_ops`."""
    namespace, _, name = node.op.partition(".")
    overload = "" if node.overload == "default" else node.overload
    suffix = f".{overload}" if overload else ""
    full = f"{namespace}::{name}{suffix}"
    refusal = f"{node.op + suffix!r} is not among the operators that a plan may call"
    if namespace == "aten":
        require("." not in name and full in _allowed(), refusal)
    else:
        is_trusted = namespace == own.NAMESPACE or node.op in custom_ops
        require(is_trusted, f"{refusal}. If it is your own, list it in custom_ops")
        require(full in registered_names(), f"{full!r} is not registered")
    op: OpOverload = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    returns = schema(op).returns
    require(
        returns and all("Tensor" in str(result.type) for result in returns),
        f"{op} does not return tensors",
    )
    return op


def arguments_by_name(op: OpOverload, node: graph_pb2.Node) -> dict[str, graph_pb2.Argument]:
    names = [formal.name for formal in schema(op).arguments]
    given = {}
    for position, argument in enumerate(node.args):
        name = argument.name or (names[position] if position < len(names) else "")
        require(name in names, f"{op} has no argument {argument.name or position!r}")
        require(name not in given, f"argument {name!r} is given twice")
        given[name] = argument
    for name, formal in zip(names, schema(op).arguments, strict=True):
        require(name in given or formal.has_default_value(), f"argument {name!r} is missing")
    return given


def bind(
    op: OpOverload, node: graph_pb2.Node, values: Values, mesh: Mesh
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The node's arguments as Python passes them. Every keyword is the schema's own string."""
    formals = schema(op).arguments
    given = {k: _decode(v, values, mesh) for k, v in arguments_by_name(op, node).items()}
    # By position where possible, since a schema has names such as `from`.
    args = tuple(given.get(f.name, f.default_value) for f in formals if not f.kwarg_only)
    return args, {f.name: given[f.name] for f in formals if f.kwarg_only and f.name in given}


def _decode(argument: graph_pb2.Argument, values: Values, mesh: Mesh) -> Any:
    match kind := argument.WhichOneof("kind"):
        case None:
            return None
        case "value":
            return look_up(values, argument.value)
        case "size" | "real_size":
            return values[kind, getattr(argument, kind)]
        case "dtype":
            return named(torch.dtype, argument.dtype)
        case "device":
            return mesh.device
        case "coordinate":
            check_axes(argument.coordinate.axes, mesh.sizes)
            return mesh.position(argument.coordinate.axes)
        case "layout":
            require(argument.layout == "strided", f"layout {argument.layout!r} is not supported")
            return torch.strided
        case "memory_format":
            return named(torch.memory_format, argument.memory_format)
        case "list":
            return [_decode(item, values, mesh) for item in argument.list.items]
        case _:
            return getattr(argument, kind)


def look_up(values: Values, name: str) -> fx.Node:
    require(name in values, f"it reads {name!r}, which nothing before it defines")
    return values[name]
