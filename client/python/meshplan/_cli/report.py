"""`meshplan report`: writes one plan, or a comparison of two, as an HTML file."""

import argparse
import functools
import json
import re
import sys
from pathlib import Path

from meshplan._cli.curve import plan_curve
from meshplan._cli.models import graph_or_fingerprint
from meshplan._cli.output import progress_line
from meshplan._cli.plans import has_server, whole_id
from meshplan._errors import Infeasible, InvalidRequest
from meshplan._formats.atomic_write import replacing
from meshplan._formats.graph import Graph
from meshplan._formats.plan import Plan
from meshplan._render.text import printable
from meshplan._service.client import Client
from meshplan._service.requests import options_of
from meshplan.v1 import plan_pb2


def report(options: argparse.Namespace) -> None:
    from meshplan._report import Subject, check_plan, render_report  # It imports Plotly.

    sources = [source for source in (options.plan, options.other) if source is not None]
    output = Path(options.output)
    if output.exists() and any(Path(s).exists() and output.samefile(s) for s in sources):
        raise InvalidRequest(f"--output {output} would replace the plan")
    plans = [_load(source, options) for source in sources]
    for plan, source in zip(plans, sources, strict=True):
        check_plan(plan.proto, source)
    curves = _curves(plans, options)
    with progress_line("drawing"):
        page = render_report(*map(Subject, sources, (plan.proto for plan in plans), curves))
    if options.output == "-":
        sys.stdout.buffer.write(page.encode())
        return
    with replacing(output) as file:
        file.write(page.encode())
    if options.json:
        print(json.dumps({"output": options.output, "plan_ids": [plan.id for plan in plans]}))
    else:
        print(printable(options.output))


def _load(source: str, options: argparse.Namespace) -> Plan:
    if Path(source).exists() or not re.fullmatch(r"\s*[0-9a-fA-F]+\s*", source):
        return Plan.load(source)
    if not has_server(options):
        raise InvalidRequest(f"{source} is no file: for a stored plan, give --server")
    with Client(options.server) as client:
        return client.get_plan(whole_id(client, source))


def _curves(plans: list[Plan], options: argparse.Namespace) -> list[list[plan_pb2.Plan]]:
    has_model = any((options.model, options.hf_config, options.batch, options.seq))
    if not (options.curve or has_model):
        return [[] for _ in plans]
    if not (has_model or has_server(options)):
        raise InvalidRequest("--curve needs the graph: give --model or --hf-config")
    graph = graph_or_fingerprint(options) if has_model else None
    with Client(options.server) as client:
        return [_curve(client, graph, plan.proto, options) for plan in plans]


def _curve(
    client: Client, graph: Graph | str | None, plan: plan_pb2.Plan, options: argparse.Namespace
) -> list[plan_pb2.Plan]:
    """The best plans on the same cluster. A plan does not record its pins, so they have none."""
    with progress_line("planning") as progress:
        search = functools.partial(
            client.plan,
            graph or plan.graph_fingerprint,
            plan.cluster,
            target=plan.target or None,
            time_limit=options.time_limit,
            progress=progress,
            **options_of(plan),
        )
        try:
            fastest = search(
                memory_budget=max(plan.memory_budget, plan.cluster.device.memory_bytes)
            )
        except Infeasible as error:  # The plan is an estimate that does not fit.
            fastest = search(memory_budget=error.min_memory_budget)
        if fastest.proto.graph_fingerprint != plan.graph_fingerprint:
            raise InvalidRequest("the plan is for another graph than this model's")
        return [each.proto for each in plan_curve(search, fastest, options.points)]
