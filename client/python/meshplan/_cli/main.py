"""Runs a command, and turns its errors into a line and an exit status."""

import argparse
import functools
import io
import json
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from meshplan._cli.curve import plan_curve
from meshplan._cli.models import load_graph
from meshplan._cli.output import as_json, print_json, progress_line, show
from meshplan._cli.parser import make_parser
from meshplan._cli.plans import plans
from meshplan._cli.serve import serve
from meshplan._cli.solve import solve_chain
from meshplan._cli.verify import verify
from meshplan._client import Client
from meshplan._errors import Infeasible, InvalidRequest
from meshplan._graph import Graph
from meshplan._operation import OnProgress
from meshplan._plan import Plan
from meshplan._render.analysis import render_analysis
from meshplan._render.arrangement import render_fit
from meshplan._render.curve import render_curve
from meshplan._render.plan import render_plan
from meshplan._render.text import counted, printable, size
from meshplan._requests import is_fingerprint

_FAILED, _BAD_INPUT, _INFEASIBLE, _INTERRUPTED = 1, 2, 3, 130
_BAD_PATH = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] == "serve":  # The server reads its own flags.
        options = argparse.Namespace(command="serve", flags=arguments[1:])
    else:
        options = make_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        _check_output(getattr(options, "output", None))
        _COMMANDS[options.command](options)
        sys.stdout.flush()
    except InvalidRequest as error:
        return _fail(error, _BAD_INPUT)
    except Infeasible as error:
        if options.command == "solve":  # Its sizes have no unit.
            return _fail(error, _INFEASIBLE)
        if options.json:
            print(json.dumps({"min_memory_budget": error.min_memory_budget}))
        return _fail(f"{error} ({size(error.min_memory_budget)})", _INFEASIBLE)
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED
    except OSError as error:
        if error.filename is None:
            return _fail(error, _FAILED)
        status = _BAD_INPUT if isinstance(error, _BAD_PATH) else _FAILED
        return _fail(f"{error.filename}: {error.strerror}", status)
    except RuntimeError as error:
        return _fail(error, _FAILED)
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _capture(options: argparse.Namespace) -> None:
    if options.output is None and not options.json and not options.upload:
        raise InvalidRequest("capture needs --output FILE, --upload, or --json to print the graph")
    if options.upload and not (options.server or os.getenv("MESHPLAN_SERVER")):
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


def _graph_or_fingerprint(options: argparse.Namespace) -> Graph | str:
    if is_fingerprint(options.model) and not Path(options.model).exists():
        return str(options.model)
    return load_graph(options)


def _analyze(options: argparse.Namespace) -> None:
    graph = _graph_or_fingerprint(options)
    with Client(options.server) as client, progress_line("analysing"):
        plan = options.plan and Plan.load(options.plan)
        analysis = client.analyze(graph, options.device, options.measure, plan=plan)
    if options.json:
        print_json(analysis.proto)
    else:
        show(render_analysis(analysis.proto, options.depth, options.nodes))


def _training(options: argparse.Namespace) -> dict[str, Any]:
    """The options that all ways to plan have."""
    names = ("memory_budget", "optimizer", "precision", "time_limit")
    return {name: getattr(options, name) for name in names} | {"labels": dict(options.label)}


def _planner(
    options: argparse.Namespace, client: Client, graph: Graph | str, progress: OnProgress | None
) -> Callable[..., Plan]:
    """`Client.plan` with the command's options."""
    pins: dict[str, dict[str, str | bool]] = {}
    for pattern, choices in options.pin:
        pins[pattern] = pins.pop(pattern, {}) | choices  # Later pins win, so it moves to the end.
    return functools.partial(
        client.plan,
        graph,
        options.cluster,
        mesh=options.mesh,
        micro_batches=options.micro_batches,
        pins=pins,
        target=getattr(options, "target", None),
        measure=options.measure,
        host_memory=options.host_memory,
        progress=progress,
        **_training(options),
    )


def _make_plan(options: argparse.Namespace, graph: Graph | str) -> Plan:
    with Client(options.server) as client, progress_line("planning") as progress:
        return _planner(options, client, graph, progress)()


def _verify(options: argparse.Namespace) -> None:
    verify(options, functools.partial(_make_plan, options))


def _plan(options: argparse.Namespace) -> None:
    if options.curve:
        return _curve(options)
    return _put_out(options, _make_plan(options, _graph_or_fingerprint(options)))


def _estimate(options: argparse.Namespace) -> None:
    graph = _graph_or_fingerprint(options)
    with Client(options.server) as client, progress_line("estimating"):
        plan = client.estimate(
            graph,
            options.cluster,
            options.layout,
            advise=not options.no_advice,
            **_training(options),
        )
    _put_out(options, plan)


def _put_out(options: argparse.Namespace, plan: Plan) -> None:
    if options.output is not None:
        plan.save(options.output)
    if not options.json:
        return show(render_plan(plan.proto))
    settings = {"settings": plan.settings()} if plan.proto.target else {}
    plan.proto.ClearField("program")
    plan.proto.ClearField("nodes")
    return print(json.dumps(as_json(plan.proto) | settings, indent=2))


def _fit(options: argparse.Namespace) -> None:
    graph = _graph_or_fingerprint(options)
    with (
        Client(options.server) as client,
        progress_line("planning"),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        rows = client.fit(
            graph,
            options.device,
            options.devices_per_node,
            options.max_devices,
            micro_batches=options.micro_batches,
            target=options.target,
            **_training(options),
        )
    for warning in caught:
        print(f"meshplan: {printable(str(warning.message))}", file=sys.stderr)
    if options.json:
        print(json.dumps([as_json(row) for row in rows], indent=2))
    else:
        show(render_fit(rows))


def _curve(options: argparse.Namespace) -> None:
    graph = _graph_or_fingerprint(options)
    with Client(options.server) as client, progress_line("planning") as progress:
        plan = _planner(options, client, graph, progress)
        curve = plan_curve(lambda budget: plan(memory_budget=budget), plan(), options.points)
    if options.json:
        fields = ("id", "peak_bytes", "step_seconds", "recompute_flop", "host_bytes")
        print(
            json.dumps([{name: getattr(p.proto, name) for name in fields} for p in curve], indent=2)
        )
    else:
        show(render_curve([plan.proto for plan in curve]))


_COMMANDS: dict[str, Callable[[argparse.Namespace], None]] = {
    "capture": _capture,
    "analyze": _analyze,
    "plan": _plan,
    "estimate": _estimate,
    "fit": _fit,
    "verify": _verify,
    "plans": plans,
    "solve": solve_chain,
    "serve": lambda options: serve(options.flags),
}


def _check_output(output: str | None) -> None:
    """Fails before the work, not after it."""
    if output is not None and (Path(output).is_dir() or not Path(output).parent.is_dir()):
        raise InvalidRequest(f"--output {output} is not a file in an existing folder")


def _fail(message: object, status: int) -> int:
    lines = "\n".join(printable(line) for line in str(message).split("\n"))
    print(f"meshplan: {lines}", file=sys.stderr)
    return status
