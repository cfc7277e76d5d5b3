"""Words a plan's headline figures, so that the terminal and the report say the same."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from meshplan._render.text import counted, duration, listed, size, tokens
from meshplan.v1 import catalog_pb2, cluster_pb2, layout_pb2, plan_pb2, planner_pb2

RATE_HEADERS = ("Tokens/s", "MFU")
RUN_HEADERS = ("Run", "Step time", "of predicted", *RATE_HEADERS, "Peak memory", "of promised")
_PASSES = {
    plan_pb2.PASS_PROLOGUE: "prologue",
    plan_pb2.PASS_FORWARD: "forward",
    plan_pb2.PASS_BACKWARD: "backward",
    plan_pb2.PASS_UPDATE: "optimizer",
    plan_pb2.PASS_BACKWARD_WEIGHTS: "weights' gradients",
    plan_pb2.PASS_GATHER: "gather",
    plan_pb2.PASS_REDUCE: "reduce",
}
_GAINS = {
    "chunked_loss": "the loss in chunks",
    "compile": "compiling",
    "overlap": "collectives beside their products",
    "prefetch": "gathering further ahead",
}
_OPTIMIZERS = {
    "adamw": "AdamW",
    "adamw-fused": "fused AdamW",
    "adamw-8bit": "8-bit AdamW",
    "adafactor": "Adafactor",
    "muon": "Muon",
    "sgd": "SGD",
    "none": "no optimizer",
}


class Fact(NamedTuple):
    label: str
    value: str
    note: str = ""
    alarm: str = ""


def title(plan: plan_pb2.Plan) -> str:
    cluster, optimizer = plan.cluster, _OPTIMIZERS.get(plan.optimizer, plan.optimizer)
    kind = "Estimate" if plan.HasField("layout") and not plan.target else "Plan"
    parts = [
        f"{x.nodes * x.devices_per_node:,} x {_device_of(x)} in {counted(x.nodes, 'node')}"
        for x in cluster.parts or [cluster]
    ]
    text = f"{kind} for {listed(parts)}, with {optimizer}{', compiled' * plan.compile}"
    if plan.HasField("precision"):
        text += f", computing in {plan.precision.compute_dtype}"
        text += " and fp8" * plan.precision.fp8_products
    return text


def headline(plan: plan_pb2.Plan) -> list[Fact]:
    share = plan.peak_bytes / max(plan.memory_budget, 1)
    memory = f"on the fullest device, {share:.0%} of the budget of {size(plan.memory_budget)}"
    if plan.peak_bytes <= plan.memory_budget and not plan.over_budget:
        memory += f": it fits, with {size(plan.memory_budget - plan.peak_bytes)} to spare"
        memory += ", by an estimate and not a promise" * bool(plan.target)
    sizes = [axis.size for axis in plan.mesh.axes]
    links = ", ".join(
        f"axis {axis} {'crosses nodes' if crosses_nodes(plan, axis) else 'stays inside a node'}"
        for axis, count in enumerate(sizes)
        if count > 1
    )
    facts = [
        Fact("Step time", duration(plan.step_seconds), _origins(plan)),
        *throughput(plan),
        Fact("Peak memory", size(plan.peak_bytes), memory, "it does not fit" * plan.over_budget),
    ]
    if plan.reserved_bytes:
        fullest = max(plan.stages, key=lambda stage: stage.reserved_bytes, default=None)
        card = size(part_of(plan, fullest.mesh if fullest else 0).device.memory_bytes)
        facts.append(Fact("Reserved", size(plan.reserved_bytes), f"by the allocator, of {card}"))
    facts.append(Fact("Mesh", describe_mesh(sizes), links))
    if plan.stages:
        interleaved = "interleaved " * (len(plan.stages) > meshes(plan))
        where = f"on {meshes(plan)} such meshes, {interleaved}{plan.schedule or 'in turn'}"
        facts.append(Fact("Pipeline", f"{len(plan.stages)} stages", where))
    if idle := plan.cluster.nodes * plan.cluster.devices_per_node - meshes(plan) * math.prod(sizes):
        facts.append(Fact("Idle", counted(idle, "device"), "with which no plan was faster"))
    if plan.micro_batches > 1:
        facts.append(Fact("Accumulates", f"{plan.micro_batches:,}", "micro-batches in a step"))
    if plan.row_shares:
        facts.append(Fact("Rows", "unequal", describe_rows(plan)))
    if plan.HasField("layout"):
        facts.append(Fact("Layout", plan.target or "given", describe_layout(plan.layout)))
    else:
        facts.append(Fact("Gap", f"{plan.gap:.1%}", "above the search's lower bound for this mesh"))
    if plan.least_step_seconds:
        where = "for a step in any layout, with no traffic and no recomputation"
        facts.append(Fact("At least", duration(plan.least_step_seconds), where))
    if (outside := plan.step_by_origin.extrapolated_seconds) > 0.005 * plan.step_seconds > 0:
        where = "of the step is outside the kernels and shapes measured on such a device"
        facts.append(Fact("Unmeasured", f"{outside / plan.step_seconds:.0%}", where))
    if plan.host_bytes:
        facts.append(Fact("Offloaded", size(plan.host_bytes), "from each device to its host"))
    return facts


def throughput(plan: plan_pb2.Plan) -> list[Fact]:
    if plan.tokens_per_second:
        rate = f"{tokens(plan.tokens_per_second)} tokens/s"
        return [Fact("Throughput", rate, f"in all, at {plan.mfu:.1%} MFU")]
    return [Fact("Throughput", f"{plan.mfu:.1%} MFU")] if plan.mfu else []


def rates(
    result: plan_pb2.Plan | planner_pb2.FitRow, step_seconds: float | None = None
) -> tuple[str, str]:
    """The cells under `RATE_HEADERS`: as predicted, or at another time for the same step."""
    if step_seconds == 0:
        return "-", "-"
    speed = result.step_seconds / step_seconds if step_seconds else 1
    rate, mfu = speed * result.tokens_per_second, speed * result.mfu
    return tokens(rate) if rate else "-", f"{mfu:.1%}" if mfu else "-"


def run_cells(plan: plan_pb2.Plan, run: catalog_pb2.Run) -> tuple[str, ...]:
    """The cells under `RUN_HEADERS`."""

    def share(measured: float, predicted: float) -> str:
        return f"{measured / predicted:.0%}" if measured and predicted else ""

    seconds, peak = run.step_seconds, run.peak_bytes
    return (
        run.run_id,
        duration(seconds) if seconds else "",
        share(seconds, plan.step_seconds),
        *rates(plan, seconds),
        "out of memory" if run.out_of_memory else size(peak) if peak else "",
        share(peak, plan.peak_bytes),
    )


def pass_of(part: plan_pb2.Period | plan_pb2.Activity) -> str:
    return _PASSES.get(getattr(part, "pass"), "")


def alternatives(plan: plan_pb2.Plan) -> list[Fact]:
    """What faster kernels gain, and for a layout what the free plan and one change would."""

    def against(seconds: float) -> str:
        change = seconds / plan.step_seconds - 1 if plan.step_seconds else 0
        return f"{duration(seconds)} a step, {abs(change):.1%} {'more' if change > 0 else 'less'}"

    facts = []
    for label, taken in (("Gained", True), ("Would gain", False)):
        gains = [
            f"{duration(x.seconds)} by {_GAINS.get(x.name, x.name.replace('_', ' '))}"
            for x in plan.gains
            if x.taken == taken and x.seconds >= 0.01 * plan.step_seconds
        ]
        facts += [Fact(label, f"about {listed(gains)}")] if gains else []
    if plan.HasField("free_step_seconds"):
        facts.append(Fact("Free plan", against(plan.free_step_seconds)))
    if plan.HasField("advice"):
        advice = plan.advice
        result = f"{against(advice.step_seconds)}, in {size(advice.peak_bytes)}"
        facts.append(Fact("Best change", f"{advice.change}: {result}"))
    return facts


def provenance(plan: plan_pb2.Plan) -> list[str]:
    links = {"Inside a node": plan.cluster.intra_node, "Between nodes": plan.cluster.inter_node}
    return [
        *(f"Measured on {hardware}" for hardware in plan.measured_on),
        *(f"{where}, by {link.measured_by}" for where, link in links.items() if link.measured_by),
        f"id {plan.id}",
    ]


def memory_by_kind(memory: plan_pb2.MemoryByKind) -> dict[str, int]:
    kinds = {
        "parameters": memory.parameter_bytes,
        "gradients": memory.gradient_bytes,
        "optimizer": memory.optimizer_bytes,
        "activations": memory.activation_bytes,
        "gathered copies": memory.gathered_bytes,
        "batch and buffers": memory.input_bytes,
    }
    if memory.workspace_bytes:
        kinds["kernel workspace"] = memory.workspace_bytes
    return kinds


def time_by_kind(time: plan_pb2.TimeByKind) -> dict[str, float]:
    kinds = {
        "computation": time.compute_seconds,
        "recomputation": time.recompute_seconds,
        "activation traffic": time.collective_seconds,
        "parameter traffic": time.parameter_traffic_seconds,
        "optimizer": time.optimizer_seconds,
    }
    if time.offload_seconds:
        kinds["offload"] = time.offload_seconds
    if time.pipeline_seconds:
        kinds["pipeline waits"] = time.pipeline_seconds
    if time.launch_seconds:
        kinds["waits for the host"] = time.launch_seconds
    return kinds


def meshes(plan: plan_pb2.Plan) -> int:
    """The number of them in the pipeline."""
    return len({stage.mesh for stage in plan.stages}) or 1


def crosses_nodes(plan: plan_pb2.Plan, axis: int) -> bool:
    span = math.prod(each.size for each in plan.mesh.axes[axis:])  # A group lies in one such run.
    return plan.cluster.devices_per_node % max(span, 1) != 0


def describe_layout(layout: layout_pb2.StandardLayout) -> str:
    """The layout as `--layout` takes it, without the fields that have their default."""
    defaults: dict[str, object] = {"zero": 0, "micro_batch": 0, "expert_tp": 0}
    defaults |= {"recompute": "none", "attention": "pytorch"}
    parts = []
    for field, value in layout.ListFields():
        if value is True:
            parts.append(f"{field.name}=yes")
        elif value != defaults.get(field.name, 1):
            parts.append(f"{field.name}={value}")
    return ", ".join(parts) or "dp=1"


def describe_mesh(sizes: Iterable[int], meshes: int = 1, interleave: int = 1) -> str:
    mesh = " x ".join(map(str, sizes))
    if meshes <= 1:
        return mesh
    return f"{meshes} meshes of {mesh}" + (f", {interleave} stages each" if interleave > 1 else "")


def cluster_of(plan: plan_pb2.Plan) -> str:
    parts = plan.cluster.parts or [plan.cluster]
    return "+".join(f"{x.device.name}:{x.nodes}x{x.devices_per_node}" for x in parts)


def part_of(plan: plan_pb2.Plan, mesh: int) -> cluster_pb2.Cluster:
    """The kind of node on which a mesh of the pipeline starts."""
    rank = mesh * math.prod(axis.size for axis in plan.mesh.axes)
    for part in plan.cluster.parts:
        if (rank := rank - part.nodes * part.devices_per_node) < 0:
            return part
    return plan.cluster


def describe_rows(plan: plan_pb2.Plan) -> str:
    replicas = Counter[int]()
    for share in plan.row_shares:
        replicas[share.rows] += share.positions
    shares = [f"{x:,} for {counted(replicas[x], 'replica')}" for x in sorted(replicas)[::-1]]
    return f"at most {listed(shares)}" + ", in each micro-batch" * (plan.micro_batches > 1)


def describe_runner_up(other: plan_pb2.RunnerUp) -> str:
    mesh = describe_mesh(other.mesh, other.meshes, other.interleave)
    return mesh + ", unequal rows" * other.unequal_rows


def describe_precision(plan: plan_pb2.Plan) -> str:
    if not plan.HasField("precision"):
        return "the model's own dtypes"
    own = plan.precision
    computes = f"computes in {own.compute_dtype}{' and fp8' * own.fp8_products}"
    return f"{computes}, stores {own.master_dtype}, reduces in {own.reduce_dtype}"


def mesh_of(plan: plan_pb2.Plan) -> str:
    sizes = (axis.size for axis in plan.mesh.axes)
    return describe_mesh(sizes, meshes(plan), len(plan.stages) // meshes(plan))


def _device_of(cluster: cluster_pb2.Cluster) -> str:
    is_slow = cluster.slowdown not in (0, 1)
    return cluster.device.name + f" at {1 / (cluster.slowdown or 1):.0%} of its speed" * is_slow


def _origins(plan: plan_pb2.Plan) -> str:
    time, runs = plan.step_by_origin, plan.refinement.runs
    refined = f", refined by {counted(runs, 'reported run')}" if runs else ""
    if not (time.measured_seconds or time.scaled_seconds):
        return f"estimated{refined or ', with no measurements'}"
    parts = {
        "measured": time.measured_seconds,
        "scaled from measurements": time.scaled_seconds,
        "estimated": time.estimated_seconds,
    }
    total = sum(parts.values()) or 1
    return ", ".join(f"{x / total:.0%} {word}" for word, x in parts.items() if x) + refined
