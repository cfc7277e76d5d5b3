"""Plans of one model, as time against memory."""

from collections.abc import Sequence

from rich.table import Column, Table

from meshplan._render.facts import mesh_of
from meshplan._render.text import duration, size
from meshplan.v1 import plan_pb2

_BAR_WIDTH = 24


def render_curve(plans: Sequence[plan_pb2.Plan]) -> Table:
    titles = ("Peak memory", "Step time", "Slower by", "Recomputation", "Offloaded", "Mesh")
    columns = (Column(title, justify="right") for title in titles)
    table = Table(*columns, Column(style="cyan"), box=None, pad_edge=False)
    times = [plan.step_seconds or 1 for plan in plans]
    for plan, seconds in zip(plans, times, strict=True):
        table.add_row(
            size(plan.peak_bytes),
            duration(plan.step_seconds),
            f"{seconds / min(times) - 1:.1%}",
            duration(plan.step_by_kind.recompute_seconds),
            size(plan.host_bytes),
            mesh_of(plan),
            "━" * round(seconds / max(times) * _BAR_WIDTH),
        )
    return table
