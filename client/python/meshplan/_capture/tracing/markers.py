"""Operators that exist only in a trace, to mark what `torch.export` would not record.

Each computes just enough for the trace to go on, and `convert.converter` replaces it. A `site` is
an index into the list that `intercept.gradients` keeps.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental import proxy_tensor

from meshplan._model.tensor_types import can_have_gradient

NAMESPACE = "meshplan_capture"

_library = torch.library.Library(NAMESPACE, "DEF")


def _marker(function: Any) -> Any:
    name = function.__name__
    _library.define(torch.library.infer_schema(function, mutates_args=(), op_name=name))
    _library.impl(name, function, "CompositeImplicitAutograd")
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _like(tensor: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """A new tensor, which needs a gradient if one of `sources` does."""
    result = tensor.detach().clone()
    if can_have_gradient(result):
        for source in (each for each in sources if each.requires_grad):
            result = result + source.sum().real.to(result.dtype)
    return result


@_marker
def extra_input(
    index: int, size: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A further input of the graph, which each step makes anew."""
    return torch.empty(size, dtype=dtype, device=device)


@_marker
def call(site: int, values: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Tensor]:
    """The results of an `autograd.Function` that was called with `sources`."""
    return [_like(value, sources) for value in values]


@_marker
def hook(site: int, target: Tensor) -> Tensor:
    return target.new_empty(())


@_marker
def incoming(site: int, size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A gradient that the backward of a site is given."""
    return torch.empty(size, dtype=dtype, device=device)


@_marker
def outgoing(site: int, gradients: Sequence[Tensor], device: torch.device) -> Tensor:
    """The end of that backward, with what it returns."""
    return torch.empty((), device=device)


@_marker
def grad(
    outputs: Sequence[Tensor], seeds: Sequence[Tensor], inputs: Sequence[Tensor], create_graph: bool
) -> list[Tensor]:
    """A call of `torch.autograd.grad`."""
    return [_like(each, outputs if create_graph else ()) for each in inputs]


@_marker
def balancing(begins: bool, device: torch.device) -> Tensor:
    """The begin or the end of a router's balancing loss."""
    return torch.empty((), device=device)


@_marker
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    zero_infinity: bool,
) -> Tensor:
    """Each row's CTC loss. PyTorch cannot trace it, as what it saves depends on the lengths."""
    return log_probs.sum((0, 2))


@_marker
def recurrent(
    op: str,
    input: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """`torch.lstm` or its like. PyTorch would trace each position, and so fix the length."""
    by_time = input.transpose(0, 1) if batch_first else input
    options = has_biases, layers, dropout, train, bidirectional, False
    first, *last = getattr(torch, op)(
        by_time[:1], state if op == "lstm" else state[0], weights, *options
    )
    output = first.repeat(by_time.size(0), 1, 1)
    return [output.transpose(0, 1) if batch_first else output, *last]


@_marker
def recurrence(op: str, operands: Sequence[Tensor]) -> Tensor:
    """An own operator whose loop would fix the length. Its result is like its last operand."""
    return _like(operands[-1], operands).contiguous()


def is_marker(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == NAMESPACE


def traced_graph() -> fx.Graph:
    """The graph that is being traced."""
    mode: Any = proxy_tensor.get_proxy_mode()
    graph: fx.Graph = mode.tracer.graph
    return graph


def nodes_after(last: fx.Node) -> list[fx.Node]:
    nodes = []
    while (last := last.next).op != "root":
        nodes.append(last)
    return nodes


def last_node() -> fx.Node:
    node: fx.Node = next(iter(reversed(traced_graph().nodes)))
    return node
