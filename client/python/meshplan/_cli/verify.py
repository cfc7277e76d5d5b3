"""`meshplan verify`: trains with a plan on local processes, and compares with plain PyTorch."""

import argparse
import contextlib
import dataclasses
import functools
import json
import math
import sys

import meshplan
from meshplan._cli.models import Example, example_builder
from meshplan._cli.planning import make_plan
from meshplan._errors import InvalidRequest
from meshplan._formats.graph import Graph
from meshplan._formats.plan import Plan
from meshplan._render.progress import progress_line
from meshplan._render.text import counted, printable

_MAX_RANKS = 32


def verify(options: argparse.Namespace) -> None:
    if (options.plan is None) == (options.cluster is None):
        raise InvalidRequest("verify needs either --plan FILE, or --cluster to make a plan")
    from meshplan import _verify  # Only now, as it imports torch.
    from meshplan._distributed.mesh import world_size

    given = example_builder(options, device="cpu")
    build = functools.partial(_verify.runs.without_dropout, given)
    with contextlib.redirect_stdout(sys.stderr):
        graph = _capture(build(), dict(options.pad))
        plan = Plan.load(options.plan) if options.plan else make_plan(options, graph)
        ranks = world_size(plan.proto.program)
        if ranks > _MAX_RANKS:
            raise InvalidRequest(
                f"the plan has {ranks} ranks, and verify starts at most {_MAX_RANKS}"
            )
        if _draws(plan):
            raise InvalidRequest(
                "the plan draws random numbers, so it cannot be compared: make it with dropout at 0"
            )
        # The user's own model calls these.
        custom = {node.op for node in graph.proto.nodes if node.HasField("rule")}
        with progress_line(f"training on {counted(ranks, 'rank')}"):
            checks = _verify.check_numbers(build, plan, options.steps, custom)
            if plan.proto.cluster.device.type == "cpu":
                checks += _verify.check_peaks(build, plan, custom)

    if options.json:
        rows = [dataclasses.asdict(check) | {"passed": check.passed} for check in checks]
        for row in rows:  # JSON has no NaN.
            row["error"] = row["error"] if math.isfinite(row["error"]) else None
        print(json.dumps({"plan_id": plan.id, "ranks": ranks, "checks": rows}, indent=2))
    else:
        print(f"{counted(options.steps, 'step')} on {counted(ranks, 'rank')}, against one process")
        for check in checks:
            verdict = "ok" if check.passed else "FAILED"
            line = f"{check.name:10} {verdict:7} off by {check.error:.2g} {check.detail}".rstrip()
            print(printable(f"{line} (limit {check.limit:g})"))
    if failed := list(dict.fromkeys(check.name for check in checks if not check.passed)):
        hint = "; --measure adds kernels' workspace to a promise" * (failed == ["peak"])
        raise RuntimeError(f"the plan fails on {', '.join(failed)}{hint}")


def _capture(example: Example, pad: dict[str, float]) -> Graph:
    if any(parameter.is_meta for parameter in example[0].parameters()):
        raise InvalidRequest("verify runs the model, so it cannot be on the meta device")
    return meshplan.capture(*example, pad=pad)


def _draws(plan: Plan) -> bool:
    graphs = plan.proto.program.graphs
    return any(node.HasField("seeding") for graph in graphs for node in graph.nodes)
