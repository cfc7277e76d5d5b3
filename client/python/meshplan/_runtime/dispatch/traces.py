"""A cache of a model's traces, from which each step takes the one whose guards hold.

If none does, the model is traced again. It is also traced at steps 4, 8, 16 and so on, to catch
changes that no guard can see. Nothing here talks to another rank.
"""

import ast
import contextlib
import functools
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from meshplan._capture import identity
from meshplan._capture.capture import set_evaluation
from meshplan._capture.convert.converter import Options
from meshplan._capture.convert.rules import Rule, Rules
from meshplan._capture.python_state.guards import Guards
from meshplan._capture.python_state.random_draws import Generators
from meshplan._capture.tracer import Trace, Tracer
from meshplan._capture.tracing.export import Example, device_of
from meshplan._errors import InvalidRequest
from meshplan._formats.op_rule import OpRule
from meshplan._formats.sizes import Shapes, place_of
from meshplan._formats.structure import USER_KINDS
from meshplan._model.tensor_types import meta_tensor, name_of, named, type_of
from meshplan._model.tensors import held_tensors
from meshplan._operators import own
from meshplan.v1 import graph_pb2, plan_pb2

MAX_VARIANTS = 32  # Of traces and of programs, so many are kept.


class Call(NamedTuple):
    """A step's call. `at` gives its arguments and keywords, with tensors of any shapes."""

    shapes: Shapes
    at: Callable[[Shapes], tuple[Sequence[Any], Mapping[str, Any]]]


@dataclass(frozen=True, eq=False)
class MatchedTrace:
    """A trace with its graph's `digest`. `change` names what has made it necessary."""

    trace: Trace
    digest: bytes
    autocast: str
    change: str = ""
    shapes: Shapes = field(default_factory=dict)  # Those that it was made with.


