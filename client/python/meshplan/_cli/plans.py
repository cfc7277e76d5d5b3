"""`meshplan plans`: the plans that a server has stored."""

import argparse
import itertools
import os
import sys

from rich.console import Group

from meshplan._cli.output import print_json, show, summary_of
from meshplan._errors import InvalidRequest
from meshplan._render.catalog import render_info, render_listing
from meshplan._render.plan import render_plan
from meshplan._service.client import Client
from meshplan._service.requests import is_fingerprint
from meshplan.v1 import catalog_pb2

_MIN_PREFIX = 6


def plans(options: argparse.Namespace) -> None:
    if not has_server(options):
        hint = "a private server has no plans: give --server or MESHPLAN_SERVER"
        if options.action is not None:
            raise InvalidRequest(hint)
        print(f"meshplan: {hint}", file=sys.stderr)
    with Client(options.server) as client:
        if options.action is None:
            _list(client, options)
        elif options.action == "show":
            _show(client, whole_id(client, options.id), options)
        elif options.action == "delete":
            client.delete_plan(whole_id(client, options.id))
        else:
            run = {x: vars(options)[x] for x in ("step_seconds", "peak_bytes", "out_of_memory")}
            client.report_run(whole_id(client, options.id), options.run_id, **run)


def has_server(options: argparse.Namespace) -> bool:
    """Whether the command has one that outlasts it."""
    return bool(options.server or os.getenv("MESHPLAN_SERVER"))


def _list(client: Client, options: argparse.Namespace) -> None:
    listed = client.list_plans(options.graph, dict(options.label))
    found = list(itertools.islice(listed, options.limit))
    if options.json:
        print_json(catalog_pb2.ListPlansResponse(plans=found))
    else:
        show(render_listing(found, has_more=next(listed, None) is not None))


def _show(client: Client, id: str, options: argparse.Namespace) -> None:
    plan, info = client.get_plan(id), client.plan_info(id)
    if options.output is not None:
        plan.save(options.output)
    if options.json:
        print_json(catalog_pb2.StoredPlan(plan=summary_of(plan), info=info))
    else:
        show(Group(render_plan(plan.proto), render_info(plan.proto, info)))


def whole_id(client: Client, given: str) -> str:
    start = given.strip().lower()
    if is_fingerprint(start):
        return start
    if len(start) < _MIN_PREFIX:
        raise InvalidRequest(f"give at least {_MIN_PREFIX} digits of the plan's id, not {given!r}")
    ids = [each.plan.id for each in client.list_plans() if each.plan.id.startswith(start)]
    if len(ids) != 1:
        raise InvalidRequest(f"the ids of {len(ids)} stored plans start with {given!r}")
    return ids[0]
