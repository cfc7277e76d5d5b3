"""A cache of programs, with one *variant* for each graph that the model has had.

For a graph that has none, rank 0 asks a server for a new plan. The request carries a `Residence`,
which says where each parameter is stored, so no variant moves a weight or the optimizer's state.
"""

from collections.abc import Callable
from dataclasses import dataclass

from meshplan._capture import identity
from meshplan._distributed import failures, ranks
from meshplan._distributed.mesh import Mesh
from meshplan._errors import Infeasible, InvalidRequest, require
from meshplan._formats.graph import Graph
from meshplan._formats.plan import Plan
from meshplan._formats.sizes import Range, Shapes
from meshplan._runtime.dispatch.traces import MAX_VARIANTS, MatchedTrace
from meshplan._runtime.parameters.weights import Weights
from meshplan._runtime.program import validate
from meshplan._runtime.step.executor import Executor, Programs
from meshplan.v1 import graph_pb2, planner_pb2, program_pb2

Build = Callable[[program_pb2.Program], Programs]  # It checks the nodes, and makes code of them.


class NoServer(InvalidRequest):
    """A variant is needed, and no server is in reach."""


@dataclass
class Variant:
    plan: Plan
    programs: Programs
    executor: Executor | None = None


class Variants:
    """The first plan's program, and the later ones. Every rank makes the same calls on it."""

    def __init__(self, first: Plan, build: Build, weights: Weights, mesh: Mesh) -> None:
        self._first = Variant(first, build(first.proto.program))
        self._build, self._weights, self._mesh = build, weights, mesh
        self._planned: dict[bool, bytes] = {}  # The digests of what the first trains and evaluates.
        self._later: dict[bytes, Variant] = {}  # The one that was used last comes last.
        self._equals: dict[object, bytes] = {}  # What `_equal_at` has found.

    def get(
        self, found: MatchedTrace, planned: graph_pb2.Graph | None, trains: bool, shapes: Shapes
    ) -> tuple[Plan, Executor]:
        """Finds or makes a trace's plan and executor. `planned` is the first plan's graph."""
        digest = found.digest
        variant = self._later.get(digest) or self._first_for(found, planned, trains)
        if variant is None and found.trace.graph.sizes:
            digest, variant = self._equal_at(found, planned, trains, shapes) or (digest, None)
        self._later.pop(digest, None)
        if (
            variant is None
            or variant.executor is None
            or variant.executor.version != self._weights.version
        ):
            if variant is None or not self._weights.can_run(variant.plan.proto.program):
                digest, variant = found.digest, self._make(found, planned)
            self._weights.prepare(variant.plan.proto.program)
            variant.executor = Executor(variant.programs, self._weights, self._mesh)
        if variant is not self._first:
            self._later[digest] = variant
            if len(self._later) > MAX_VARIANTS:
                del self._later[next(iter(self._later))]
        return variant.plan, variant.executor

    def _first_for(
        self, found: MatchedTrace, planned: graph_pb2.Graph | None, trains: bool
    ) -> Variant | None:
        can_run = trains or self._first.programs.evaluation is not None
        if not found.digest:
            require(can_run, "the plan cannot evaluate: its graph has no capture in eval mode")
            return self._first
        if planned is None or not can_run:
            return None
        if trains not in self._planned:
            self._planned[trains] = identity.digest(_in_mode(planned, trains))
        return self._first if found.digest == self._planned[trains] else None

    def _equal_at(
        self, found: MatchedTrace, planned: graph_pb2.Graph | None, trains: bool, shapes: Shapes
    ) -> tuple[bytes, Variant] | None:
        """A known variant whose graph is the trace's for this batch, though not for all.

        A trace assumes that no size is 1, for one, but few models do anything else for one row.
        """
        known = {digest: (x, x.plan.proto.graph) for digest, x in self._later.items()}
        if planned is not None and (trains or self._first.programs.evaluation is not None):
            known[b""] = self._first, _in_mode(planned, trains)
        key = found.digest, trains, tuple(shapes.items())
        if self._equals.get(key) not in known:
            for digest, (_, graph) in reversed(known.items()):
                has_room = graph.sizes and Range(graph).holds(shapes)
                if has_room and identity.are_equal_at(graph, found.trace.graph, shapes):
                    self._equals[key] = digest
                    break
            else:
                return None
        return self._equals[key], known[self._equals[key]][0]

    def _make(self, found: MatchedTrace, planned: graph_pb2.Graph | None) -> Variant:
        graph, plan = found.trace.graph, None
        change = found.change or (identity.difference(planned, graph) if planned else "its code")
        with failures.agreeing():
            if ranks.rank() == 0:
                residence = self._weights.residence()
                residence.has_new_autocast = bool(
                    graph.autocast and not (planned and planned.autocast)
                )
                plan = _ask(graph, self._first.plan, residence, change)
        plan = ranks.from_rank(0, plan)
        assert plan is not None
        with failures.agreeing():
            validate.check_plan(plan.proto)
            validate.check_same_meshes(plan.proto.program, self._first.plan.proto.program)
            require(
                self._weights.can_run(plan.proto.program), "a later program would move a parameter"
            )
        self._mesh.prepare(plan.proto.program)
        with failures.agreeing():
            programs = self._build(plan.proto.program)
        return Variant(plan, programs)


def _in_mode(graph: graph_pb2.Graph, trains: bool) -> graph_pb2.Graph:
    return graph.evaluation if graph.evaluation.nodes and not trains else graph


def _ask(
    traced: graph_pb2.Graph, first: Plan, residence: planner_pb2.Residence, change: str
) -> Plan:
    """Asks the server in MESHPLAN_SERVER, or a private one."""
    refusal = InvalidRequest
    try:
        from meshplan._service.client import (
            Client,
            replan,  # A rank that only trains needs no gRPC.
        )

        with Client() as client:
            return replan(client, _for_residence(traced), first, residence)
    except Infeasible as error:
        problem = (
            "no program for it fits the budget. Plan with a memory_budget of at least "
            f"{error.min_memory_budget} bytes"
        )
    except InvalidRequest as error:
        problem = (
            f"it cannot run with its parameters where they are: {error}. Make the change before "
            "planning"
        )
    except (ImportError, OSError) as error:
        refusal, problem = NoServer, f"a new program needs a server: {error}"
    raise refusal(f"the model differs from its plan in {change}, and {problem}")


def _for_residence(traced: graph_pb2.Graph) -> Graph:
    """Without the parameters that it does not read, which the residence counts."""
    graph = graph_pb2.Graph()
    graph.CopyFrom(traced)
    graph.evaluation.SetInParent()  # The same program evaluates, if this graph is for that.
    read = {x.value for node in graph.nodes for arg in node.args for x in (arg, *arg.list.items)}
    del graph.inputs[:]
    graph.inputs.extend(
        x for x in traced.inputs if x.kind != graph_pb2.INPUT_KIND_PARAMETER or x.name in read
    )
    return Graph(graph)
