"""How a plan divides the cluster, and how that compares with other ways."""

from collections.abc import Iterable, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table

from meshplan import _settings
from meshplan._render.text import duration, literal, size
from meshplan.v1 import layout_pb2, plan_pb2, planner_pb2

_MAX_STAGES = 8
_BAR_WIDTH = 24


def describe_layout(layout: layout_pb2.StandardLayout) -> str:
    """As the command line takes it, without what is as by default."""
    defaults = {"zero": 0, "micro_batch": 0, "recompute": "none", "attention": "pytorch"}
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


def mesh_of(plan: plan_pb2.Plan) -> str:
    meshes = len({stage.mesh for stage in plan.stages}) or 1
    return describe_mesh((axis.size for axis in plan.mesh.axes), meshes, len(plan.stages) // meshes)


def render_stages(plan: plan_pb2.Plan) -> list[RenderableType]:
    if not plan.stages:
        return []
    table = _table("Stage", "Mesh", "<From", "<To", "Forward", "Backward", "Peak memory")
    count, half = len(plan.stages), _MAX_STAGES // 2
    for index, stage in enumerate(plan.stages):
        if index < half or index >= count - half or count <= _MAX_STAGES + 1:
            table.add_row(
                str(index),
                str(stage.mesh),
                literal(stage.first_module or "(model)"),
                literal(stage.last_module or "(model)"),
                duration(stage.forward_seconds),
                duration(stage.backward_seconds),
                size(stage.peak_bytes),
            )
        elif index == half:
            table.add_row("", "", f"{count - _MAX_STAGES} more", style="dim")
    return [table, ""]


def render_runners_up(plan: plan_pb2.Plan) -> list[RenderableType]:
    if not plan.runners_up:
        return []
    table = _table("<Runner-up", "Micro-batches", "Step time", "<Why it lost")
    for other in plan.runners_up:
        table.add_row(
            describe_mesh(other.mesh, other.meshes, other.interleave),
            str(other.micro_batches),
            duration(other.step_seconds) if other.step_seconds else "-",
            literal(other.reason),
        )
    return [table, ""]


def render_comparison(plan: plan_pb2.Plan) -> list[RenderableType]:
    """Of a plan with a layout: what is lost against the free plan, and what would gain most."""
    table = Table.grid(Column(width=11, style="bold"), Column(), padding=(0, 2))
    if plan.HasField("free_step_seconds"):
        table.add_row("Free plan", _against(plan.free_step_seconds, plan.step_seconds))
    if plan.HasField("advice"):
        advice = plan.advice
        result = f"{_against(advice.step_seconds, plan.step_seconds)}, in {size(advice.peak_bytes)}"
        table.add_row("Best change", literal(f"{advice.change}: {result}"))
    return [table, ""] if table.rows else []


def render_settings(plan: plan_pb2.Plan) -> list[RenderableType]:
    if not plan.target or not plan.HasField("program"):
        return []
    settings = _settings.settings(plan)
    lines = [*settings["text"].splitlines(), *settings["notes"]]
    title = literal(f"Settings for {plan.target} {settings['version']}", "bold")
    return [title, Padding.indent(Group(*map(literal, lines)), 2), ""]


def render_fit(rows: Sequence[planner_pb2.FitRow]) -> Table:
    table = _table("Devices", "Nodes", "Step time", "Peak memory", "Efficiency", "<Plan", "<")
    least = min(row.devices * row.step_seconds for row in rows)
    for row in rows:
        efficiency = least / (row.devices * row.step_seconds) if row.step_seconds else 1
        table.add_row(
            f"{row.devices:,}",
            f"{row.nodes:,}",
            duration(row.step_seconds),
            size(row.peak_bytes),
            f"{efficiency:.0%}",
            literal(row.plan_id[:12]),
            literal("━" * round(efficiency * _BAR_WIDTH), "cyan"),
        )
    return table


def _against(seconds: float, own_seconds: float) -> str:
    change = seconds / own_seconds - 1 if own_seconds else 0
    return f"{duration(seconds)} a step, {abs(change):.1%} {'more' if change > 0 else 'less'}"


def _table(*titles: str) -> Table:
    """Columns are set to the right, but for those whose title starts with "<"."""
    columns = (
        Column(title.removeprefix("<"), justify="left" if title.startswith("<") else "right")
        for title in titles
    )
    return Table(*columns, box=None, pad_edge=False)
