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
from meshplan._report import charts, differences, mesh, schedule, tree
from meshplan.v1 import plan_pb2


class Subject(NamedTuple):
    source: str  # What the user calls it.
    plan: plan_pb2.Plan
    curve: Sequence[plan_pb2.Plan] = ()  # The best plans within other budgets.
    by_length: Sequence[plan_pb2.Plan] = ()  # Those for other lengths, each with its `seq`.


def render_report(first: Subject, second: Subject | None = None) -> str:
    """The plans must have passed `check_plan`."""
    parts = [_part(first, "A"), _part(second, "B")] if second else [_part(first, "")]
    scripts = [plotly.offline.get_plotlyjs(), _asset("tree.js"), _asset("page.js")]
    environment = jinja2.Environment(
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"size": text.size, "duration": text.duration}
    return environment.from_string(_asset("page.html")).render(
        parts=parts,
        comparison=second and _comparison(first.plan, second.plan),
        facts=facts,
        legend=blocks.LEGEND,
        style=Markup(_asset("page.css")),
        scripts=map(Markup, scripts),
        script_hashes=map(_hash, scripts),
    )


def check_plan(plan: plan_pb2.Plan, source: str) -> None:
    """Refuses what no server writes and no chart could show."""
    if bad := next(_bad_numbers(plan), None):
        raise InvalidRequest(f"{source} is damaged: {bad} is negative or not finite")
    count, sizes = facts.meshes(plan), [axis.size for axis in plan.mesh.axes]
    devices = plan.cluster.nodes * plan.cluster.devices_per_node
    if not devices or count * math.prod(sizes) != devices:
        raise InvalidRequest(f"{source} is damaged: its meshes do not add up to its cluster")
    in_turn = all(stage.mesh == index % count for index, stage in enumerate(plan.stages))
    if not in_turn or len(plan.stages) % count:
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
    source, plan, curve, by_length = subject
    passes = schedule.simulate(plan)
    has_settings = plan.target and plan.HasField("program")
    return {
        "name": name,
        "source": source,
        "plan": plan,
        "has_curve": bool(curve),
        "blocks": [blocks.describe_block(block) for block in plan.blocks],
        "axes": mesh.describe_axes(plan),
        "tree": tree.tree_of(plan) if plan.nodes else None,
        "settings": stack_settings(plan) if has_settings else None,
        "drawn_micro_batches": len({each.micro_batch for each in passes}),
        "timeline": charts.memory_over_a_step(plan) if plan.timeline else None,
        "memory": charts.memory_at_the_peak([plan]),
        "time": charts.time_of_a_step([plan]),
        "schedule": charts.pipeline(plan, passes) if passes else None,
        "trade": charts.time_against_memory([plan], curve),
        "lengths": charts.against_length(by_length) if by_length else None,
    }


def _comparison(first: plan_pb2.Plan, second: plan_pb2.Plan) -> dict[str, Any]:
    return {
        "same_graph": first.graph_fingerprint == second.graph_fingerprint,
        "summary": differences.summarize(first, second),
        "modules": differences.by_module(first, second) if first.nodes and second.nodes else None,
        "memory": charts.memory_at_the_peak([first, second]),
        "time": charts.time_of_a_step([first, second]),
        "trade": charts.time_against_memory([first, second], []),
    }


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash(script: str) -> str:
    """For the page's security policy, under which no other script runs."""
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


def _printable(value: object) -> object:
    return text.printable(value) if type(value) is str else value
