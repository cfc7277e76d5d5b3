"""Renders a server's stored plans for `meshplan plans`, with their predictions beside real runs."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.table import Table

from meshplan._render.facts import RUN_HEADERS, cluster_of, mesh_of, rates, run_cells
from meshplan._render.text import duration, literal, size
from meshplan.v1 import catalog_pb2, plan_pb2


def render_listing(plans: Sequence[catalog_pb2.StoredPlan], has_more: bool) -> RenderableType:
    if not plans:
        return literal("No stored plan matches.")
    table = _table("Id", "Stored, UTC", "Cluster", "Mesh", "Predicted", "Last run", "Labels")
    for stored in plans:
        plan, info = stored.plan, stored.info
        cells = (
            plan.id[:12],
            f"{info.create_time.ToDatetime():%Y-%m-%d %H:%M}",
            cluster_of(plan),
            mesh_of(plan).replace(" x ", "x"),
            f"{duration(plan.step_seconds)}, {size(plan.peak_bytes)}",
            _in_short(info.runs[-1]) if info.runs else "",
            _labels(info),
        )
        table.add_row(*map(literal, cells))
        rate, mfu = rates(plan)
        if plan.tokens_per_second:
            table.add_row(*[""] * 4, f"{rate} tokens/s", style="dim")
        if plan.mfu:
            table.add_row(*[""] * 4, f"{mfu} MFU", style="dim")
    return Group(table, literal("There are more: raise --limit.")) if has_more else table


def render_info(plan: plan_pb2.Plan, info: catalog_pb2.PlanInfo) -> RenderableType:
    parts: list[RenderableType] = []
    if info.labels:
        parts += ["", literal(f"Labels: {_labels(info)}")]
    if info.runs:
        table = _table(*RUN_HEADERS)
        for run in info.runs:
            table.add_row(*map(literal, run_cells(plan, run)))
        parts += ["", table]
    return Group(*parts)


def _table(*headers: str) -> Table:
    table = Table(*headers, box=None, pad_edge=False)
    table.columns[0].min_width = 12
    return table


def _labels(info: catalog_pb2.PlanInfo) -> str:
    return " ".join(f"{label.name}={label.value}" for label in info.labels)


def _in_short(run: catalog_pb2.Run) -> str:
    if run.out_of_memory:
        return "out of memory"
    parts = (
        run.step_seconds and duration(run.step_seconds),
        run.peak_bytes and size(run.peak_bytes),
    )
    return ", ".join(part for part in parts if isinstance(part, str))
