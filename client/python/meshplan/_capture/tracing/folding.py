"""Constant folding: lets traced code read a tensor that depends on no input of the graph.

Models branch on such values all the time: whether a mask made by `triu` is causal, whether
positions made by `arange` are packed, whether `rand([])` is below a layer drop of 0. Such a tensor
may depend on the batch's sizes, and what Python reads is then a condition on those.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental import proxy_tensor

from meshplan._capture.python_state.dimensions import current, dimensions_of
from meshplan._capture.python_state.numbers import Condition, Formula, formula_of
from meshplan._capture.python_state.random_draws import Draws
from meshplan._capture.tracing import diagnose, markers
from meshplan._capture.tracing.extra_inputs import ExtraInput, ExtraInputs
from meshplan._capture.tracing.function_mode import FunctionMode
from meshplan._torch import pytree
from meshplan._torch.operators import OpOverload, is_random, named_arguments, schema
from meshplan._torch.tensors import storage_id, tensors_in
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
_CPU = torch.device("cpu")
_MAX_BYTES = 1 << 30  # Of any one tensor on the way.


class BranchOnRand(BaseException):
    """Starts the trace again, with `draws`. No model's `except` may stop it."""


class Folding(FunctionMode):
    """While a model is traced, computes such a tensor for real when Python reads it.

    If it depends on a number that each step makes anew, what Python reads joins the `conditions`.
    With `draws`, each single number from `torch.rand` on the CPU is such a number.
    """

    def __init__(
        self, extras: ExtraInputs, conditions: list[Condition], draws: Draws | None
    ) -> None:
        super().__init__()
        self._extras, self._conditions, self._draws = extras, conditions, draws

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call = functools.partial(func, *args, **kwargs)
        if func is torch.rand and (drawn := self._draw(call)) is not None:
            return drawn
        if func not in _READS or not (history := _History(args[0], self._extras.all)).steps:
            return call()
        if history.is_random and not history.is_settled_by_range():
            if self._draws is None:
                raise BranchOnRand
            raise diagnose.Uncapturable(diagnose.RANDOM_DEPENDENT)

        def read() -> Any:
            with outside_trace():
                return func(history.evaluate())

        value = read()
        if any(node.target is markers.extra_input for node in history.steps):
            self._conditions.append((read, value))
        elif history.dimensions is not None:
            history.dimensions.conditions.append(lambda: bool(read() == value))
        return value

    def _draw(self, call: functools.partial[Tensor]) -> Tensor | None:
        if self._draws is None or not call.keywords.keys() <= {"size", "dtype", "device"}:
            return None
        with outside_trace():
            like = call(device="meta")
        if like.numel() != 1 or torch.device(call.keywords.get("device") or "cpu").type != "cpu":
            return None
        # A step draws it first, which would change the numbers of the operators before it.
        if any(map(_draws_on_cpu, markers.traced_graph().nodes)):
            return None

        def draw() -> float:
            with outside_trace():
                return call().item()

        number = self._draws.draw(self._conditions, draw)
        return self._extras.add(like.shape, like.dtype, number.formula)


def is_known(tensor: Tensor) -> bool:
    """Whether Python may read its values while the model is traced."""
    return bool(_History(tensor).steps)


def value_in_example(tensor: Tensor, batch: Sequence[Tensor]) -> Tensor | None:
    """Its values for the example's tensors, if they follow from those and those have any."""
    placeholders = markers.traced_graph().find_nodes(op="placeholder")[-len(batch) :]
    given = {node: x for node, x in zip(placeholders, batch, strict=True) if type(x) is Tensor}
    history = _History(tensor, given={node: x for node, x in given.items() if not x.is_meta})
    with outside_trace():
        return history.evaluate() if history.steps and not history.is_random else None


