"""`meshplan capture` and `meshplan analyze`."""

import argparse
import json

from meshplan._cli.models import graph_or_fingerprint, load_graph
from meshplan._cli.output import print_json, show
from meshplan._cli.plans import has_server
from meshplan._errors import InvalidRequest
from meshplan._formats.plan import Plan
from meshplan._render.analysis import render_analysis
from meshplan._render.progress import progress_line
from meshplan._render.text import counted, printable
from meshplan._service.client import Client


def capture(options: argparse.Namespace) -> None:
    if options.output is None and not options.json and not options.upload:
        raise InvalidRequest("capture needs --output FILE, --upload, or --json to print the graph")
    if options.upload and not has_server(options):
        raise InvalidRequest("--upload needs --server or MESHPLAN_SERVER")
    graph = load_graph(options)
    if options.output is not None:
        graph.save(options.output)
    if options.upload:
        with Client(options.server) as client:
            fingerprint = client.put_graph(graph)
        print(json.dumps({"fingerprint": fingerprint}) if options.json else fingerprint)
    elif options.json:
        print_json(graph.proto, with_defaults=False)
    else:
        inputs, nodes = len(graph.proto.inputs), len(graph.proto.nodes)
        print(printable(f"{options.output}: {counted(inputs, 'input')}, {counted(nodes, 'node')}"))


def analyze(options: argparse.Namespace) -> None:
    graph = graph_or_fingerprint(options)
    with Client(options.server) as client, progress_line("analysing"):
        plan = options.plan and Plan.load(options.plan)
        analysis = client.analyze(graph, options.device, options.measure, plan=plan)
    if options.json:
        print_json(analysis.proto)
    else:
        show(render_analysis(analysis.proto, options.depth, options.nodes))
