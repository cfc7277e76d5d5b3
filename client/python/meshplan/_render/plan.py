"""A plan in one screen."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from meshplan._render import arrangement
from meshplan._render.text import counted, duration, listed, literal, size
from meshplan.v1 import placement_pb2, plan_pb2, program_pb2

_OPTIMIZERS = {"adamw": "AdamW", "sgd": "SGD", "none": "no optimizer"}
_RECOMPUTED = {
    plan_pb2.KEEP_MODE_ALL: "nothing",
    plan_pb2.KEEP_MODE_MATMUL: "all but matmuls",
    plan_pb2.KEEP_MODE_ATTENTION: "all but attention",
    plan_pb2.KEEP_MODE_INPUT: "everything",
    plan_pb2.KEEP_MODE_SOME: "some matmuls",
}
_GATHERED = {
    program_pb2.GATHER_PER_PASS: "gathered twice",
    program_pb2.GATHER_PER_MICRO_BATCH: "gathered once",
    program_pb2.GATHER_PER_STEP: "gathered once a step",
}
_LEGEND = (
    "Split: devices work on parts of the batch (usually dim 0) or of a weight (tensor parallel).\n"
    "Sharded: devices store parts, and gather them for a micro-batch once, or twice (FSDP)."
)
_BAR_WIDTH = 12
_MAX_NAMES = 6
_LEVELS = "▁▂▃▄▅▆▇█"
_TIMELINE_WIDTH = 64
_MAX_OPERATIONS = 36


def render_plan(plan: plan_pb2.Plan) -> RenderableType:
    cluster, optimizer = plan.cluster, _OPTIMIZERS.get(plan.optimizer, plan.optimizer)
    kind = "Estimate" if plan.HasField("layout") and not plan.target else "Plan"
    title = (
        f"{kind} for {cluster.nodes * cluster.devices_per_node:,} x {cluster.device.name} "
        f"in {counted(cluster.nodes, 'node')}, with {optimizer}"
    )
    if plan.HasField("precision"):
        title += f", computing in {plan.precision.compute_dtype}"
    links = {"Inside a node": cluster.intra_node, "Between nodes": cluster.inter_node}
    warnings = [literal(f"Warning: {warning}", "yellow") for warning in plan.warnings]
    return Group(
        literal(title, "bold"),
        "",
        _headline(plan),
        "",
        *arrangement.render_comparison(plan),
        *arrangement.render_stages(plan),
        _blocks(plan),
        "",
        _breakdowns(plan),
        "",
        *_over_a_step(plan),
        *arrangement.render_runners_up(plan),
        *arrangement.render_settings(plan),
        *warnings,
        *(literal(f"Measured on {hardware}", "dim") for hardware in plan.measured_on),
        *(
            literal(f"{where}, by {link.measured_by}", "dim")
            for where, link in links.items()
            if link.measured_by
        ),
        literal(f"id {plan.id}", "dim"),
    )


def _headline(plan: plan_pb2.Plan) -> Table:
    table = Table.grid(Column(), Column(style="bold cyan"), Column(), padding=(0, 2))
    share = plan.peak_bytes / max(plan.memory_budget, 1)
    table.add_row("Step time", duration(plan.step_seconds), literal(_origins(plan)))
    memory = Text(f"on each device, {share:.0%} of the budget of {size(plan.memory_budget)}")
    if plan.over_budget:
        memory.append(": it does not fit", "bold red")
    elif plan.target:
        memory.append(": an estimate, not a promise")
    table.add_row("Peak memory", size(plan.peak_bytes), memory)
    sizes = [axis.size for axis in plan.mesh.axes]
    table.add_row("Mesh", " x ".join(map(str, sizes)), _links(sizes, plan.cluster.devices_per_node))
    if plan.stages:
        meshes = len({stage.mesh for stage in plan.stages})
        schedule = "interleaved 1F1B" if len(plan.stages) > meshes else "1F1B"
        table.add_row(
            "Pipeline", f"{len(plan.stages)} stages", f"on {meshes} such meshes, {schedule}"
        )
    if plan.micro_batches > 1:
        table.add_row("Accumulates", f"{plan.micro_batches:,}", "micro-batches in a step")
    if plan.HasField("layout"):
        table.add_row(
            "Layout",
            literal(plan.target or "given"),
            literal(arrangement.describe_layout(plan.layout)),
        )
    else:
        table.add_row("Gap", f"{plan.gap:.1%}", "above the search's lower bound for this mesh")
    if plan.host_bytes:
        table.add_row("Offloaded", size(plan.host_bytes), "from each device to its host")
    return table


def _over_a_step(plan: plan_pb2.Plan) -> list[RenderableType]:
    """The timeline as a line of bars, and the sequence if a region spans several segments."""
    table = Table.grid(Column(width=11, style="bold"), Column(), padding=(0, 2))
    if peaks := [period.peak_bytes for period in plan.timeline]:
        width = min(len(peaks), _TIMELINE_WIDTH)
        cells = (
            peaks[i * len(peaks) // width : (i + 1) * len(peaks) // width] for i in range(width)
        )
        levels = (math.ceil(max(cell) / max(*peaks, 1) * len(_LEVELS)) for cell in cells)
        bars = "".join(_LEVELS[max(level - 1, 0)] for level in levels)
        table.add_row("Memory", Text.assemble((bars, "cyan"), ("  over a step", "dim")))
    operations = plan.sequence.split()
    has_long_region = any(operation.startswith(("Fn_", "F_")) for operation in operations)
    if has_long_region and not plan.HasField("layout"):  # A layout has said what it recomputes.
        rest = len(operations) - _MAX_OPERATIONS
        shown = " ".join(operations[:_MAX_OPERATIONS]) + (f" and {rest} more" if rest > 0 else "")
        table.add_row("Sequence", literal(shown))
    return [table, ""] if table.rows else []


def _origins(plan: plan_pb2.Plan) -> str:
    time = plan.step_by_origin
    if not (time.measured_seconds or time.scaled_seconds):
        return "estimated, with no measurements"
    parts = {
        "measured": time.measured_seconds,
        "scaled from measurements": time.scaled_seconds,
        "estimated": time.estimated_seconds,
    }
    total = sum(parts.values())
    return ", ".join(f"{value / total:.0%} {word}" for word, value in parts.items() if value)


def _links(sizes: Sequence[int], devices_per_node: int) -> str:
    def crosses_nodes(axis: int) -> bool:
        span = math.prod(sizes[axis:])  # A group lies in one run of this many ranks.
        return devices_per_node % span != 0

    return ", ".join(
        f"axis {axis} {'crosses nodes' if crosses_nodes(axis) else 'stays inside a node'}"
        for axis, count in enumerate(sizes)
        if count > 1
    )


def _blocks(plan: plan_pb2.Plan) -> Group:
    def heading(name: Text, split: Text, recomputed: Text) -> Table:
        table = Table.grid(Column(ratio=1), Column(ratio=1), Column(width=17), padding=(0, 2))
        table.expand = True
        table.add_row(name, split, recomputed)
        return table

    titles = ("Block", "Its input is split on", "Recomputes")
    parts: list[RenderableType] = [heading(*(literal(title, "bold") for title in titles))]
    for block in plan.blocks:
        name = f"{block.name or '(model)'}{f'  x{block.count}' if block.count > 1 else ''}"
        split = (_splits(block.input_spec) or "nothing") if block.input_spec else "-"
        recomputed = _RECOMPUTED.get(block.keep, "?")
        parts.append(heading(literal(name, "cyan"), literal(split), literal(recomputed)))
        details = Table.grid(Column(width=11, style="dim"), Column(), padding=(0, 2))
        for label, lines in (
            ("parameters", _parameters(block)),
            ("collectives", _traffic(block)),
            ("activations", _activations(block)),
        ):
            if lines:
                details.add_row(label, Group(*map(literal, lines)))
        parts.append(Padding.indent(details, 2))
    if any(axis.size > 1 for axis in plan.mesh.axes):
        parts += ["", Text(_LEGEND, "dim")]
    return Group(*parts)


def _parameters(block: plan_pb2.Block) -> list[str]:
    # Parameters of different ranks have different specs, but may read the same.
    names: dict[str, list[str]] = {}
    for layout in block.parameters:
        names.setdefault(_layout(layout), []).extend(layout.names)
    return [f"{_names(some)}: {text}" if len(names) > 1 else text for text, some in names.items()]


def _activations(block: plan_pb2.Block) -> list[str]:
    lines = []
    if block.keep == plan_pb2.KEEP_MODE_SOME:
        lines.append(f"recomputes {_names(block.recomputed)}")
    if block.reruns > 1:
        lines.append(f"runs again up to {block.reruns} times")
    return lines + ["wait in host memory"] * block.offloads


def _traffic(block: plan_pb2.Block) -> list[str]:
    by_axis: dict[int, list[str]] = {}
    for collective in block.collectives:
        kind = placement_pb2.CollectiveKind.Name(collective.kind).removeprefix("COLLECTIVE_KIND_")
        noun = kind.lower().replace("_", "-")
        by_axis.setdefault(collective.axis, []).append(counted(collective.count, noun))
    return [f"{listed(kinds)} on axis {axis}" for axis, kinds in sorted(by_axis.items())]


def _names(names: Sequence[str]) -> str:
    short = [name.removesuffix(".weight") for name in names]
    if len(short) <= _MAX_NAMES:
        return ", ".join(short)
    return f"{', '.join(short[: _MAX_NAMES - 1])} and {len(short) - _MAX_NAMES + 1} more"


def _layout(layout: plan_pb2.ParameterLayout) -> str:
    parts = []
    if splits := _splits(layout.sharding_spec):
        parts.append(f"split on {splits}")
    if layout.shard_axes:
        gathered = _GATHERED.get(layout.gather, "gathered")
        parts.append(f"sharded over {_axes(layout.shard_axes)}, {gathered}")
    if layout.replicate_axes:
        parts.append(f"copied along {_axes(layout.replicate_axes)}")
    return "; ".join(parts) or "whole on every device"


def _splits(spec: str) -> str:
    """A spec such as "S0RS1+P2" in words. Empty if the tensor is whole."""
    dims, _, partial = spec.partition("+P")
    parts = [
        f"dim {dim} over {_axes(letters[1:])}"
        for dim, letters in enumerate(re.findall(r"R|S\d+", dims))
        if letters != "R"
    ]
    return ", ".join(parts + ([f"terms over {_axes(partial)}"] if partial else []))


def _axes(axes: Sequence[int] | str) -> str:
    return f"{'axis' if len(axes) == 1 else 'axes'} {listed([str(axis) for axis in axes])}"


def _breakdowns(plan: plan_pb2.Plan) -> Columns:
    memory, time = plan.peak_by_kind, plan.step_by_kind
    bytes_by_kind = {
        "parameters": memory.parameter_bytes,
        "gradients": memory.gradient_bytes,
        "optimizer": memory.optimizer_bytes,
        "activations": memory.activation_bytes,
        "gathered copies": memory.gathered_bytes,
        "batch and buffers": memory.input_bytes,
    }
    if memory.workspace_bytes:
        bytes_by_kind["kernel workspace"] = memory.workspace_bytes
    seconds_by_kind = {
        "computation": time.compute_seconds,
        "recomputation": time.recompute_seconds,
        "activation traffic": time.collective_seconds,
        "parameter traffic": time.parameter_traffic_seconds,
        "optimizer": time.optimizer_seconds,
    }
    if time.offload_seconds:
        seconds_by_kind["offload"] = time.offload_seconds
    if time.pipeline_seconds:
        seconds_by_kind["pipeline waits"] = time.pipeline_seconds
    memory_title = f"Memory at the peak, {size(plan.peak_bytes)} of {size(plan.memory_budget)}"
    time_title = f"Time of a step, {duration(plan.step_seconds)}"
    # Side by side, or one below the other in a narrow terminal.
    return Columns(
        [_bars(memory_title, bytes_by_kind, size), _bars(time_title, seconds_by_kind, duration)],
        padding=(1, 3),
    )


def _bars(title: str, parts: Mapping[str, float], unit: Callable[[Any], str]) -> Group:
    table = Table.grid(
        Column(), Column(justify="right"), Column(justify="right", style="dim"), padding=(0, 2)
    )
    table.add_column(width=_BAR_WIDTH, style="cyan")
    total = sum(parts.values()) or 1
    for name, value in parts.items():
        cells, half = divmod(round(value / total * _BAR_WIDTH * 2), 2)
        table.add_row(name, unit(value), f"{value / total:.0%}", "━" * cells + "╸" * half)
    return Group(literal(title, "bold"), table)
