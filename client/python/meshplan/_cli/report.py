"""`meshplan report`: writes one plan, or a comparison of two, as an HTML file."""

import argparse
import functools
import json
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from meshplan._cli.curve import plan_curve, plan_lengths
from meshplan._cli.models import graph_or_fingerprint
from meshplan._cli.plans import has_server, whole_id
from meshplan._errors import Infeasible, InvalidRequest
from meshplan._formats.atomic_write import replacing
from meshplan._formats.graph import Graph
from meshplan._formats.plan import Plan
from meshplan._render.progress import progress_line
from meshplan._render.text import printable
from meshplan._service.client import Client
from meshplan._service.requests import options_of
from meshplan.v1 import catalog_pb2, plan_pb2

_Plans = list[plan_pb2.Plan]


def report(options: argparse.Namespace) -> None:
    from meshplan._report import Subject, check_plan, render_report  # It imports Plotly.
    from meshplan._report.trace import trace_of

    sources = [source for source in (options.plan, options.other) if source is not None]
    output = Path(options.output)
    for path in (Path(x) for x in (output, options.trace) if x and Path(x).exists()):
        if any(Path(source).exists() and path.samefile(source) for source in sources):
            raise InvalidRequest(f"the output {path} would replace the plan")
    plans, runs = zip(*(_load(source, options) for source in sources), strict=True)
    for plan, source in zip(plans, sources, strict=True):
        check_plan(plan.proto, source)
    curves, by_length = zip(*_series(plans, options), strict=True)
    with progress_line("drawing"):
        protos = (plan.proto for plan in plans)
        page = render_report(*map(Subject, sources, protos, curves, by_length, runs))
    if options.trace is not None:
        with replacing(Path(options.trace)) as file:
            file.write(json.dumps(trace_of(plans[0].proto)).encode())
    if options.output == "-":
        sys.stdout.buffer.write(page.encode())
        return
    with replacing(output) as file:
        file.write(page.encode())
    if options.json:
        print(json.dumps({"output": options.output, "plan_ids": [plan.id for plan in plans]}))
    else:
        print(printable(options.output))


def _load(source: str, options: argparse.Namespace) -> tuple[Plan, Sequence[catalog_pb2.Run]]:
    if Path(source).exists() or not re.fullmatch(r"\s*[0-9a-fA-F]+\s*", source):
        return Plan.load(source), ()
    if not has_server(options):
        raise InvalidRequest(f"{source} is no file: for a stored plan, give --server")
    with Client(options.server) as client:
        id = whole_id(client, source)
        return client.get_plan(id), client.plan_info(id).runs


def _series(plans: Sequence[Plan], options: argparse.Namespace) -> list[tuple[_Plans, _Plans]]:
    """For each, the best plans on its cluster within other budgets, and for other lengths."""
    has_model = any((options.model, options.hf_config, options.batch, options.seq))
    has_curve = options.curve or (has_model and not options.lengths)
    if not (has_curve or options.lengths):
        return [([], []) for _ in plans]
    graph = graph_or_fingerprint(options) if has_model else None
    found = []
    with Client(options.server) as client, progress_line("planning") as progress:
        for plan in (each.proto for each in plans):
            # A plan does not record its pins, so these have none.
            search = functools.partial(
                client.plan,
                graph or _graph_of(plan, options),
                plan.cluster,
                batch=plan.batch or None,
                seq=plan.seq or None,
                memory_budget=plan.memory_budget,
                target=plan.target or None,
                time_limit=options.time_limit,
                progress=progress,
                **options_of(plan),
            )
            curve = _curve(search, plan, options.points, bool(graph)) if has_curve else []
            by_length = plan_lengths(search, options.lengths or ()).values()
            found.append((curve, [x for x in by_length if not isinstance(x, int)]))
    return found


def _graph_of(plan: plan_pb2.Plan, options: argparse.Namespace) -> Graph | str:
    if plan.HasField("graph"):
        return Graph(plan.graph)
    if not has_server(options):
        raise InvalidRequest("further plans need the graph: give --model or --hf-config")
    return plan.graph_fingerprint


def _curve(search: Callable[..., Plan], plan: plan_pb2.Plan, points: int, checks: bool) -> _Plans:
    """With `checks`, the graph is the user's, and must be the one that the plan was made from."""
    try:
        fastest = search(memory_budget=max(plan.memory_budget, plan.cluster.device.memory_bytes))
    except Infeasible as error:  # The plan is an estimate that does not fit.
        fastest = search(memory_budget=error.min_memory_budget)
    if checks and fastest.proto.graph_fingerprint != plan.graph_fingerprint:
        raise InvalidRequest("the plan is for another graph than this model's")
    return [each.proto for each in plan_curve(search, fastest, points)]
