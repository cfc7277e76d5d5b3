"""Renders the plans of one model for several budgets or lengths, as tables."""

from collections.abc import Mapping, Sequence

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


def render_lengths(plans: Mapping[int, plan_pb2.Plan | int]) -> Table:
    """A number stands for a length that does not fit, and is the budget that it needs."""
    grid = table("Length", "Peak memory", "Step time", *RATE_HEADERS, "Mesh")
    for length, plan in plans.items():
        if isinstance(plan, int):
            grid.add_row(f"{length:,}", f"needs {size(plan)}", "does not fit")
        else:
            costs = size(plan.peak_bytes), duration(plan.step_seconds), *rates(plan)
            grid.add_row(f"{length:,}", *costs, mesh_of(plan))
    return grid
