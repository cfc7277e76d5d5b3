"""`Plan`: the planner's answer, with the program that `meshplan.apply` runs and its predictions."""

from dataclasses import dataclass
from typing import Any, Self

from meshplan._formats import files, migration
from meshplan._render.settings import stack_settings
from meshplan.v1 import plan_pb2


@dataclass(frozen=True, repr=False)
class Plan:
    """How to train one graph on one cluster. `proto` is the `meshplan.v1.Plan` message."""

    proto: plan_pb2.Plan

    def __post_init__(self) -> None:
        migration.migrate(self.proto)

    @property
    def id(self) -> str:
        """The name under which the server stores it."""
        return self.proto.id

    @property
    def peak_bytes(self) -> int:
        """The most live tensor bytes on any device in a steady step."""
        return self.proto.peak_bytes

    @property
    def reserved_bytes(self) -> int:
        """The predicted `torch.cuda.max_memory_reserved()` of the fullest rank. 0 on the CPU."""
        return self.proto.reserved_bytes

    @property
    def step_seconds(self) -> float:
        """The predicted time of a step."""
        return self.proto.step_seconds

    @property
    def tokens_per_second(self) -> float | None:
        """The predicted throughput of the whole cluster, or None for a model without tokens."""
        return self.proto.tokens_per_second if self.proto.HasField("tokens_per_second") else None

    @property
    def mfu(self) -> float:
        """The predicted share of the cluster's peak FLOP rate that is useful work, from 0 to 1.

        What is computed again does not count, nor the half of attention that a causal mask hides.
        """
        return self.proto.mfu

    @property
    def gap(self) -> float:
        """The search's cost over its lower bound, less 1. It is no error of `step_seconds`."""
        return self.proto.gap

    @property
    def warnings(self) -> list[str]:
        """What the user should know, such as operators without a sharding rule."""
        return list(self.proto.warnings)

    @property
    def over_budget(self) -> bool:
        """Whether `peak_bytes` exceeds the budget, as only an estimate's can."""
        return self.proto.over_budget

    @property
    def layout(self) -> dict[str, Any] | None:
        """Of an estimate, or of a plan for a target: the layout as `Client.estimate` takes it."""
        if not self.proto.HasField("layout"):
            return None
        layout = self.proto.layout
        fields = {name: getattr(layout, name) for name in layout.DESCRIPTOR.fields_by_name}
        # These are set only where they matter.
        of_experts = ("ep", "expert_tp", "deep_ep", "overlap_micro_batches")
        fields |= {name: fields[name] or "" for name in of_experts}
        return {name: value for name, value in fields.items() if value != ""}

    def settings(self) -> dict[str, Any]:
        """Of a plan for a target: `layout` as that stack's own options.

        It has `target`; the stack's `version`; the `options` as a dict; the same as `text`, which
        is Python, flags or JSON; and `notes` on what no option can say.
        """
        return stack_settings(self.proto)

    def save(self, path: files.StrPath) -> None:
        """Writes it as JSON if the name ends in ".json", and as binary protobuf otherwise."""
        files.write(path, self.proto)

    @classmethod
    def load(cls, path: files.StrPath) -> Self:
        """Reads what `save` wrote."""
        return cls(files.read(path, plan_pb2.Plan))

    def __str__(self) -> str:
        # A rank that only trains does not need rich.
        from meshplan._render.plan import render_plan
        from meshplan._render.text import plain

        return plain(render_plan(self.proto))

    def __repr__(self) -> str:
        mesh = "x".join(str(axis.size) for axis in self.proto.mesh.axes)
        return f"<Plan on a {mesh} mesh: {self.peak_bytes} bytes, {self.step_seconds:.3g} s a step>"


def received_plan(proto: plan_pb2.Plan) -> Plan:
    files.check_version(proto.format_version, "the server's plan")
    return Plan(proto)
