"""Builds a segment's graph as an `fx.GraphModule`.

fx generates Python source, in which a placeholder's or keyword's name is code. So a plan's names
are only ever keys of a dictionary here, and its other text reaches the source through `repr`.
"""

import contextlib
import itertools
import keyword
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from meshplan._distributed.collectives import build_collective
from meshplan._distributed.flights import Running
from meshplan._distributed.mesh import Mesh
from meshplan._errors import require, within
from meshplan._formats import sizes
from meshplan._formats.structure import check_axes
from meshplan._model.tensor_types import named
from meshplan._operators.own import COLLECTIVE, COUNT, GATHERED_FP8
from meshplan._runtime.parameters import fp8
from meshplan._runtime.program import deferred, empty_shares, nested, operators
from meshplan._runtime.program.calls import Call, Code
from meshplan._torch.operators import OpOverload, is_random, schema
from meshplan._torch.tensors import tensors_in
from meshplan.v1 import graph_pb2

_RECURRENT = {"aten.lstm", "aten.gru", "aten.rnn_tanh", "aten.rnn_relu"}


_Scope = Callable[[Call], contextlib.AbstractContextManager[Any]]


def build_graph(
    message: graph_pb2.Graph,
    keep: Collection[int],
    mesh: Mesh,
    custom_ops: Collection[str],
    compile: bool = False,
    defers: Collection[int] = (),
) -> Code:
    """Checks a graph's nodes, and returns a function that runs them.

    `keep` are the nodes whose results are saved for a recomputation. Those, collectives, random
    nodes, loops and the user's own gradients stay eager, and `compile` takes the runs between them.
    `defers` are the linear layers whose weights get their gradients later.
    """
    graph = fx.Graph()
    call = graph.placeholder("call")
    varies = any(x.type.sizes for x in message.inputs) or any(map(sizes.used_by, message.nodes))
    values: dict[str | tuple[str, int], fx.Node] = {}
    running: list[str] = []  # The results of collectives that have only started.
    finish = torch.compiler.disable(Running.finish) if compile else Running.finish

    def build_inner(inner: graph_pb2.Graph, is_users: bool) -> Code:
        return build_graph(inner, (), mesh, custom_ops if is_users else ())

    def define(name: str, value: fx.Node) -> None:
        require(name not in values, f"{name!r} is defined twice")
        values[name] = value

    def wait_for(names: Iterable[str]) -> None:
        for name in filter(running.__contains__, names):
            values[name] = graph.call_function(finish, (values[name],))
            running.remove(name)

    for index, value in enumerate(message.inputs):
        define(value.name, graph.placeholder(f"input_{index}"))
    for index, node in enumerate(message.nodes):
        if index == 0 or message.nodes[index - 1].op == COUNT:
            values |= _sizes(message.nodes[index:], call, compile)
        wait_for(x.value for x in sizes.arguments_of(node))
        with within(f"node {node.name!r}"):
            if is_nested := node.op in nested.OPS:
                builder = nested.Builder(node, index, mesh, varies, build_inner)
                target, args = builder.of(call, values)
                kwargs: dict[str, Any] = {}
            else:
                target, args, kwargs = _operation(node, call, values, mesh, custom_ops)
            scopes = _scopes(node, index, target, index in keep, mesh)
            returns_one = not is_nested and node.op != GATHERED_FP8
            if isinstance(target, OpOverload):
                returns_one = _returns_one_tensor(target)
            # `torch.ops.aten.random_.from` would be a syntax error.
            is_keyword = any(map(keyword.iskeyword, (*node.op.split("."), node.overload)))
            if index in defers:
                require(node.op == "aten.linear", "only a linear layer can be deferred")
                target, args = _deferring_linear, (call, *args)
            if varies and empty_shares.needs_elements(node.op):
                target = empty_shares.allowing_empty(target)
            if node.no_grad or node.autocast or is_keyword or not returns_one:
                target = _in_modes(target, node, mesh, flatten=not returns_one)
            if scopes:
                target, args = _scoped(target, scopes), (call, *args)
            if compile and (
                scopes
                or is_nested
                or index in defers
                or node.op in (COLLECTIVE, COUNT, GATHERED_FP8)
            ):
                target = torch.compiler.disable(target)
            result = graph.call_function(target, args, kwargs)
            names = node.outputs or [node.name]
            require(len(names) == 1 or not returns_one, "it has one output")
            for position, name in enumerate(names):
                item = operator.getitem, (result, position)
                define(name, result if returns_one else graph.call_function(*item))
            running += names if node.op == COLLECTIVE and node.collective.overlaps else ()
    wait_for([*running])
    with within("outputs"):
        graph.output(tuple(operators.look_up(values, name) for name in message.outputs))
    code: Code = fx.GraphModule(torch.nn.Module(), graph).forward
    return torch.compile(code, dynamic=None if varies else False) if compile else code


