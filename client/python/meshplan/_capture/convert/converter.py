"""Walks an exported program, and writes it as a `meshplan.v1.Graph`.

Ordinary operators go straight to the `Writer`. Each marker from `tracing.markers` is replaced by
what it stands for: an input, a custom backward, an opaque call, or a gradient inside the loss.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from meshplan._capture.convert import derivative
from meshplan._capture.convert.counts import Counts
from meshplan._capture.convert.rules import Rules
from meshplan._capture.convert.sizes import SizeWriter
from meshplan._capture.convert.writer import Value, Writer
from meshplan._capture.intercept import libraries
from meshplan._capture.intercept.gradients import Site, Untraceable
from meshplan._capture.python_state.dimensions import Dimensions
from meshplan._capture.tracing import diagnose, folding, markers
from meshplan._capture.tracing.export import Exported
from meshplan._capture.tracing.extra_inputs import ExtraInputs
from meshplan._errors import InvalidRequest
from meshplan._model.tensor_types import can_have_gradient, name_of
from meshplan._operators.own import OPAQUE_CALL, WITH_BACKWARD
from meshplan.v1 import graph_pb2

_aten = torch.ops.aten


@dataclass(frozen=True)
class Options:
    """The checked options of `capture`. `pads` are by the places of arguments.

    With `is_format_2` the graph is what that format had: one size of batch, and dense masks. With
    `unrolls_recurrences` it has each turn of their loops, as the graphs of earlier releases do.
    """

    pads: Mapping[str, float]
    outputs: Sequence[str]
    loss_key: str
    rules: Rules
    is_format_2: bool = False
    unrolls_recurrences: bool = False


def convert(
    model: nn.Module,
    exported: Exported,
    sites: Sequence[Site],
    extras: ExtraInputs,
    dimensions: Dimensions,
    options: Options,
    has_sizes: bool,
) -> graph_pb2.Graph:
    """With `has_sizes` it lists its sizes, even if all are numbers."""
    device = extras.device
    is_autocast = torch.is_autocast_enabled(device.type)  # The caller's, which export leaves out.
    autocast = name_of(torch.get_autocast_dtype(device.type)) if is_autocast else ""
    graph = exported.program.graph
    examples = [node.meta["val"] for node in graph.find_nodes(op="placeholder")]
    places = list(dimensions.shapes)
    batch = dict(zip(places, examples[len(examples) - len(places) :], strict=True))
    sizes = SizeWriter(
        dimensions, batch, (x for node in graph.nodes for x in folding.tensors_of(node))
    )
    if has_sizes:
        sizes.index(1)
    writer = Writer(device.type, autocast, options.rules, libraries.keeps_float32(model), sizes)
    inputs = _add_inputs(writer, exported, batch, options.pads)
    values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.find_nodes(op="call_function", target=markers.extra_input):
        name = extras.all[node.args[0]].name
        values[node] = writer.add_input(name, graph_pb2.INPUT_KIND_CONSTANT, node.meta["val"])
    forward = _Forward(writer, values, sites, graph)
    forward.add_all(forward.nodes)
    writer.graph.outputs.extend(forward.hooked(node).name for node in exported.results)
    writer.graph.torch_version, writer.graph.autocast = torch.__version__, autocast
    writer.graph.output_names.extend(options.outputs)
    writer.graph.loss_key = options.loss_key
    sizes.finish(writer.graph)
    return writer.graph


def _add_inputs(
    writer: Writer, exported: Exported, traced: Mapping[str, Tensor], pads: Mapping[str, float]
) -> list[Value]:
    """Returns a value for each placeholder of the program."""
    program = exported.program
    specs = program.graph_signature.input_specs
    targets = {spec.target for spec in specs}
    # Reserved first, since `apply` finds the model's tensors by these names.
    writer.reserve(name for held in exported.state for name in held.names)

    state: dict[str | None, Value] = {}
    for held in exported.state:
        names = [diagnose.PREFIX + name for name in held.names]
        if held.kind != graph_pb2.INPUT_KIND_CONSTANT or not targets.isdisjoint(names):
            value = writer.add_input(held.names[0], held.kind, held.tensor, aliases=held.names[1:])
            state |= dict.fromkeys(names, value)

    batch = []
    for place, leaf in exported.arguments.items():
        if isinstance(leaf, Tensor):
            name = writer.unique(f"arg{place}" if place[:1].isdigit() else place)
            fields = {"argument": place, "pad": pads.get(place)}
            tensor = traced[place] if writer.sizes.table and place in pads else leaf
            batch.append(writer.add_input(name, graph_pb2.INPUT_KIND_USER, tensor, **fields))
        else:
            writer.graph.fixed_arguments.add(argument=place, value=repr(leaf))

    placeholders = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(specs, placeholders, strict=True):
        if spec.target is not None and spec.target not in state:
            _check_unwritten(node)
            state[spec.target] = writer.add_constant(program.constants[spec.target], node)
    given = iter(batch)
    return [next(given) if spec.target is None else state[spec.target] for spec in specs]


def _check_unwritten(constant: fx.Node) -> None:
    """A graph has its own copy of a constant. A literal in the pass is copied before any write."""
    if all(node.target is _aten.lift_fresh_copy.default for node in constant.users):
        return
    storages = folding.storages_of([constant])
    for node in filter(folding.writes, constant.graph.nodes):
        if node.all_input_nodes and storages & folding.storages_of(node.all_input_nodes[:1]):
            reason = "it writes into a tensor that is no attribute of a module. Make it a buffer"
            raise diagnose.refusal(reason, node)


class _Pass:
    """Writes traced nodes into one graph. `values` has what stands for each that is written."""

    def __init__(self, writer: Writer, values: dict[fx.Node, Any]) -> None:
        self.writer, self.values = writer, values
        self._no_grad: set[fx.Node] = set()
        self._counts: Counts | None = None

    def add_all(self, nodes: Sequence[fx.Node]) -> None:
        for node in nodes:
            if node.op == "get_attr":  # A subgraph, whose reader is then refused.
                self.values[node] = None
            elif node.op == "call_function" and node not in self.values:
                self.values[node] = self._add(node, *self._arguments(node))
                if self.writer.no_grad:
                    self._no_grad.add(node)

    def _arguments(self, node: fx.Node) -> Any:
        return fx.node.map_arg((node.args, node.kwargs), self._value)

    def _value(self, node: fx.Node) -> Any:
        """A size needs no node, so a backward graph may read one of the forward pass."""
        return (
            node.meta["val"]
            if node not in self.values and folding.is_size(node)
            else self.values[node]
        )

    def _add(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node.target is markers.grad:
            return self._add_derivative(node)
        if node.target is markers.ctc_loss:
            return self._add_ctc_loss(node, *args)
        if node.target is markers.recurrent:
            op, sequence, state, *rest = args
            args = sequence, state if op == "lstm" else state[0], *rest
            return self.writer.add_node(node, f"aten.{op}", "input", args, {}, node.meta["val"])[1]
        if node.target is markers.recurrence:
            return self.writer.add_node(node, args[0], "", args[1], {}, node.meta["val"])[1]
        counted = self._counts and self._counts.add(node, args, kwargs)
        return self.writer.call(node, args, kwargs) if counted is None else counted

    def _add_derivative(self, call: fx.Node) -> list[Value]:
        graph, given = derivative.derive(call, self._no_grad)
        placeholders = graph.find_nodes(op="placeholder")
        inner = _Pass(
            self.writer, {x: self.values[y] for x, y in zip(placeholders, given, strict=True)}
        )
        no_grad, self.writer.no_grad = self.writer.no_grad, not call.args[3]
        inner.add_all(_without_views(graph.nodes))
        self.writer.no_grad = no_grad
        results: Any = graph.output_node().args[0]
        return [inner.values[node] for node in results]

    def _add_ctc_loss(self, node: fx.Node, *args: Any) -> Any:
        """Its rule says that it saves two tables of paths, for targets as long as they can be."""
        log_probs, targets = (x.meta["val"] for x in node.args[:2])  # type: ignore[union-attr]
        *tensors, blank, zero_infinity = args
        result = node.meta["val"]
        added, value = self.writer.add_node(
            node, "aten.ctc_loss", "Tensor", (*tensors, blank, 0, zero_infinity), {}, result
        )
        sizes = self.writer.sizes
        paths = sizes.largest(log_probs).shape[:2].numel() * (
            2 * sizes.bound(targets.shape[-1]) + 1
        )
        added.rule.CopyFrom(
            graph_pb2.OpRule(
                outputs=[sizes.type_of(result)],
                saved_operands=range(4),
                saved_bytes=2 * paths * log_probs.itemsize,
                sharding="_ n _, n _, n, n -> n" if targets.ndim == 2 else "",
            )
        )
        return value


class _Forward(_Pass):
    """The model's own pass. The trace has the backward of each site after it."""

    def __init__(
        self,
        writer: Writer,
        values: dict[fx.Node, Any],
        sites: Sequence[Site],
        graph: fx.Graph,
    ) -> None:
        super().__init__(writer, values)
        self._sites, self._counts = sites, Counts(writer, graph)
        self.nodes: list[fx.Node] = []
        self._backwards: dict[Any, list[fx.Node]] = defaultdict(list)
        self._hooks: dict[Any, list[fx.Node]] = defaultdict(list)  # By target, until it is read.
        nodes = self.nodes
        for node in graph.nodes:
            if node.target is markers.incoming:
                nodes = self._backwards[node.args[0]]
            elif node.target is markers.hook:
                self._hooks[node.args[1]].append(node)
                continue
            nodes.append(node)
            if node.target is markers.outgoing:
                nodes = self.nodes

    def hooked(self, node: fx.Node) -> Any:
        """What a reader gets through which a gradient flows. A hook sees that of all readers."""
        for hook in reversed(self._hooks.pop(node, [])):  # The first must run first in backward.
            value = [self.values[node]]
            (self.values[node],) = self._add_site(hook, value, value, [node.meta["val"]])
        return self._value(node)

    def _arguments(self, node: fx.Node) -> Any:
        has_gradient = (
            bool(self._hooks)
            and not self.writer.no_grad
            and node.target is not _aten.detach.default
            and any(map(can_have_gradient, folding.tensors_of(node)))
        )
        return fx.node.map_arg(
            (node.args, node.kwargs), self.hooked if has_gradient else self._value
        )

    def _add(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node.target is markers.call:
            return self._add_site(node, args[1], args[2], node.meta["val"])
        return super()._add(node, args, kwargs)

    def _add_site(
        self, marker: fx.Node, values: list[Value], sources: list[Value], types: Sequence[Tensor]
    ) -> Any:
        index: Any = marker.args[0]
        site = self._sites[index]
        if site.call is not None:
            added, results = self.writer.add_node(
                marker, OPAQUE_CALL, "", (index, sources), {}, list(types)
            )
            added.rule.outputs.extend(map(self.writer.sizes.type_of, types))
            added.rule.saved_bytes = site.call.saved_bytes
            added.rule.sharding = site.call.sharding
            return results
        if not site.reached:
            return [
                self.writer.add_node(marker, "aten.detach", "", (x,), {}, like)[1]
                for x, like in zip(values, types, strict=True)
            ]
        try:
            backward, saved = self._backward(self._backwards[index])
        except (InvalidRequest, KeyError):
            raise Untraceable(site.key) from None
        args = values, [sources[position] for position in site.reached], saved
        added, results = self.writer.add_node(marker, WITH_BACKWARD, "", args, {}, list(types))
        added.backward.CopyFrom(backward)
        return results

    def _backward(self, nodes: Sequence[fx.Node]) -> tuple[graph_pb2.Graph, list[Value]]:
        """The graph, and what it reads of the forward pass. A KeyError is what that still lacks."""
        *nodes, end = (node for node in nodes if node.target is not markers.extra_input)
        if any(node.target in (markers.call, markers.hook) for node in nodes):
            raise InvalidRequest("a backward graph cannot hold another")
        read = dict.fromkeys(x for node in (*nodes, end) for x in node.all_input_nodes)
        saved = [node for node in read if node not in set(nodes) and not folding.is_size(node)]
        writer = self.writer.for_backward()
        inner = _Pass(writer, {})
        for node in (*(x for x in nodes if x.target is markers.incoming), *saved):
            name = writer.unique("saved" if node in saved else "gradient")
            inner.values[node] = writer.add_input(
                name, graph_pb2.INPUT_KIND_USER, node.meta["val"].detach()
            )
        count = len(writer.graph.inputs)
        inner.add_all(_without_views(nodes))
        if len(writer.graph.inputs) > count:
            raise InvalidRequest("a backward graph cannot have constants")
        writer.graph.outputs.extend(inner.values[node].name for node in end.args[1])  # type: ignore[union-attr, index]
        return writer.graph, [self.values[node] for node in saved]


def _without_views(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """The strides of a gradient are not known, so no view of it is sure to exist."""
    nodes = list(nodes)
    for node in nodes:
        if node.target in (_aten.view.default, _aten._unsafe_view.default):
            node.target = _aten.reshape.default
    return nodes
