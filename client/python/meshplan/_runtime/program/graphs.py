"""Builds a segment's graph as an `fx.GraphModule`.

fx generates Python source, in which a placeholder's or keyword's name is code. So a plan's names
are only ever keys of a dictionary here, and its other text reaches the source through `repr`.
"""

import contextlib
import functools
import itertools
import keyword
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from meshplan._distributed.collectives import build_collective
from meshplan._distributed.mesh import Mesh
from meshplan._distributed.shares import Shares
from meshplan._errors import require, within
from meshplan._formats import sizes
from meshplan._formats.structure import check_axes, check_indices
from meshplan._model.tensor_types import named
from meshplan._operators.own import (
    COLLECTIVE,
    COMPILED,
    COUNT,
    FOR_CHUNKS,
    LATER_ROUNDS,
    OPAQUE_CALL,
    TILED,
    WITH_BACKWARD,
)
from meshplan._runtime.program import deferred, empty_shares, operators, rounds, tiles
from meshplan._runtime.program.compiled_blocks import CompiledBlock
from meshplan._runtime.program.randomness import Randomness
from meshplan._runtime.program.selective_recompute import ResultCache
from meshplan._torch.operators import OpOverload, is_random, schema
from meshplan._torch.tensors import tensors_in
from meshplan.v1 import graph_pb2

Code = Callable[..., tuple[Tensor, ...]]  # From a `Call` and the inputs to the outputs.
Calls = Mapping[int, Callable[..., Sequence[Tensor]]]  # The user's opaque code, by number.

_NESTED = {WITH_BACKWARD, OPAQUE_CALL, FOR_CHUNKS, TILED, LATER_ROUNDS, COMPILED}
_RECURRENT = {"aten.lstm", "aten.gru", "aten.rnn_tanh", "aten.rnn_relu"}
# Equal blocks are compiled once, in whatever segment or program they are.
_BLOCKS: dict[object, CompiledBlock] = {}


@dataclass(frozen=True)
class Call:
    """What the nodes need to know about one call of a graph."""

    randomness: Randomness
    shares: Shares
    cache: ResultCache | None = None  # Of the region that it lies in.
    again: bool = False
    calls: Calls = field(default_factory=dict)
    defer: deferred.Defer | None = None

    def keeping(self) -> contextlib.AbstractContextManager[Any]:
        assert self.cache is not None
        return self.cache.around_node(self.again)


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

    def define(name: str, value: fx.Node) -> None:
        require(name not in values, f"{name!r} is defined twice")
        values[name] = value

    for index, value in enumerate(message.inputs):
        define(value.name, graph.placeholder(f"input_{index}"))
    for index, node in enumerate(message.nodes):
        if index == 0 or message.nodes[index - 1].op == COUNT:
            values |= _sizes(message.nodes[index:], call, compile)
        with within(f"node {node.name!r}"):
            is_nested = node.op in _NESTED
            if node.op == COMPILED:
                target, args, kwargs = _compiled_block(node, values, mesh, varies)
            elif is_nested:
                target, args, kwargs = _nested_code(node, index, call, values, mesh, custom_ops)
            else:
                target, args, kwargs = _operation(node, call, values, mesh, custom_ops)
            scopes = _scopes(node, index, target, index in keep, mesh)
            returns_one = (
                _returns_one_tensor(target) if isinstance(target, OpOverload) else not is_nested
            )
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
                scopes or is_nested or index in defers or node.op in (COLLECTIVE, COUNT)
            ):
                target = torch.compiler.disable(target)
            result = graph.call_function(target, args, kwargs)
            names = node.outputs or [node.name]
            require(len(names) == 1 or not returns_one, "it has one output")
            for position, name in enumerate(names):
                item = operator.getitem, (result, position)
                define(name, result if returns_one else graph.call_function(*item))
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