def _deferring_linear(call: Call, /, *args: Any, **kwargs: Any) -> Tensor:
    assert call.defer is not None
    return deferred.linear(call.defer, *args, **kwargs)


def _sizes(nodes: Sequence[graph_pb2.Node], call: fx.Node, compile: bool) -> dict[Any, fx.Node]:
    """Looks up at once the sizes that nodes read before the next count is found."""
    before = itertools.takewhile(lambda node: node.op != COUNT, nodes)
    arguments = ((x, x.WhichOneof("kind")) for node in before for x in sizes.arguments_of(node))
    keys = sorted({(kind, getattr(x, kind)) for x, kind in arguments if kind in sizes.KINDS})

    def look_up(call: Call) -> list[float]:
        return [call.shares[x] if kind == "size" else call.shares.real(x) for kind, x in keys]

    if not keys:
        return {}
    graph = call.graph
    found = graph.call_function(torch.compiler.disable(look_up) if compile else look_up, (call,))
    return {key: graph.call_function(operator.getitem, (found, at)) for at, key in enumerate(keys)}


def _operation(
    node: graph_pb2.Node,
    call: fx.Node,
    values: operators.Values,
    mesh: Mesh,
    custom_ops: Collection[str],
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    if node.op == COLLECTIVE:
        require(len(node.args) == 1, "a collective has one argument")
        operand = operators.look_up(values, node.args[0].value)
        shares = [
            call.graph.call_function(getattr, (call, "shares")) for _ in node.collective.uneven[:1]
        ]
        return build_collective(node.collective, mesh), (operand, *shares), {}
    if node.op == GATHERED_FP8:
        require(len(node.args) == 1, "it has one argument")
        return fp8.parts_of, (operators.look_up(values, node.args[0].value),), {}
    if node.op == COUNT:
        require(
            [x.name for x in node.args] == ["counts", "count", "rows"], "it needs its arguments"
        )
        counts, size, rows = node.args

        def count(call: Call, tensor: Tensor) -> Tensor:
            # On a GPU the host must wait for this, since it allocates what has that size.
            call.shares.learn(
                size.size, rows.size if rows.HasField("size") else None, tensor.tolist()
            )
            return tensor.clone()

        return count, (call, operators.look_up(values, counts.value)), {}
    op = operators.resolve(node, custom_ops)
    return op, *operators.bind(op, node, values, mesh)


def _returns_one_tensor(op: OpOverload) -> bool:
    return [str(result.type) for result in schema(op).returns] == ["Tensor"]


def _scopes(node: graph_pb2.Node, index: int, target: Any, kept: bool, mesh: Mesh) -> list[_Scope]:
    """What must surround the call of a node, and differs from call to call."""
    scopes: list[_Scope] = [Call.keeping] if kept else []
    if node.op in _RECURRENT and mesh.device.type == "cuda":
        scopes.append(lambda _: _without_cudnn())
    # A mesh needs the plan's axes. On one device, PyTorch's own tag is enough.
    if node.HasField("seeding") or (is_random(target) and not mesh.axes):
        axes = tuple(node.seeding.axes)
        check_axes(axes, mesh.sizes)
        scopes.append(lambda call: call.randomness.drawing(index, axes))
    return scopes


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """A plan's memory and time are those of PyTorch's own recurrent cells."""
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


def _in_modes(
    target: Callable[..., Any], node: graph_pb2.Node, mesh: Mesh, flatten: bool
) -> Callable[..., Any]:
    no_grad, device_type = node.no_grad, mesh.device.type
    dtype = named(torch.dtype, node.autocast) if node.autocast else None

    def in_modes(*args: Any, **kwargs: Any) -> Any:
        with (
            torch.no_grad() if no_grad else contextlib.nullcontext(),
            torch.autocast(device_type, dtype, cache_enabled=False)
            if dtype is not None
            else contextlib.nullcontext(),
        ):
            result = target(*args, **kwargs)
        return tensors_in(result) if flatten else result

    return in_modes


def _scoped(target: Callable[..., Any], scopes: list[_Scope]) -> Callable[..., Any]:
    def scoped(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for scope in scopes:
                stack.enter_context(scope(call))
            return target(*args, **kwargs)

    return scoped
