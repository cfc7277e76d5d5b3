"""`Analysis` and `MetaInfo`: what a training step computes and keeps on one device, by node.

They wrap the messages that `Client.analyze` receives.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from meshplan._errors import InvalidRequest, require_type
from meshplan._formats.plan import Plan
from meshplan._render.totals import in_single_flop
from meshplan.v1 import analysis_pb2

_BYTES_PER_SECOND = 1.2e9  # For MetaInfo's times, which know no cluster.


@dataclass(frozen=True, repr=False)
class MetaInfo:
    """The facts about one node. It has the fields of `proto`, a `meshplan.v1.MetaInfo`."""

    proto: analysis_pb2.MetaInfo

    @property
    def elementwise_cost(self) -> analysis_pb2.ElementwiseCost | None:
        """None unless the node's operator is elementwise."""
        return self.proto.elementwise_cost if self.proto.HasField("elementwise_cost") else None

    def __getattr__(self, name: str) -> Any:
        if name not in analysis_pb2.MetaInfo.DESCRIPTOR.fields_by_name:
            raise AttributeError(f"MetaInfo has no field {name!r}")
        return getattr(self.proto, name)

    def __str__(self) -> str:
        from meshplan._render.analysis import describe_node  # A scheduler may not have rich.

        return describe_node(self.proto)

    def __repr__(self) -> str:
        return f"<MetaInfo of {self.name!r}, {self.op}>"


@dataclass(frozen=True, repr=False)
class Analysis:
    """The result of `Client.analyze`. `proto` is the `meshplan.v1.Analysis` message."""

    proto: analysis_pb2.Analysis

    @cached_property
    def nodes(self) -> Sequence[MetaInfo]:
        """One for each node of the graph, in its order."""
        return [MetaInfo(node) for node in self.proto.nodes]

    @property
    def context(self) -> Sequence[analysis_pb2.SavedStorage]:
        """What is saved for backward. A node's current context is its first `context_end`."""
        return self.proto.context

    @property
    def totals(self) -> Any:
        """The fields of `meshplan.v1.Totals`, with FLOPs in single operations however many."""
        return in_single_flop(self.proto.totals)

    @property
    def warnings(self) -> list[str]:
        """What the user should know, such as nodes that could not be measured."""
        return list(self.proto.warnings)

    def __str__(self) -> str:
        from meshplan._render.analysis import render_analysis
        from meshplan._render.text import plain

        return plain(render_analysis(self.proto))

    def __repr__(self) -> str:
        return f"<Analysis of {len(self.proto.nodes)} nodes on {self.proto.device}>"


def add_plan_fields(analysis: analysis_pb2.Analysis, plan: Plan) -> None:
    """Adds to each node what the plan does with it: its split, traffic and recomputation.

    The node's sizes and FLOPs stay those of the unsplit node.
    """
    require_type("plan", plan, Plan, "a meshplan.Plan")
    if plan.proto.graph_fingerprint != analysis.graph_fingerprint:
        raise InvalidRequest("plan is for another graph")
    nodes = {node.name: node for node in analysis.nodes}
    for planned in plan.proto.nodes:
        name = planned.name
        while name and name not in nodes:  # The planner derived it from another.
            name = name.rpartition(".")[0]
        node = nodes[name]
        node.fwd_comm += planned.fwd_comm
        node.bwd_comm += planned.bwd_comm
        node.fwd_time += planned.fwd_comm / _BYTES_PER_SECOND
        node.bwd_time += planned.bwd_comm / _BYTES_PER_SECOND
        if planned.name == node.name or not node.sharding_spec:
            node.sharding_spec[:] = planned.sharding_spec
            node.activation_checkpoint[:] = planned.activation_checkpoint
            node.reruns = planned.reruns
        node.to_offload |= planned.to_offload
