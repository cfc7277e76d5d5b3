"""Writes a call of `torch.autograd.grad` inside a loss as ordinary operators.

Autograd can then differentiate those again, and a plan can shard them. The part of the forward pass
that the gradient goes through is computed a second time for it.
"""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from meshplan._capture.tracing import diagnose, folding, markers
from meshplan._model.tensor_types import can_have_gradient, empty_as
from meshplan._torch.operators import decompositions, is_random
from meshplan._torch.tracing import fake_mode_of

_aten = torch.ops.aten
# Their backward reads results that have no gradient, so a second derivative would lack terms. Or a
# graph may not hold them.
_DECOMPOSED = (
    "backward",
    "native_layer_norm",
    "native_group_norm",
    "_fused_rms_norm",
    "_softmax",
    "nll_loss",
    "log_sigmoid",
)


def derive(call: fx.Node, no_grad: Collection[fx.Node]) -> tuple[fx.Graph, list[fx.Node]]:
    """The graph that computes what a `grad` marker stands for, and the nodes that it is given."""
    outputs, seeds, inputs = cast(Sequence[Sequence[fx.Node]], call.args[:3])
    path = _path(call, outputs, inputs, no_grad)
    read = [*inputs, *outputs, *seeds, *(x for node in path for x in node.all_input_nodes)]
    given = [node for node in dict.fromkeys(read) if node not in path]

    def gradients(*tensors: Tensor) -> Sequence[Tensor]:
        values: dict[Any, Any] = dict(zip(given, tensors, strict=True))
        for node in path:
            args, kwargs = cast(Any, fx.node.map_arg((node.args, node.kwargs), values.__getitem__))
            if folding.writes(node):
                args = args[0].clone(), *args[1:]
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        ends, starts, given_seeds = ([values[x] for x in each] for each in (outputs, inputs, seeds))
        return torch.autograd.grad(
            ends, starts, given_seeds, create_graph=True, materialize_grads=True
        )

    try:
        with (
            fake_mode_of(folding.tensors_of(call)[0]),
            torch.enable_grad(),
            torch.autocast(folding.tensors_of(call)[0].device.type, enabled=False),
        ):
            examples = [
                x.meta["val"]
                if folding.is_size(x)
                else empty_as(x.meta["val"]).requires_grad_(x in inputs)
                for x in given
            ]
            graph: fx.Graph = make_fx(gradients, _decompositions())(*examples).graph
    except Exception as error:
        raise diagnose.refusal(f"its gradient cannot be traced: {error}", call) from error
    for node in graph.find_nodes(op="call_function", target=_aten.detach.default):
        node.replace_all_uses_with(node.args[0])  # Autograd's own, around what it saves.
    graph.eliminate_dead_code(lambda node: node.op != "call_function" or folding.writes(node))
    for node in graph.nodes:
        node.meta |= {key: call.meta.get(key, {}) for key in ("nn_module_stack", "stack_trace")}
        _check_repeatable(node, call)
    return graph, given


def _path(
    call: fx.Node,
    outputs: Sequence[fx.Node],
    inputs: Sequence[fx.Node],
    no_grad: Collection[fx.Node],
) -> dict[fx.Node, None]:
    """In order, the nodes through which a gradient flows from the outputs to the inputs."""
    nodes = list(call.graph.nodes)
    nodes = nodes[: nodes.index(call)]
    after: dict[fx.Node, None] = {}
    for node in nodes:
        passes = node not in no_grad and node.target is not _aten.detach.default
        is_real = any(map(can_have_gradient, folding.tensors_of(node)))
        if passes and is_real and any(x in after or x in inputs for x in node.all_input_nodes):
            after[node] = None
    needed = set(outputs)
    for node in reversed(after):
        if node in needed:
            needed.update(node.all_input_nodes)
    path = {node: None for node in after if node in needed}
    storages = folding.storages_of(list(path))
    for node in nodes:
        if node.target is markers.hook:
            is_obstacle = not needed.isdisjoint(node.all_input_nodes)
        elif node in path:
            is_obstacle = markers.is_marker(node)
        else:
            is_obstacle = folding.writes(node) and bool(storages & folding.storages_of([node]))
        if is_obstacle:
            reason = (
                "a gradient inside the loss cannot pass through a custom backward, another such "
                "gradient or a write into a view. Write that part with plain operators"
            )
            raise diagnose.refusal(reason, node)
    return path


def _check_repeatable(node: fx.Node, call: fx.Node) -> None:
    if node.op != "call_function" or node.target is operator.getitem or folding.is_size(node):
        return
    name = str(node.target)
    is_unsupported = "batch_norm" in name or "backward" in name or not name.startswith("aten.")
    if is_unsupported or is_random(node.target):
        reason = f"a gradient inside the loss cannot pass through {name}. Take it out of that path"
        raise diagnose.refusal(reason, call)


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    table = {op: f for op, f in decompositions().items() if any(x in str(op) for x in _DECOMPOSED)}
    return table | {_aten.convolution_backward.default: _convolution_backward}


def _convolution_backward(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> Any:
    """For the input alone, it is the transposed convolution."""
    if any(wanted[1:]):
        return NotImplemented
    dims = input.ndim - 2
    stride, padding, dilation = ([*x] * (dims // len(x)) for x in (stride, padding, dilation))
    sizes = zip(input.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    rest = [
        0 if transposed else (size + 2 * p - d * (kernel - 1) - 1) % s
        for size, kernel, s, p, d in sizes
    ]
    return (
        torch.convolution(
            gradient, weight, None, stride, padding, dilation, not transposed, rest, groups
        ),
        None,
        None,
    )