class Traces:
    """The traces of one model. It must be made before the model's tensors are distributed.

    Attributes:
        planned: The graph that the plan is for. For a plan of format 1 it is known only once a
            trace has matched its fingerprint.
        is_format_2: The plan is from before sizes were symbols. It is for the largest batch alone.
        tensors_may_differ: The quick check of the guards has failed since the caller last cleared
            this flag, so the user may have replaced some of the model's tensors.
    """

    def __init__(
        self, model: nn.Module, plan: plan_pb2.Plan, rules: Mapping[Any, Rule] | None
    ) -> None:
        program = plan.program
        self.planned = plan.graph if plan.HasField("graph") else None
        self.tensors_may_differ = True
        self._model, self._plan = model, plan
        tensors = {held.names[0]: held.tensor for held in held_tensors(model)}
        self._device = device_of(tensors.values())
        # Placing a parameter changes its strides, and under a precision its dtype.
        types = {name: type_of(x) for name, x in tensors.items() if isinstance(x, nn.Parameter)}
        self._types = types | {x.name: x.type for x in plan.graph.inputs if x.name in types}
        options = Options(
            {x.argument: x.pad for x in program.inputs if x.HasField("pad")},
            [output.name for output in program.outputs if not output.is_update],
            plan.graph.loss_key,
            Rules(_rules_in(plan.graph) if rules is None else rules),
            unrolls_recurrences=all(node.op not in own.RECURRENCES for node in plan.graph.nodes),
        )
        users = (x for x in program.inputs if x.kind in USER_KINDS)
        self._largest = {place_of(x): tuple(x.type.shape) for x in users}
        self.is_format_2 = plan.graph.format_version <= 2
        self._options = options
        self._new_tracers()
        self._known = {trains: deque[MatchedTrace](maxlen=MAX_VARIANTS) for trains in (True, False)}
        self._calls = {True: 0, False: 0}
        self._generators = Generators()
        if rules is None and self.planned is not None:  # Otherwise it has just been captured.
            self._compare_with(self.planned)

    def find(
        self, call: Call, trains: bool, device: torch.device, may_draw: bool
    ) -> MatchedTrace | None:
        """The trace that is true of the model now, for a step on `device`.

        It makes the trace's random draws. If a new trace has any and `may_draw` is false, it
        returns None.
        """
        if not self._plan.graph_fingerprint:  # A program that no server has made is its own truth.
            return MatchedTrace(Trace(self._plan.graph, Guards({})), b"", "")
        if self.planned is None and not any(self._known.values()):
            self.planned = self._recognized(call)
        known, autocast, change = self._known[trains], self._autocast(device), ""
        # A trace of the largest batch is likely to fit all others.
        is_first = all(x.shapes.keys() != call.shapes.keys() for x in known)
        hint: Shapes | None = {x: self._largest[x] for x in call.shapes} if is_first else None
        for found in known:
            if not found.trace.fits(call.shapes):
                continue
            hint, found.trace.dimensions.shapes = hint or found.shapes, call.shapes
            states = self._generators.states() if found.trace.draws else None
            found.trace.draws.make()
            if found is known[0] and found.autocast == autocast and found.trace.guards.hold():
                return found
            self.tensors_may_differ = True
            why = found.trace.guards.change() if found.autocast == autocast else "autocast"
            if why is None:
                known.remove(found)
                break
            change = change or why
            if states is not None:
                self._generators.set_states(states)
        else:
            self.tensors_may_differ = True
            found = self._trace(call, hint or call.shapes, trains, autocast, change)
            if hint not in (None, call.shapes) and not found.trace.fits(call.shapes):
                if not found.trace.draws:
                    known.appendleft(found)
                found = self._trace(call, call.shapes, trains, autocast, change)
            if not change and found.shapes != self._largest:
                found = replace(found, change=_smaller(call.shapes, self._largest))
            found.trace.dimensions.shapes = call.shapes
            if found.trace.draws and not may_draw:
                return None
            found.trace.draws.make()
        known.appendleft(found)
        return found

    def check(self, found: MatchedTrace, call: Call, trains: bool) -> None:
        """Counts a call. At doubling intervals it traces again, for what no guard can see."""
        count = self._calls[trains] = self._calls[trains] + 1
        if count < 4 or count & (count - 1) or not found.digest or found.trace.draws:
            return
        if found.trace.graph.sizes:  # Tracing without symbols takes a quarter of the time.
            fixed = self._trace(call, call.shapes, trains, found.autocast, is_fixed=True)
            if identity.are_equal_at(found.trace.graph, fixed.trace.graph, call.shapes):
                return
        again = self._trace(call, found.shapes, trains, found.autocast)
        if again.digest != found.digest:
            self.forget(trains)
            self._calls[trains] = 1
            change = identity.difference(found.trace.graph, again.trace.graph)
            raise InvalidRequest(
                f"the model has changed in {change}, through state that meshplan cannot watch, so "
                f"up to {count // 2 - 1} of the latest steps have run the old model. Keep that "
                "state in an attribute of a module"
            )

    def forget(self, trains: bool) -> None:
        self._known[trains].clear()

    def _new_tracers(self) -> None:
        """One for each format of graph. Each learns from its traces which numbers change."""
        self._tracers = {
            old: Tracer(self._model, replace(self._options, is_format_2=old), is_for_steps=True)
            for old in (False, True)
        }

    def _compare_with(self, planned: graph_pb2.Graph) -> None:
        """Warns of a plan for other code. It is no error, since the model may still change."""
        try:
            call = Call(self._largest, lambda _: _likely_call(planned))
            found = self._trace(call, self._largest, True, planned.autocast)
        except (ValueError, SyntaxError):  # The call was another, or the first step will refuse.
            self._new_tracers()
            return
        if found.digest == identity.digest(planned) and not found.trace.draws:
            self._known[True].append(found)
            return
        self._new_tracers()  # A number that changes before the first step is no input.
        expected = planned if self._model.training else planned.evaluation
        if expected.nodes and found.digest != identity.digest(expected) and not found.trace.draws:
            warnings.warn(
                "the plan was made for another model or for other code: this one differs in "
                f"{identity.difference(expected, found.trace.graph)}. The first step will ask a "
                "server for a program that fits it",
                stacklevel=5,
            )

    def _autocast(self, device: torch.device) -> str:
        """The caller's, or else the capture's. A precision has already done the same."""
        planned = "" if self.planned is None else self.planned.autocast
        if not torch.is_autocast_enabled(device.type):
            return planned
        dtype = name_of(torch.get_autocast_dtype(device.type))
        return planned if dtype == self._plan.precision.compute_dtype else dtype

    def _trace(
        self,
        call: Call,
        shapes: Shapes,
        trains: bool,
        autocast: str,
        change: str = "",
        is_fixed: bool = False,
    ) -> MatchedTrace:
        types = {name: meta_tensor(type) for name, type in self._types.items()}
        for name, parameter in self._model.named_parameters():
            if name in types and not self._plan.HasField("precision"):
                types[name] = types[name].to(parameter.dtype)
        tracer = self._tracers[self.is_format_2 and shapes == self._largest and not is_fixed]
        example = Example(*call.at(shapes), self._device, types, self._largest)
        with _under_autocast(self._device, autocast):
            trace = tracer.trace(example, in_eval_mode=not trains, is_fixed=is_fixed)
        return MatchedTrace(trace, identity.digest(trace.graph), autocast, change, shapes)

    def _recognized(self, call: Call) -> graph_pb2.Graph | None:
        """The graph of a plan of format 1, if the model still gives it."""
        marks = {x.autocast for graph in self._plan.program.graphs for x in graph.nodes}
        for autocast in sorted(marks | {""}):
            graph = graph_pb2.Graph()
            graph.CopyFrom(self._trace(call, self._largest, True, autocast).trace.graph)
            if self._plan.program.HasField("evaluation"):
                with contextlib.suppress(InvalidRequest):
                    set_evaluation(
                        graph, self._trace(call, self._largest, False, autocast).trace.graph
                    )
            if identity.fingerprint_in_format_1(graph) == self._plan.graph_fingerprint:
                return graph
        return None


