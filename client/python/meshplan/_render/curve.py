"""Renders the plans of one model for several budgets, as a table of time against memory."""

from collections.abc import Sequence

from rich.table import Table

from meshplan._render.facts import RATE_HEADERS, mesh_of, rates
from meshplan._render.text import bar, duration, size, table
from meshplan.v1 import plan_pb2


def render_curve(plans: Sequence[plan_pb2.Plan]) -> Table:
    grid = table(
        "Peak memory",
        "Step time",
        *RATE_HEADERS,
        "Slower by",
        "Recomputation",
        "Offloaded",
        "Mesh",
        "<",
    )
    times = [plan.step_seconds or 1 for plan in plans]
    for plan, seconds in zip(plans, times, strict=True):
        grid.add_row(
            size(plan.peak_bytes),
            duration(plan.step_seconds),
            *rates(plan),
            f"{seconds / min(times) - 1:.1%}",
            duration(plan.step_by_kind.recompute_seconds),
            size(plan.host_bytes),
            mesh_of(plan),
            bar(seconds / max(times)),
        )
    return grid
