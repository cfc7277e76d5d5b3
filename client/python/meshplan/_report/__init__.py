"""A plan, or two and their differences, as one HTML file that needs no network."""

import base64
import hashlib
import math
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any, NamedTuple

import jinja2
import plotly.offline
from google.protobuf.message import Message
from markupsafe import Markup

from meshplan._errors import InvalidRequest, require, within
from meshplan._formats import actions
from meshplan._render import blocks, facts, text
from meshplan._render.settings import stack_settings
from meshplan._report import activities, bars, charts, differences, mesh, tree
from meshplan.v1 import catalog_pb2, plan_pb2, planner_pb2


class Subject(NamedTuple):
    source: str  # What the user calls it.
    plan: plan_pb2.Plan
    curve: Sequence[plan_pb2.Plan] = ()  # The best plans within other budgets.
    by_length: Sequence[plan_pb2.Plan] = ()  # Those for other lengths, each with its `seq`.
    runs: Sequence[catalog_pb2.Run] = ()


def render_report(first: Subject, second: Subject | None = None) -> str:
    """The plans must have passed `check_plan`."""
    parts = [_part(first, "A"), _part(second, "B")] if second else [_part(first, "")]
    comparison = second and _comparison(first.plan, second.plan)
    return _page("page.html", parts=parts, comparison=comparison, facts=facts, legend=blocks.LEGEND)


def render_choice(rows: Sequence[planner_pb2.ChoiceRow], deadline: float | None) -> str:
    return _page("choice.html", rows=rows, figure=charts.cost_against_time(rows, deadline))


def check_plan(plan: plan_pb2.Plan, source: str) -> None:
    """Refuses what no server writes and no chart could show."""
    if bad := next(_bad_numbers(plan), None):
        raise InvalidRequest(f"{source} is damaged: {bad} is negative or not finite")
    count, sizes = facts.meshes(plan), [axis.size for axis in plan.mesh.axes]
    devices = plan.cluster.nodes * plan.cluster.devices_per_node
    if not 0 < count * math.prod(sizes) <= devices:
        raise InvalidRequest(f"{source} is damaged: its meshes do not fit into its cluster")
    meshes = [stage.mesh for stage in plan.stages]
    if any(sorted(meshes[at:][:count]) != [*range(count)] for at in range(0, len(meshes), count)):
        raise InvalidRequest(f"{source} is damaged: its stages do not take turns on its meshes")
    if plan.stages and plan.HasField("program"):
        with within(f"{source} is damaged: program.schedule"):
            require(len(plan.stages) == len(plan.program.stages), "it has other stages")
            actions.check(plan.program)


def _bad_numbers(message: Message, path: str = "") -> Iterator[str]:
    for field, content in message.ListFields():
        if field.name in ("program", "graph", "nodes"):  # They are at most shown as text.
            continue
        for value in content if field.is_repeated else [content]:
            if isinstance(value, Message):
                yield from _bad_numbers(value, f"{path}{field.name}.")
            elif isinstance(value, int | float) and not 0 <= value < 1e100:
                yield path + field.name


def _part(subject: Subject, name: str) -> dict[str, Any]:
    source, plan, curve, by_length, runs = subject
    passes = activities.passes_of(plan) if plan.stages else []
    has_settings = plan.target and plan.HasField("program")
    return {
        "name": name,
        "source": source,
        "plan": plan,
        "runs": [facts.run_cells(plan, run) for run in runs],
        "has_curve": bool(curve),
        "blocks": [blocks.describe_block(block) for block in plan.blocks],
        "axes": mesh.describe_axes(plan),
        "tree": tree.tree_of(plan) if plan.nodes else None,
        "settings": stack_settings(plan) if has_settings else None,
        "drawn_micro_batches": len({each.micro_batch for each in passes}),
        "timeline": charts.memory_over_a_step(plan) if plan.timeline else None,
        "memory": bars.memory_at_the_peak([plan]),
        "time": bars.time_of_a_step([plan]),
        "schedule": charts.pipeline(plan, passes) if passes else None,
        "trade": charts.time_against_memory([plan], curve),
        "lengths": charts.against_length(by_length) if by_length else None,
    }


def _comparison(first: plan_pb2.Plan, second: plan_pb2.Plan) -> dict[str, Any]:
    return {
        "same_graph": first.graph_fingerprint == second.graph_fingerprint,
        "asked": differences.asked_differently(first, second),
        "summary": differences.summarize(first, second),
        "modules": differences.by_module(first, second) if first.nodes and second.nodes else None,
        "memory": bars.memory_at_the_peak([first, second]),
        "time": bars.time_of_a_step([first, second]),
        "trade": charts.time_against_memory([first, second], []),
    }


def _page(template: str, **values: Any) -> str:
    scripts = [plotly.offline.get_plotlyjs(), _asset("tree.js"), _asset("page.js")]
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    units = text.size, text.duration, text.long_duration, text.money
    environment.filters |= {unit.__name__: unit for unit in units}
    return environment.get_template(template).render(
        style=Markup(_asset("page.css")),
        scripts=map(Markup, scripts),
        script_hashes=map(_hash, scripts),
        **values,
    )


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash(script: str) -> str:
    """For the page's security policy, under which no other script runs."""
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


def _printable(value: object) -> object:
    return text.printable(value) if type(value) is str else value
