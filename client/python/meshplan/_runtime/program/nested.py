"""Builds the nodes that are no operator: they run a graph of their own, or the user's code."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from meshplan._distributed.mesh import Mesh
from meshplan._errors import require, within
from meshplan._formats.structure import check_indices
from meshplan._operators.own import (
    COMPILED,
    FOR_CHUNKS,
    LATER_ROUNDS,
    OPAQUE_CALL,
    TILED,
    WITH_BACKWARD,
)
from meshplan._runtime.program import operators, rounds, tiles
from meshplan._runtime.program.calls import Call, Code
from meshplan._runtime.program.compiled_blocks import CompiledBlock
from meshplan.v1 import graph_pb2

_Target = Callable[..., Any]  # It takes a `Call`, and a tensor or a list for each such argument.
_Tensors = list[Tensor]

# Equal blocks are compiled once, in whatever segment or program they are.
_BLOCKS: dict[object, CompiledBlock] = {}


@dataclass(frozen=True)
class Builder:
    """For the node at `index` of its graph.

    Attributes:
        varies: That graph's sizes differ between batches.
        build: Makes the code of a graph inside it, given whether that is the user's.
    """

    node: graph_pb2.Node
    index: int
    mesh: Mesh
    varies: bool
    build: Callable[[graph_pb2.Graph, bool], Code]

    def of(self, call: fx.Node, values: operators.Values) -> tuple[_Target, tuple[Any, ...]]:
        """The function to call, and its arguments."""
        make, kinds = OPS[self.node.op]
        given = [x.WhichOneof("kind") for x in self.node.args]
        require(given == kinds.split(), f"its arguments must be of the kinds {kinds}")
        look_up = functools.partial(operators.look_up, values)
        tensors = (
            look_up(x.value) if kind == "value" else [look_up(y.value) for y in x.list.items]
            for x, kind in zip(self.node.args, given, strict=True)
            if kind != "integer"
        )
        return make(self), (call, *tensors)

    def opaque_call(self) -> _Target:
        """A plan only numbers it. The code is what this process's own trace has found."""
        number = self.node.args[0].integer

        def opaque_call(call: Call, tensors: _Tensors) -> Sequence[Tensor]:
            require(number in call.calls, f"the model has no opaque call {number}")
            return call.calls[number](*tensors)

        return opaque_call

    def with_backward(self) -> _Target:
        graph, index = self.node.backward, self.index
        require(not any(x.HasField("backward") for x in graph.nodes), "its backward has another")
        with within("backward"):
            code = self.build(graph, True)

        def with_backward(call: Call, results: _Tensors, sources: _Tensors, saved: _Tensors) -> Any:
            backward = functools.partial(code, Call(call.randomness.inside(index), call.shares))
            return _WithBackward.apply(backward, results, saved, *sources)  # type: ignore[no-untyped-call]

        return with_backward

    def compiled_block(self) -> _Target:
        body, saved = self.node.body, tuple(self.node.rule.saved_operands)
        require(body.nodes, "it needs a body")
        check_indices("saved operand", saved, len(self.node.args[0].list.items))
        key = body.SerializeToString(deterministic=True), saved, self.varies, self.mesh.device
        if key not in _BLOCKS:
            code = functools.partial(self._body(body), None)
            _BLOCKS[key] = CompiledBlock(code, saved, self.varies)
        block = _BLOCKS[key]

        def compiled_block(_: Call, tensors: _Tensors) -> Any:
            return block(*tensors)

        return compiled_block

    def for_chunks(self) -> _Target:
        body, size = self.node.body, self.node.args[2].integer
        require(self.node.args[0].list.items and size > 0, "a chunk must have rows")
        shortened = graph_pb2.Graph(inputs=body.inputs, outputs=body.outputs)
        ends = [at + 1 for at, x in enumerate(body.nodes) if set(x.outputs) & set(body.outputs)]
        shortened.nodes.extend(body.nodes[: max(ends, default=0)])
        training, evaluation = (self._body(each, COMPILED) for each in (body, shortened))

        def for_chunks(call: Call, rows: _Tensors, whole: _Tensors) -> tuple[Tensor]:
            code = training if torch.is_grad_enabled() else evaluation
            with torch.no_grad():
                for chunks in zip(*(each.split(size) for each in rows), strict=True):
                    code(call, *chunks, *whole)
            return (rows[0],)

        return for_chunks

    def tiled(self) -> _Target:
        body, size = self._body(self.node.body), self.node.args[2].integer
        require(self.node.args[0].list.items and size >= 0, "a tile must have rows")

        def tiled(call: Call, rows: _Tensors, whole: _Tensors) -> Any:
            return tiles.tiled(_for_backward(body, call), size, rows, whole)

        return tiled

    def later_rounds(self) -> _Target:
        body, room = self._body(self.node.body, COMPILED, WITH_BACKWARD), self.node.args[2].integer
        require(self.node.args[1].list.items and room > 0, "it needs tensors and some room")

        def later_rounds(call: Call, lengths: Tensor, tensors: _Tensors) -> tuple[Tensor, Tensor]:
            return rounds.later_rounds(_for_backward(body, call), room, lengths, *tensors)

        return later_rounds

    def _body(self, body: graph_pb2.Graph, *inner: str) -> Code:
        """`inner` are the ops with a graph of their own that it may have."""
        with within("body"):
            nested = {x.op for x in body.nodes if x.HasField("body") or x.HasField("backward")}
            require(nested <= {*inner}, "its nodes cannot have such graphs")
            return self.build(body, False)


# Each one's builder, and the kinds of its arguments.
OPS: dict[str, tuple[Callable[[Builder], _Target], str]] = {
    COMPILED: (Builder.compiled_block, "list"),
    FOR_CHUNKS: (Builder.for_chunks, "list list integer"),
    LATER_ROUNDS: (Builder.later_rounds, "value list integer"),
    OPAQUE_CALL: (Builder.opaque_call, "integer list"),
    TILED: (Builder.tiled, "list list integer"),
    WITH_BACKWARD: (Builder.with_backward, "list list list"),
}


def _for_backward(body: Code, call: Call) -> Callable[..., Sequence[Tensor]]:
    """It lasts until then, and so must not hold the results that the call's region keeps."""
    return functools.partial(body, Call(call.randomness, call.shares))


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
