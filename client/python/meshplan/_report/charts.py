"""The report's charts, each as the JSON of a Plotly figure."""

import html
import itertools
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

from meshplan._render import facts
from meshplan._render.text import (
    counted,
    duration,
    duration_unit,
    long_duration,
    money,
    printable,
    size,
    size_unit,
)
from meshplan._report.activities import describe_pass, is_repeated
from meshplan._report.colours import (
    ALARM,
    BLUE,
    GRID,
    INK,
    MEMORY_COLOURS,
    MUTED,
    ORANGE,
    PASS_COLOURS,
    TEAL,
)
from meshplan.v1 import plan_pb2, planner_pb2

Chart = dict[str, Any]
Plans = Sequence[plan_pb2.Plan]

# A budget this many times the peak would flatten a chart, so it is left off the scale.
_FAR_BUDGET = 4
# So would the plans for the very smallest budgets, if they are this many times as slow.
_FAR_SLOWER = 2.5


def memory_over_a_step(plan: plan_pb2.Plan) -> Chart:
    periods = plan.timeline
    kinds = [facts.memory_by_kind(period.peak_by_kind) for period in periods]
    peak = max(period.peak_bytes for period in periods)
    unit, scale = size_unit(peak)
    figure = _figure(360, hovermode="x")
    for kind, colour in MEMORY_COLOURS.items():
        if any(heights := [each.get(kind, 0) / scale for each in kinds]):
            figure.add_scatter(
                name=kind,
                y=[*heights, heights[-1]],
                stackgroup="memory",
                fillcolor=colour,
                line={"width": 0, "shape": "hv"},
                hoverinfo="skip",
            )
    labels = [
        _lines(
            f"{facts.pass_of(period)} {period.module}",
            f"{size(period.peak_bytes)} at most, for {duration(period.seconds)}",
            *(f"{kind}: {size(count)}" for kind, count in each.items() if count),
        )
        for period, each in zip(periods, kinds, strict=True)
    ]
    heights = [period.peak_bytes / scale for period in periods]
    figure.add_scatter(
        x0=0.5, y=heights, mode="none", hovertext=labels, hoverinfo="text", showlegend=False
    )
    top = _mark_budget(figure, "y", plan.memory_budget, peak, scale)
    if plan.reserved_bytes:
        top = max(top, plan.reserved_bytes)
        figure.add_scatter(
            name=f"reserved by the allocator, {size(plan.reserved_bytes)}",
            x=[0, len(periods)],
            y=[plan.reserved_bytes / scale] * 2,
            mode="lines",
            line={"color": MUTED, "dash": "dot", "width": 1.5},
            hoverinfo="skip",
        )
    highest = heights.index(max(heights))
    place = highest / len(periods)
    figure.add_annotation(
        x=highest + 0.5,
        y=peak / scale,
        text=f"peak {size(peak)}",
        ax=-50 if place > 0.7 else 50,  # The budget's label is at the left.
        bgcolor="white",
        ay=-26,
        arrowhead=0,
        arrowwidth=1,
        arrowcolor=INK,
        font_color=INK,
    )
    _mark_passes(figure, [*map(facts.pass_of, periods)])
    figure.update_yaxes(title_text=f"{unit} on one device", range=[0, 1.17 * top / scale])
    return dict(figure.to_plotly_json())


