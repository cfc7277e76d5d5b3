"""Renders a plan as the summary that `meshplan plan` and `print(plan)` show."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from meshplan._render import arrangement, facts
from meshplan._render.blocks import LEGEND, describe_block
from meshplan._render.text import duration, literal, size
from meshplan.v1 import plan_pb2

_BAR_WIDTH = 12
_LEVELS = "▁▂▃▄▅▆▇█"
_TIMELINE_WIDTH = 64
_MAX_OPERATIONS = 36


def render_plan(plan: plan_pb2.Plan) -> RenderableType:
    return Group(
        literal(facts.title(plan), "bold"),
        "",
        _headline(plan),
        "",
        *_alternatives(plan),
        *arrangement.render_stages(plan),
        _blocks(plan),
        "",
        _breakdowns(plan),
        "",
        *_over_a_step(plan),
        *arrangement.render_runners_up(plan),
        *arrangement.render_settings(plan),
        *(literal(f"Warning: {warning}", "yellow") for warning in plan.warnings),
        *(literal(line, "dim") for line in facts.provenance(plan)),
    )


def _headline(plan: plan_pb2.Plan) -> Table:
    table = Table.grid(Column(), Column(style="bold cyan"), Column(), padding=(0, 2))
    for fact in facts.headline(plan):
        note = literal(fact.note)
        if fact.alarm:
            note.append(f": {fact.alarm}", "bold red")
        table.add_row(fact.label, literal(fact.value), note)
    return table


def _alternatives(plan: plan_pb2.Plan) -> list[RenderableType]:
    table = Table.grid(Column(width=11, style="bold"), Column(), padding=(0, 2))
    for fact in facts.alternatives(plan):
        table.add_row(fact.label, literal(fact.value))
    return [table, ""] if table.rows else []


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


def _blocks(plan: plan_pb2.Plan) -> Group:
    def heading(name: Text, split: Text, recomputed: Text) -> Table:
        table = Table.grid(Column(ratio=1), Column(ratio=1), Column(width=17), padding=(0, 2))
        table.expand = True
        table.add_row(name, split, recomputed)
        return table

    titles = ("Block", "Its input is split on", "Recomputes")
    parts: list[RenderableType] = [heading(*(literal(title, "bold") for title in titles))]
    for block in map(describe_block, plan.blocks):
        parts.append(
            heading(literal(block.name, "cyan"), literal(block.split), literal(block.recomputed))
        )
        details = Table.grid(Column(width=11, style="dim"), Column(), padding=(0, 2))
        for label in ("parameters", "collectives", "activations"):
            if lines := getattr(block, label):
                details.add_row(label, Group(*map(literal, lines)))
        parts.append(Padding.indent(details, 2))
    if any(axis.size > 1 for axis in plan.mesh.axes):
        parts += ["", Text(LEGEND, "dim")]
    return Group(*parts)


def _breakdowns(plan: plan_pb2.Plan) -> Columns:
    memory_title = f"Memory at the peak, {size(plan.peak_bytes)} of {size(plan.memory_budget)}"
    time_title = f"Time of a step, {duration(plan.step_seconds)}"
    memory = _bars(memory_title, facts.memory_by_kind(plan.peak_by_kind), size)
    time = _bars(time_title, facts.time_by_kind(plan.step_by_kind), duration)
    return Columns([memory, time], padding=(1, 3))  # One below the other in a narrow terminal.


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
