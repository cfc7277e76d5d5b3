"""Renders a plan's pipeline stages, runners-up and settings."""

from rich.console import Group, RenderableType
from rich.padding import Padding

from meshplan._render.facts import RATE_HEADERS, describe_runner_up, rates
from meshplan._render.settings import stack_settings
from meshplan._render.text import duration, literal, size, table
from meshplan.v1 import plan_pb2

_MAX_STAGES = 8


def render_stages(plan: plan_pb2.Plan) -> list[RenderableType]:
    if not plan.stages:
        return []
    grid = table("Stage", "Mesh", "<From", "<To", "Forward", "Backward", "Peak memory")
    count, half = len(plan.stages), _MAX_STAGES // 2
    for index, stage in enumerate(plan.stages):
        if index < half or index >= count - half or count <= _MAX_STAGES + 1:
            grid.add_row(
                str(index),
                str(stage.mesh),
                literal(stage.first_module or "(model)"),
                literal(stage.last_module or "(model)"),
                duration(stage.forward_seconds),
                duration(stage.backward_seconds),
                size(stage.peak_bytes),
            )
        elif index == half:
            grid.add_row("", "", f"{count - _MAX_STAGES} more", style="dim")
    return [grid, ""]


def render_runners_up(plan: plan_pb2.Plan) -> list[RenderableType]:
    if not plan.runners_up:
        return []
    grid = table("<Runner-up", "Micro-batches", "Step time", *RATE_HEADERS, "<Why it lost")
    for other in plan.runners_up:
        grid.add_row(
            describe_runner_up(other),
            str(other.micro_batches),
            duration(other.step_seconds) if other.step_seconds else "-",
            *rates(plan, other.step_seconds),
            literal(other.reason),
        )
    return [grid, ""]


def render_settings(plan: plan_pb2.Plan) -> list[RenderableType]:
    if not plan.target or not plan.HasField("program"):
        return []
    settings = stack_settings(plan)
    lines = [*settings["text"].splitlines(), *settings["notes"]]
    title = literal(f"Settings for {plan.target} {settings['version']}", "bold")
    return [title, Padding.indent(Group(*map(literal, lines)), 2), ""]
