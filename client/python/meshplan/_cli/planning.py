"""`meshplan plan`, `meshplan estimate`, `meshplan fit` and `meshplan choose`."""

import argparse
import contextlib
import functools
import json
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from meshplan._cli import INFEASIBLE
from meshplan._cli.curve import plan_curve, plan_lengths
from meshplan._cli.models import for_the_server, graph_or_fingerprint, other_size
from meshplan._cli.output import as_json, show, summary_of
from meshplan._formats.atomic_write import replacing
from meshplan._formats.graph import Graph
from meshplan._formats.plan import Plan
from meshplan._render.curve import render_curve, render_lengths
from meshplan._render.plan import render_plan
from meshplan._render.progress import progress_line
from meshplan._render.sizes import render_choice_rows, render_fit
from meshplan._render.text import printable
from meshplan._service.client import Client
from meshplan._service.operation import OnProgress

_KEYWORDS = {"memory_budget", "optimizer", "precision", "per_micro_batch", "time_limit"}
_KEYWORDS |= {"micro_batches", "target", "mesh", "schedule", "measure", "host_memory"}
_KEYWORDS |= {"compile", "accumulate"}


def make_plan(options: argparse.Namespace, graph: Graph | str) -> Plan:
    with Client(options.server) as client, progress_line("planning") as progress:
        return _planner(options, client, graph, progress)()


def plan(options: argparse.Namespace) -> None:
    if options.curve:
        return _curve(options)
    if options.lengths:
        return _lengths(options)
    return _put_out(options, make_plan(options, graph_or_fingerprint(options)))


def estimate(options: argparse.Namespace) -> None:
    graph = graph_or_fingerprint(options)
    with Client(options.server) as client, progress_line("estimating"):
        arguments = _arguments(options) | {"advise": not options.no_advice}
        plan = client.estimate(graph, options.cluster, options.layout, **arguments)
    _put_out(options, plan)


def fit(options: argparse.Namespace) -> None:
    graph = graph_or_fingerprint(options)
    with _printing_warnings(), Client(options.server) as client, progress_line("planning"):
        sizes = options.devices_per_node, options.max_devices
        rows = client.fit(graph, options.device, *sizes, **_arguments(options))
    if options.json:
        print(json.dumps([as_json(row) for row in rows], indent=2))
    else:
        show(render_fit(rows))


def choose(options: argparse.Namespace) -> None:
    model, job = for_the_server(options), (options.offer, options.steps, options.deadline)
    with _printing_warnings(), Client(options.server) as client, progress_line("choosing") as line:
        rows = client.choose(model, *job, progress=line, **_arguments(options))
    if options.json:
        print(json.dumps([as_json(row) for row in rows], indent=2))
    if not rows:
        raise SystemExit(INFEASIBLE)
    if options.output is not None:
        from meshplan._report import render_choice  # It imports Plotly.

        with replacing(Path(options.output)) as file:
            file.write(render_choice(rows, options.deadline).encode())
    if not options.json:
        show(render_choice_rows(rows))


@contextlib.contextmanager
def _printing_warnings() -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    for warning in caught:
        print(f"meshplan: {printable(str(warning.message))}", file=sys.stderr)


def _arguments(options: argparse.Namespace) -> dict[str, Any]:
    """Those of the command's options that the client takes as keywords."""
    given = {name: value for name, value in vars(options).items() if name in _KEYWORDS}
    return given | other_size(options) | {"labels": dict(options.label)}


def _planner(
    options: argparse.Namespace, client: Client, graph: Graph | str, progress: OnProgress | None
) -> Callable[..., Plan]:
    """`Client.plan` with the command's options."""
    pins: dict[str, dict[str, str | bool]] = {}
    for pattern, choices in options.pin:
        pins[pattern] = pins.pop(pattern, {}) | choices  # Later pins win, so it moves to the end.
    arguments = _arguments(options) | {"pins": pins, "progress": progress}
    return functools.partial(client.plan, graph, options.cluster, **arguments)


def _put_out(options: argparse.Namespace, plan: Plan) -> None:
    if options.output is not None:
        plan.save(options.output)
    if not options.json:
        return show(render_plan(plan.proto))
    settings = {"settings": plan.settings()} if plan.proto.target else {}
    return print(json.dumps(as_json(summary_of(plan)) | settings, indent=2))


def _curve(options: argparse.Namespace) -> None:
    graph = graph_or_fingerprint(options)
    with Client(options.server) as client, progress_line("planning") as progress:
        search = _planner(options, client, graph, progress)
        curve = plan_curve(search, search(), options.points)
    if options.json:
        print(json.dumps([*map(_figures, curve)], indent=2))
    else:
        show(render_curve([each.proto for each in curve]))


def _lengths(options: argparse.Namespace) -> None:
    options.seq = options.seq or options.lengths[-1]  # At which a configuration is captured.
    graph = graph_or_fingerprint(options)
    with Client(options.server) as client, progress_line("planning") as progress:
        plans = plan_lengths(_planner(options, client, graph, progress), options.lengths)
    if options.json:
        rows = [
            {"seq": seq} | ({"min_memory_budget": x} if isinstance(x, int) else _figures(Plan(x)))
            for seq, x in plans.items()
        ]
        print(json.dumps(rows, indent=2))
    else:
        show(render_lengths(plans))


def _figures(plan: Plan) -> dict[str, Any]:
    fields = ("id", "peak_bytes", "step_seconds", "recompute_flop", "host_bytes")
    rates = {"tokens_per_second": plan.tokens_per_second, "mfu": plan.mfu}
    return {name: getattr(plan.proto, name) for name in fields} | rates