def _smaller(shapes: Shapes, largest: Shapes) -> str:
    place = next(place for place in largest if shapes.get(place) != largest[place])
    if place not in shapes:
        return f"what it does without {place!r}"
    return f"what it does with {place!r} of shape {list(shapes[place])}"


def _likely_call(graph: graph_pb2.Graph) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The captured call, if it had only tuples and dicts. A graph does not say which they were."""
    leaves = {
        x.argument: meta_tensor(x.type).requires_grad_(x.requires_grad)
        for x in graph.inputs
        if x.argument
    }
    leaves |= {x.argument: ast.literal_eval(x.value) for x in graph.fixed_arguments}
    tree: dict[str, Any] = {}
    for place, leaf in leaves.items():
        *outer, last = place.split(".")
        functools.reduce(lambda inner, key: inner.setdefault(key, {}), outer, tree)[last] = leaf

    def built(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if all(key.isdigit() for key in node):
            return tuple(built(node[key]) for key in sorted(node, key=int))
        return {key: built(x) for key, x in node.items()}

    keywords = {key: built(tree.pop(key)) for key in list(tree) if not key.isdigit()}
    return built(tree), keywords


def _rules_in(graph: graph_pb2.Graph) -> dict[str, Rule]:
    """What the capture's rules have said that holds for any shapes."""
    nodes = (node for node in graph.nodes if node.rule.sharding and node.op != "aten.ctc_loss")
    return {node.op: OpRule(sharding=node.rule.sharding) for node in nodes}


def _under_autocast(device: torch.device, dtype: str) -> torch.autocast:
    return torch.autocast(device.type, named(torch.dtype, dtype) if dtype else None, bool(dtype))