def _nested_code(
    node: graph_pb2.Node,
    index: int,
    call: fx.Node,
    values: operators.Values,
    mesh: Mesh,
    custom_ops: Collection[str],
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """A plan only numbers an opaque call. The code is what this process's own trace has found."""
    lists = [[operators.look_up(values, x.value) for x in arg.list.items] for arg in node.args]
    if node.op == OPAQUE_CALL:
        require(len(lists) == 2, "an opaque call has a number and a list of tensors")
        number = node.args[0].integer

        def opaque_call(call: Call, *tensors: Tensor) -> Sequence[Tensor]:
            require(number in call.calls, f"the model has no opaque call {number}")
            return call.calls[number](*tensors)

        return opaque_call, (call, *lists[1]), {}

    if node.op == FOR_CHUNKS:
        require(len(lists) == 3 and lists[0], "it needs rows, whole tensors and a size")
        with within("body"):
            loop = _loop(node.body, node.args[2].integer, mesh)
        return loop, (call, *lists[:2]), {}

    if node.op == TILED:
        require(
            len(lists) == 3 and lists[0] and node.args[2].integer >= 0,
            "it needs rows, whole tensors and a size",
        )
        with within("body"):
            body, size = _body_code(node.body, mesh), node.args[2].integer

        def tiled(call: Call, rows: list[Tensor], whole: list[Tensor]) -> Any:
            code = functools.partial(body, Call(call.randomness, call.shares))
            return tiles.tiled(code, size, rows, whole)

        return tiled, (call, *lists[:2]), {}

    if node.op == LATER_ROUNDS:
        require(
            len(lists) == 3 and lists[1] and node.args[2].integer > 0,
            "it needs lengths, tensors and some room",
        )
        with within("body"):
            body, room = _body_code(node.body, mesh, COMPILED, WITH_BACKWARD), node.args[2].integer

        def later_rounds(call: Call, *tensors: Tensor) -> tuple[Tensor, Tensor]:
            return rounds.later_rounds(
                functools.partial(body, Call(call.randomness, call.shares)), room, *tensors
            )

        return later_rounds, (call, operators.look_up(values, node.args[0].value), *lists[1]), {}

    require(len(lists) == 3, "it needs values, sources and saved tensors")
    require(
        not any(x.HasField("backward") for x in node.backward.nodes), "its backward has another"
    )
    with within("backward"):
        code = build_graph(node.backward, (), mesh, custom_ops)

    def with_backward(
        call: Call, results: list[Tensor], sources: list[Tensor], saved: list[Tensor]
    ) -> Any:
        backward = functools.partial(code, Call(call.randomness.inside(index), call.shares))
        return _WithBackward.apply(backward, results, saved, *sources)  # type: ignore[no-untyped-call]

    return with_backward, (call, *lists), {}


def _compiled_block(
    node: graph_pb2.Node, values: operators.Values, mesh: Mesh, varies: bool
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    require(len(node.args) == 1 and node.body.nodes, "it needs a list of tensors, and a body")
    operands = tuple(operators.look_up(values, x.value) for x in node.args[0].list.items)
    saved = tuple(node.rule.saved_operands)
    check_indices("saved operand", saved, len(operands))
    key = node.body.SerializeToString(deterministic=True), saved, varies, mesh.device
    if key not in _BLOCKS:
        with within("body"):
            code = functools.partial(_body_code(node.body, mesh), None)
        _BLOCKS[key] = CompiledBlock(code, saved, varies)
    block = _BLOCKS[key]

    def compiled_block(*tensors: Tensor) -> Any:
        return block(*tensors)

    return compiled_block, operands, {}


def _body_code(body: graph_pb2.Graph, mesh: Mesh, *inner: str) -> Code:
    nested = {x.op for x in body.nodes if x.HasField("body") or x.HasField("backward")}
    require(nested <= {*inner}, "its nodes cannot have such graphs")
    return build_graph(body, (), mesh, ())


def _loop(body: graph_pb2.Graph, size: int, mesh: Mesh) -> Callable[..., tuple[Tensor]]:
    require(size > 0, "a chunk must have rows")
    shortened = graph_pb2.Graph(inputs=body.inputs, outputs=body.outputs)
    ends = [at + 1 for at, node in enumerate(body.nodes) if set(node.outputs) & set(body.outputs)]
    shortened.nodes.extend(body.nodes[: max(ends, default=0)])
    training, evaluation = (_body_code(each, mesh, COMPILED) for each in (body, shortened))

    def loop(call: Call, rows: list[Tensor], whole: list[Tensor]) -> tuple[Tensor]:
        code = training if torch.is_grad_enabled() else evaluation
        with torch.no_grad():
            for chunks in zip(*(each.split(size) for each in rows), strict=True):
                code(call, *chunks, *whole)
        return (rows[0],)

    return loop


class _WithBackward(torch.autograd.Function):
    """Autograd sees only the sources, since the other tensors come in lists."""

    @staticmethod
    def forward(
        ctx: Any, backward: Code, results: list[Tensor], saved: list[Tensor], *_: Tensor
    ) -> Any:
        ctx.code = backward
        ctx.save_for_backward(*(each.detach() for each in saved))
        return tuple(each.detach() for each in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, None, *ctx.code(*gradients, *ctx.saved_tensors)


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
