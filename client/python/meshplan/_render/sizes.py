"""Renders the tables of `meshplan fit` and `meshplan choose`, with a row for a size of cluster."""

from collections.abc import Sequence

from rich.table import Table

from meshplan._render.facts import RATE_HEADERS, rates
from meshplan._render.text import bar, duration, literal, long_duration, money, size, table
from meshplan.v1 import planner_pb2


def render_fit(rows: Sequence[planner_pb2.FitRow]) -> Table:
    grid = table(
        "Devices", "Nodes", "Step time", *RATE_HEADERS, "Peak memory", "Efficiency", "<Plan", "<"
    )
    least = min(row.devices * row.step_seconds for row in rows)
    for row in rows:
        efficiency = least / (row.devices * row.step_seconds) if row.step_seconds else 1
        grid.add_row(
            f"{row.devices:,}",
            f"{row.nodes:,}",
            duration(row.step_seconds),
            *rates(row),
            size(row.peak_bytes),
            f"{efficiency:.0%}",
            literal(row.plan_id[:12]),
            bar(efficiency),
        )
    return grid


def render_choice_rows(rows: Sequence[planner_pb2.ChoiceRow]) -> Table:
    grid = table("<Cluster", "Predicted time", "Cost", "Dearer by", "<Plan", "<")
    for row in rows:
        grid.add_row(
            literal(row.cluster),
            long_duration(row.seconds),
            money(row.cost),
            f"{row.cost / rows[0].cost - 1:.1%}",
            literal(row.plan_id[:12]),
            bar(row.seconds / rows[0].seconds),
        )
    return grid