class _History:
    """The traced nodes that decide a tensor's values. There are none if it is not known.

    Attributes:
        dimensions: The trace's, if those nodes read a size of the batch.
    """

    def __init__(
        self,
        tensor: Tensor,
        extras: Sequence[ExtraInput] = (),
        given: Mapping[fx.Node, Tensor] | None = None,
    ) -> None:
        self._extras, self._given = extras, given or {}
        mode: Any = proxy_tensor.get_proxy_mode()
        self._tracer: Any = mode and mode.tracer
        slot: Any = mode and proxy_tensor.get_proxy_slot(tensor, self._tracer, None)
        self._last: Any = slot.proxy.node if slot else None
        self.steps = self._find_steps(self._last) if self._last else []
        # Export rewrites the nodes once the trace is over.
        self._arguments = {node: (node.args, node.kwargs) for node in self.steps}
        sized = (dimensions_of(node.meta.get("val")) for node in self.steps)
        self.dimensions = next(filter(None, sized), None)

    def _find_steps(self, last: fx.Node) -> list[fx.Node]:
        needed, storages, steps = {last}, storages_of([last]), []
        for node in reversed(last.graph.nodes):
            if node in needed or (writes(node) and not storages.isdisjoint(storages_of([node]))):
                inputs = [] if is_size(node) else node.all_input_nodes
                if not all(map(self._can_run, (node, *inputs))):
                    return []
                needed.update(inputs)
                storages |= storages_of(inputs)
                steps.append(node)
        return steps[::-1]

    def _constant(self, node: fx.Node) -> Any:
        return operator.attrgetter(str(node.target))(self._tracer.root)

    def _can_run(self, node: fx.Node) -> bool:
        if is_size(node) or node in self._given:
            return True
        if node.op == "get_attr":
            return type(constant := self._constant(node)) is Tensor and not constant.is_meta
        sizes = [current(tensor.untyped_storage().nbytes()) for tensor in tensors_of(node)]
        is_small = all(isinstance(size, int) and size <= _MAX_BYTES for size in sizes)
        return (
            is_small
            and (not markers.is_marker(node) or self._formula(node) is not None)
            and (isinstance(node.target, OpOverload) or node.target is operator.getitem)
        )

    @property
    def is_random(self) -> bool:
        return any(is_random(node.target) for node in self.steps)

    def is_settled_by_range(self) -> bool:
        """A threshold on `rand` is known if both ends of its range are on one side."""
        draw, test = self.steps[0], self.steps[-1]
        if len(self.steps) != 2 or draw.target is not _aten.rand.default:
            return False
        highest = 1 - torch.finfo(tensors_of(draw)[0].dtype).eps / 2
        with outside_trace():
            return test.target in _THRESHOLDS and self.evaluate().equal(self.evaluate(highest))

    def evaluate(self, drawn: float = 0) -> Any:
        """It runs on the CPU, so that no step waits for it. `drawn` stands for each `rand`."""
        values: dict[fx.Node, Any] = {}
        for node in self.steps:
            if is_size(node):
                values[node] = formula_of(node.meta["val"])()
            elif node in self._given:
                values[node] = self._given[node].to("cpu", copy=True)
            elif node.op == "get_attr":
                values[node] = self._constant(node).to("cpu", copy=True)
            elif node.target in (markers.extra_input, _aten.rand.default):
                like, formula = node.meta["val"], self._formula(node)
                value = formula() if formula else drawn
                shape = [current(size) for size in like.shape]
                values[node] = torch.full(shape, value, dtype=like.dtype, device="cpu")
            elif callable(node.target):
                args, kwargs = fx.node.map_arg(self._arguments[node], values.__getitem__)
                args, kwargs = pytree.tree_map_only(torch.device, lambda _: _CPU, (args, kwargs))
                values[node] = node.target(*args, **kwargs)
        return values[self._last]

    def _formula(self, node: fx.Node) -> Formula | None:
        index: Any = node.args[0] if node.target is markers.extra_input and self._extras else None
        return None if index is None else self._extras[index].formula


def is_size(node: fx.Node) -> bool:
    """Whether it is a number that follows from the batch's shapes."""
    return dimensions_of(node.meta.get("val")) is not None


def _draws_on_cpu(node: fx.Node) -> bool:
    op: Any = node.target
    if not (is_random(op) and any(x.is_cpu for x in tensors_of(node))):
        return False
    given = named_arguments(op, node.args, node.kwargs)
    return all(given.get(name) != 0 for name in ("p", "dropout_p", "dropout", "train"))


def writes(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and schema(node.target).is_mutable


def tensors_of(node: fx.Node) -> list[Tensor]:
    return tensors_in(node.meta.get("val"))


def input_storages() -> set[int]:
    """The ids of the storages of the model's tensors and the batch, in the current trace."""
    return storages_of(markers.traced_graph().find_nodes(op="placeholder"))


def storages_of(nodes: Sequence[fx.Node]) -> set[int]:
    return {storage_id(tensor) for node in nodes for tensor in tensors_of(node)}
