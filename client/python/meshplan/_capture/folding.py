"""Gives Python code the values of tensors that depend on neither the batch nor the model's state.

Models branch on such values all the time: whether a mask made by `triu` is causal, whether
positions made by `arange` are packed, whether `rand([])` is below a layer drop of 0.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental import proxy_tensor
from torch.overrides import TorchFunctionMode

from meshplan._capture import diagnose, markers
from meshplan._torch import pytree
from meshplan._torch.operators import OpOverload, schema
from meshplan._torch.tensors import storage_id
from meshplan._torch.tracing import outside_trace

_aten = torch.ops.aten
_READS = {
    Tensor.__bool__,
    Tensor.__float__,
    Tensor.__index__,
    Tensor.__int__,
    Tensor.item,
    Tensor.tolist,
}
_THRESHOLDS = {_aten.lt.Scalar, _aten.le.Scalar, _aten.gt.Scalar, _aten.ge.Scalar}
_MAX_BYTES = 1 << 30  # Of any one tensor on the way.


class Folding(TorchFunctionMode):
    """While a model is traced, computes such a tensor for real when Python reads it."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in _READS and (history := _History(args[0])).steps:
            with outside_trace():
                return func(history.evaluate())
        return func(*args, **(kwargs or {}))


def is_known(tensor: Tensor) -> bool:
    """Whether Python may read its values while the model is traced."""
    return bool(_History(tensor).steps)


class _History:
    """The traced nodes that decide a tensor's values. There are none if it is not known."""

    def __init__(self, tensor: Tensor) -> None:
        mode: Any = proxy_tensor.get_proxy_mode()
        self._tracer: Any = mode and mode.tracer
        slot: Any = mode and proxy_tensor.get_proxy_slot(tensor, self._tracer, None)
        self._last: Any = slot.proxy.node if slot else None
        self.steps = self._find_steps(self._last) if self._last else []

    def _find_steps(self, last: fx.Node) -> list[fx.Node]:
        needed, storages, steps = {last}, storages_of([last]), []
        for node in reversed(last.graph.nodes):
            if node in needed or (writes(node) and not storages.isdisjoint(storages_of([node]))):
                inputs = node.all_input_nodes
                if not all(map(self._can_run, (node, *inputs))):
                    return []
                needed.update(inputs)
                storages |= storages_of(inputs)
                steps.append(node)
        return steps[::-1]

    def _constant(self, node: fx.Node) -> Any:
        return operator.attrgetter(str(node.target))(self._tracer.root)

    def _can_run(self, node: fx.Node) -> bool:
        if node.op == "get_attr":
            return type(constant := self._constant(node)) is Tensor and not constant.is_meta
        sizes = [tensor.untyped_storage().nbytes() for tensor in tensors_of(node)]
        is_small = all(isinstance(size, int) and size <= _MAX_BYTES for size in sizes)
        return (
            is_small
            and not markers.is_marker(node)
            and (isinstance(node.target, OpOverload) or node.target is operator.getitem)
        )

    def evaluate(self) -> Any:
        if any(torch.Tag.nondeterministic_seeded in _tags(node) for node in self.steps):
            return self._settle_chance()
        values: dict[fx.Node, Any] = {}
        for node in self.steps:
            if node.op == "get_attr":
                values[node] = self._constant(node).clone()
            elif callable(node.target):
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)
        return values[self._last]

    def _settle_chance(self) -> Any:
        """A threshold on `rand` is known if both ends of its range are on one side."""
        draw, test = self.steps[0], self.steps[-1]
        is_threshold = draw.target is _aten.rand.default and test.target in _THRESHOLDS
        if len(self.steps) == 2 and is_threshold and callable(test.target):
            (drawn,) = tensors_of(draw)
            ends = (0, 1 - torch.finfo(drawn.dtype).eps / 2)
            low, high = (
                test.target(torch.full(drawn.shape, end, dtype=drawn.dtype), test.args[1])
                for end in ends
            )
            if torch.equal(low, high):
                return low
        raise diagnose.Uncapturable(diagnose.CHANCE_DEPENDENT)


def writes(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and schema(node.target).is_mutable


def _tags(node: fx.Node) -> Sequence[torch.Tag]:
    return getattr(node.target, "tags", ())


def tensors_of(node: fx.Node) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]


def input_storages() -> set[int]:
    """Those of the model's tensors and the batch, in the graph that is being traced."""
    return storages_of(markers.traced_graph().find_nodes(op="placeholder"))


def storages_of(nodes: Sequence[fx.Node]) -> set[int]:
    return {storage_id(tensor) for node in nodes for tensor in tensors_of(node)}