def pipeline(plan: plan_pb2.Plan, passes: Sequence[plan_pb2.Activity]) -> Chart:
    meshes = facts.meshes(plan)
    unit, scale = duration_unit(max(each.end_seconds for each in passes))
    figure = _figure(110 + min(36 * meshes, 420), barmode="overlay", bargap=0.18)
    is_sparse = len(passes) <= 100 * meshes
    for name, colour in PASS_COLOURS.items():
        if not (drawn := [each for each in passes if facts.pass_of(each) == name]):
            continue
        figure.add_bar(
            name=name,
            orientation="h",
            y=[each.mesh for each in drawn],
            base=[each.start_seconds / scale for each in drawn],
            x=[(each.end_seconds - each.start_seconds) / scale for each in drawn],
            marker={
                "color": colour,
                "opacity": [1 - 0.3 * (each.stage // meshes % 2) for each in drawn],
                "line": {"color": "white", "width": 1 if is_sparse else 0},
            },
            text=[x.micro_batch for x in drawn] if is_sparse and is_repeated(drawn[0]) else None,
            textposition="inside",
            insidetextanchor="middle",
            textangle=0,
            textfont={"color": "white", "size": 11},
            hovertext=[*map(describe_pass, drawn)],
            hoverinfo="text",
        )
    figure.update_layout(uniformtext={"minsize": 9, "mode": "hide"})
    figure.update_xaxes(title_text=f"time in a step, {unit}", rangemode="tozero")
    figure.update_yaxes(
        title_text="mesh", autorange="reversed", dtick=-(-meshes // 16), showgrid=False
    )
    return dict(figure.to_plotly_json())


def time_against_memory(plans: Plans, curve: Plans) -> Chart | None:
    """A lone plan is shown among its alternatives, if it has any, and two beside each other."""
    plan = plans[0]
    others = [each for each in plan.runners_up if each.step_seconds and len(plans) == 1]
    advice = [plan.advice] if plan.HasField("advice") and len(plans) == 1 else []
    points: list[Any] = [*plans, *curve, *others, *advice]
    if len(points) == 1:
        return None
    peak, slowest = max(p.peak_bytes for p in points), max(p.step_seconds for p in points)
    slowest = min(slowest, _FAR_SLOWER * max(each.step_seconds for each in plans))
    (x_unit, x_scale), (y_unit, y_scale) = size_unit(peak), duration_unit(slowest)
    figure = _figure(340, showlegend=True)

    def add(name: str, some: Sequence[Any], labels: Sequence[str], **style: Any) -> None:
        costs = (f"{duration(each.step_seconds)} in {size(each.peak_bytes)}" for each in some)
        figure.add_scatter(
            name=name,
            x=[each.peak_bytes / x_scale for each in some],
            y=[each.step_seconds / y_scale for each in some],
            hovertext=[*map(_lines, labels, costs)],
            hoverinfo="text",
            **{"mode": "markers"} | style,
        )

    if curve:
        style = {"mode": "lines+markers", "line_color": TEAL, "marker_size": 7}
        add("best within other budgets", curve, [*map(_arrangement, curve)], **style)
    for name, fits, symbol in (("runners-up", True, "circle"), ("do not fit", False, "x")):
        if some := [each for each in others if each.fits == fits]:
            meshes = (facts.describe_mesh(x.mesh, x.meshes, x.interleave) for x in some)
            labels = [f"{a}: {x.reason}" for a, x in zip(meshes, some, strict=True)]
            colour = "#98a2b3" if fits else ALARM
            add(name, some, labels, marker={"color": colour, "size": 10, "symbol": symbol})
    if advice:
        add("best change", advice, [plan.advice.change], marker={"color": ORANGE, "size": 11})
    names = ["this plan"] if len(plans) == 1 else ["A", "B"]
    for each, name, colour in zip(plans, names, (BLUE, ORANGE), strict=False):
        marker = {"color": colour, "size": 15, "symbol": "diamond"}
        add(name, [each], [_arrangement(each)], marker=marker)
    if all(each.memory_budget == plan.memory_budget for each in plans):
        peak = _mark_budget(figure, "x", plan.memory_budget, peak, x_scale)
    smallest, fastest = min(p.peak_bytes for p in points), min(p.step_seconds for p in points)
    figure.update_xaxes(title_text=f"peak memory, {x_unit}", range=_around(smallest, peak, x_scale))
    figure.update_yaxes(title_text=f"step time, {y_unit}", range=_around(fastest, slowest, y_scale))
    return dict(figure.to_plotly_json())


def against_length(plans: Plans) -> Chart:
    """Step time on the left axis, and peak memory on the right."""
    figure = _figure(340, showlegend=True)
    times, peaks = [x.step_seconds for x in plans], [x.peak_bytes for x in plans]
    costs = (f"{duration(x.step_seconds)} in {size(x.peak_bytes)}" for x in plans)
    labels = [*map(_lines, map(_arrangement, plans), costs)]
    for name, values, (unit, scale), colour, side in (
        ("step time", times, duration_unit(max(times)), BLUE, ""),
        ("peak memory", peaks, size_unit(max(peaks)), ORANGE, "2"),
    ):
        figure.add_scatter(
            name=name,
            x=[f"{plan.seq:,}" for plan in plans],
            y=[value / scale for value in values],
            yaxis=f"y{side}",
            line_color=colour,
            hovertext=labels,
            hoverinfo="text",
        )
        figure.update_layout({f"yaxis{side}": {"title": f"{name}, {unit}", "rangemode": "tozero"}})
    right = {"overlaying": "y", "side": "right", "showgrid": False, "automargin": True}
    figure.update_layout(yaxis2=right, xaxis={"title": "length", "type": "category"})
    return dict(figure.to_plotly_json())


def cost_against_time(rows: Sequence[planner_pb2.ChoiceRow], deadline: float | None) -> Chart:
    slowest = max(row.seconds for row in rows)
    unit, scale = ("h", 3600) if slowest >= 7200 else duration_unit(slowest)
    figure = _figure(380, showlegend=True)
    for offer in sorted({row.offer for row in rows}):
        own = [row for row in rows if row.offer == offer]
        figure.add_scatter(
            name=_lines(own[0].cluster.rpartition(":")[0]),
            x=[row.seconds / scale for row in own],
            y=[row.cost for row in own],
            mode="markers+text",
            marker_size=11,
            text=[counted(row.nodes, "node") for row in own],
            textposition="top right",
            cliponaxis=False,
            hovertext=[_lines(x.cluster, long_duration(x.seconds), money(x.cost)) for x in own],
            hoverinfo="text",
        )
    if deadline is not None and deadline < _FAR_SLOWER * slowest:
        line, slowest = {"color": ALARM, "dash": "dash", "width": 1.5}, deadline
        figure.add_vline(deadline / scale, line=line, annotation_text="deadline")
    figure.update_xaxes(title_text=f"time of the job, {unit}", range=[0, 1.2 * slowest / scale])
    figure.update_yaxes(title_text="cost", range=[0, 1.15 * max(row.cost for row in rows)])
    return dict(figure.to_plotly_json())


def _around(least: float, most: float, scale: float) -> list[float]:
    """With margins that are wide enough for near points to look near."""
    margin = 0.08 * (most - least) + 0.04 * most
    return [max(least - margin, 0) / scale, (most + margin) / scale]


def _mark_budget(figure: go.Figure, axis: str, budget: int, peak: int, scale: float) -> int:
    """Returns the bytes up to which the axis must reach."""
    label = {"text": f"budget {size(budget)}", "font_color": ALARM, "showarrow": False}
    if budget > _FAR_BUDGET * peak:
        label["text"] = f"{label['text']}, off the scale"
        figure.add_annotation(label, xref="paper", yref="paper", x=0.005, y=1)
        return peak
    line, at = {"color": ALARM, "dash": "dash", "width": 1.5}, budget / scale
    if axis == "y":
        figure.add_hline(at, line=line)
        figure.add_annotation(label, xref="paper", x=0.005, y=at, yanchor="bottom", bgcolor="white")
    else:
        figure.add_vline(at, line=line)
        figure.add_annotation(label, yref="paper", x=at, y=0.98, xanchor="left", xshift=4)
    return max(budget, peak)


def _mark_passes(figure: go.Figure, passes: Sequence[str]) -> None:
    ticks, start = {}, 0
    for kind, run in itertools.groupby(passes):
        end = start + len(list(run))
        if kind != "prologue":
            ticks[(start + end) / 2] = kind
        if len(ticks) > 1:
            figure.add_vline(start, line={"color": "white", "width": 1})
        start = end
    figure.update_xaxes(
        tickvals=[*ticks], ticktext=[*ticks.values()], range=[0, start], showgrid=False
    )


def _arrangement(plan: plan_pb2.Plan) -> str:
    return f"{facts.mesh_of(plan)}, in {counted(plan.micro_batches or 1, 'part')} of the batch"


def _lines(*lines: str) -> str:
    """Plotly reads some tags in a label, so users' names must not look like any."""
    return "<br>".join(html.escape(printable(line), quote=False) for line in lines)


def _figure(height: int, **layout: Any) -> go.Figure:
    axis = {"gridcolor": GRID, "zeroline": False, "automargin": True, "ticklabelstandoff": 6}
    axis["title"] = {"standoff": 10, "font_size": 13}
    return go.Figure(
        layout={
            "template": {},
            "height": height,
            "margin": {"l": 4, "r": 8, "t": 8, "b": 4},
            "font": {"family": "system-ui, sans-serif", "size": 13, "color": MUTED},
            "legend": {"orientation": "h", "y": 1, "yanchor": "bottom", "traceorder": "normal"},
            "hoverlabel": {"bgcolor": INK, "font_color": "white", "align": "left"},
            "xaxis": axis,
            "yaxis": axis,
            **layout,
        }
    )
