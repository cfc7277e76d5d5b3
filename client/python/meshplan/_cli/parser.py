"""The command line's syntax."""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import meshplan
from meshplan._cli import values
from meshplan._errors import closest, suggestion
from meshplan._render.analysis import DEFAULT_DEPTH
from meshplan._render.text import printable
from meshplan.v1.layout_pb2 import StandardLayout

_CLUSTER_HELP = "PRESET:NODESxDEVICES, such as h100-80gb:8x8, or a YAML or JSON file"
_SCHEDULE_HELP = "the order of a pipeline's passes (default: 1F1B)"
_EXAMPLES = {
    "": """
        plan --hf-config config.json --batch 64 --seq 4096 --cluster h100-80gb:8x8 -o plan.pb
        report plan.pb -o plan.html
        plan --help""",
    "capture": """
        capture --hf-config config.json --batch 64 --seq 4096 --output graph.pb
        capture train:example --upload --server planner:50051""",
    "analyze": """
        analyze --hf-config config.json --batch 1 --seq 4096 --device h100-80gb
        analyze graph.pb --nodes --plan plan.pb""",
    "plan": """
        plan --hf-config config.json --batch 64 --seq 4096 --cluster h100-80gb:8x8
        plan graph.pb --cluster a100-40gb:1x8 --memory-budget 30GiB --output plan.pb
        plan train:example --cluster cpu:1x4 --mesh 2x2 --pin '*.mlp:keep=input'""",
    "estimate": """
        estimate graph.pb --cluster h100-80gb:8x8 --layout fsdp=16,tp=4,micro_batch=1
        estimate graph.pb --cluster cluster.yaml --layout dp=8,zero=1,pp=8,recompute=full""",
    "fit": """
        fit graph.pb --device h100-80gb --max-devices 256 --precision bf16-mixed""",
    "verify": """
        verify train:small_example --cluster cpu:1x4 --mesh 2x2
        verify train:small_example --plan plan.pb --steps 3""",
    "report": """
        report plan.pb --output plan.html
        report before.pb after.pb
        report plan.pb --curve --model graph.pb
        report 5f0c1a9e --server planner:50051""",
    "plans": """
        plans --server planner:50051 --label team=vision
        plans show 5f0c1a9e --output plan.pb
        plans report 5f0c1a9e --run-id 4711 --step-seconds 560ms --peak-bytes 45.2GiB""",
    "solve": """
        solve chain chain.json --json
        solve strategies problem.json.gz --time-limit 30""",
}


class _Parser(argparse.ArgumentParser):
    """Ends its help with examples, and answers a mistake with the nearest thing that it knows."""

    def __init__(self, prog: str, **options: Any) -> None:
        lines = _EXAMPLES.get(prog.partition(" ")[2], "").splitlines()[1:]
        examples = "".join(f"\n  meshplan {line.strip()}" for line in lines)
        super().__init__(
            prog,
            epilog=examples and f"examples:{examples}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # A later option would change what an abbreviation means.
            **options,
        )

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # Before argparse, which would rather say that the option that was meant is missing.
        has_commands = self._subparsers is not None
        for word in itertools.takewhile(lambda word: word != "--", args):
            if has_commands and not word.startswith("-"):
                break
            flag, known = word.partition("=")[0], self._option_string_actions
            if flag.startswith("--") and flag not in known:
                near = closest(flag.lstrip("-"), (x[2:] for x in known if x.startswith("--")))
                hint = "; options come after the command" if has_commands else ""
                self.error(f"the option {flag} is unknown{f'; try --{near}' if near else hint}")
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}\nSee `{self.prog} --help`.\n")

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            self.error(f"{value!r} is unknown; {suggestion(value, action.choices)}")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "meshplan",
        description="Plans how to train a PyTorch model on a cluster.\n"
        "Exit status: 0 done, 2 bad input, 3 no plan fits, 1 anything else.",
    )
    parser.add_argument("--version", action="version", version=f"meshplan {meshplan.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def bare_command(name: str, summary: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return commands.add_parser(name, help=summary, description=description)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = bare_command(name, summary)
        _add_model(subparser, "model", nargs="?")
        _add_common(subparser)
        return subparser

    capture = command("capture", "record a model as a graph, without its weights")
    capture.add_argument("-o", "--output", metavar="FILE", help="JSON if it ends in .json")
    capture.add_argument(
        "--upload", action="store_true", help="store it on the server, and print its fingerprint"
    )

    analyze = command("analyze", "show what each module computes and keeps on one device")
    add = analyze.add_argument
    add("--device", default="cpu", help="cpu (default), or e.g. h100-80gb")
    add(
        "--depth",
        type=values.depth,
        default=DEFAULT_DEPTH,
        metavar="N",
        help="levels of modules (default: %(default)s)",
    )
    add("--plan", metavar="FILE", help="a plan for the model: --nodes then shows what it does")
    add("--nodes", action="store_true", help="also list every node")
    add("--measure", action="store_true", help="run the nodes on a worker that has the device")

    plan = command("plan", "find the fastest way to train within a memory budget")
    _add_planning(plan, needs_cluster=True)
    _add_search(plan)
    add = plan.add_mutually_exclusive_group().add_argument
    add("-o", "--output", metavar="FILE", help="save it for training; JSON if it ends in .json")
    add(
        "--curve", action="store_true", help="show time against memory, from the smallest budget up"
    )
    _add_points(plan)

    estimate = command("estimate", "predict the time and memory of your own layout")
    add = estimate.add_argument
    add("--cluster", required=True, help=_CLUSTER_HELP)
    add(
        "--layout",
        type=values.layout,
        required=True,
        metavar="KEY=VALUE,...",
        help=f"of {', '.join(StandardLayout.DESCRIPTOR.fields_by_name)}; or the same as JSON",
    )
    add("--schedule", help=_SCHEDULE_HELP)
    add("--no-advice", action="store_true", help="do not compare it with others, which is quicker")
    _add_training(estimate)
    add("-o", "--output", metavar="FILE", help="save it for training; JSON if it ends in .json")

    fit = command("fit", "show the step time on each size of cluster that fits")
    add = fit.add_argument
    add("--device", required=True, help="a preset such as h100-80gb, or a cluster file")
    add("--devices-per-node", type=values.positive, default=8, metavar="N", help="default: 8")
    add("--max-devices", type=values.positive, required=True, metavar="N", help="the most to try")
    _add_training(fit)
    _add_search(fit)

    verify = command("verify", "train with a plan on local processes, beside plain PyTorch")
    verify.add_argument("--plan", metavar="FILE", help="a saved plan; without it, one is made")
    verify.add_argument("--steps", type=values.positive, default=1, metavar="N", help="default: 1")
    _add_planning(verify, needs_cluster=False)
    _add_search(verify, with_target=False)

    _add_report(bare_command("report", "show a plan, or compare two, in one HTML file"))
    _add_plans(bare_command("plans", "list a server's plans"))

    solve = commands.add_parser("solve", help="run a solver alone, on a problem from a file")
    problems = solve.add_subparsers(dest="problem", metavar="PROBLEM", required=True)
    chain = problems.add_parser(
        "chain", help="the fastest checkpointing of a chain within a budget"
    )
    add = chain.add_argument
    add("file", metavar="FILE", help="JSON with budget, ftime, btime, x, xbar, ftmp and btmp")
    add("--json", action="store_true", help="print the result as JSON")
    strategies = problems.add_parser(
        "strategies", help="a strategy for each node, within a memory limit"
    )
    add = strategies.add_argument
    add("file", metavar="FILE", help="JSON in the IOPDDL contest's format, plain or gzipped")
    add(
        "--time-limit",
        type=values.seconds,
        default=60,
        metavar="SECONDS",
        help="then take the best so far; it includes reading the file (default: 60)",
    )
    add("--json", action="store_true", help="print the result as JSON")

    commands.add_parser("serve", help="run a server; `serve --help` lists its flags")
    return parser


def _add_report(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("plan", metavar="PLAN", help="a plan's file, or the first digits of a stored plan's id")
    add("other", metavar="OTHER", nargs="?", help="a second plan: what differs is shown first")
    add(
        "-o",
        "--output",
        default="report.html",
        metavar="FILE",
        help="- is stdout (default: report.html)",
    )
    add("--curve", action="store_true", help="also plan for other budgets; it needs the graph")
    _add_points(parser)
    add("--time-limit", type=values.seconds, metavar="SECONDS", help="for each point of the curve")
    _add_model(parser, "--model")
    _add_common(parser)


def _add_points(parser: argparse.ArgumentParser) -> None:
    summary = "of the curve (default: 8)"
    parser.add_argument("--points", type=values.points, default=8, metavar="N", help=summary)


def _add_plans(parser: argparse.ArgumentParser) -> None:
    _add_common(parser)
    add = parser.add_argument
    add("--graph", default="", metavar="FINGERPRINT", help="only those of this graph")
    _add_label(parser, "only those with this label")
    add("--limit", type=values.positive, default=50, metavar="N", help="the newest N (default: 50)")
    actions = parser.add_subparsers(dest="action", metavar="ACTION")

    def action(name: str, summary: str) -> Callable[..., object]:
        subparser = actions.add_parser(name, help=summary)
        subparser.add_argument("id", metavar="ID", help="a plan's id, or its first digits")
        _add_common(subparser, default=argparse.SUPPRESS)  # They may come before the action too.
        return subparser.add_argument

    action("show", "show a plan, with its labels and runs")(
        "-o", "--output", metavar="FILE", help="also save it for training"
    )
    action("delete", "delete a plan")
    note = action("report", "note how a plan did in a real run")
    note("--run-id", required=True, metavar="NAME", help="such as the scheduler's job id")
    note("--step-seconds", type=values.seconds, metavar="SECONDS", help="of a steady step")
    note("--peak-bytes", type=values.size, metavar="SIZE", help="of the fullest device")
    note("--out-of-memory", action="store_true", help="the run failed for lack of memory")


def _add_label(parser: argparse.ArgumentParser, summary: str) -> None:
    parser.add_argument(
        "--label",
        type=values.label,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help=f"{summary}; may be repeated",
    )


def _add_training(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--memory-budget", metavar="SIZE", help="such as 72GiB (default: what fits the device)")
    add("--optimizer", default="adamw", help="adamw (default), sgd or none")
    add("--precision", help="bf16-mixed (default: the model's own dtypes)")
    add(
        "--per-micro-batch",
        action="store_true",
        help="let batch statistics be taken over each micro-batch",
    )
    add(
        "--time-limit",
        type=values.seconds,
        metavar="SECONDS",
        help="or 2min; then the best plan so far",
    )
    _add_label(parser, "keep the plan on the server under this label")


def _add_search(parser: argparse.ArgumentParser, with_target: bool = True) -> None:
    add = parser.add_argument
    add(
        "--micro-batches",
        type=values.positive,
        metavar="N",
        help="parts of the batch (default: searched)",
    )
    if with_target:
        add("--target", help="only the layouts of torchtitan, megatron or deepspeed")


def _add_planning(parser: argparse.ArgumentParser, needs_cluster: bool) -> None:
    add = parser.add_argument
    add("--cluster", required=needs_cluster, help=_CLUSTER_HELP)
    add(
        "--mesh",
        type=values.mesh,
        help="axis sizes, outermost first, such as 8x8 (default: searched)",
    )
    _add_training(parser)
    add("--schedule", help=_SCHEDULE_HELP)
    add("--host-memory", metavar="SIZE", help="of each node, for offload (default: no offload)")
    add(
        "--pin",
        type=values.pin,
        action="append",
        default=[],
        metavar="PATTERN:KEY=VALUE",
        help="fix a choice: placement=S1R, storage=sharded|replicated, "
        "keep=all|matmul|attention|input, offload=yes|no, input=S0S1R or queries=S0RS1R; "
        "may be repeated",
    )
    add("--measure", action="store_true", help="first run the plan's nodes on a device worker")


def _add_model(parser: argparse.ArgumentParser, name: str, nargs: str | None = None) -> None:
    add = parser.add_argument_group("the model, as MODEL or --hf-config").add_argument
    add(
        name,
        nargs=nargs,
        metavar="MODEL",
        help="a graph file, a stored graph's fingerprint, "
        "or a module:function that returns (model, args, kwargs)",
    )
    add("--hf-config", metavar="PATH", help="a Hugging Face config.json, or its folder")
    add("--batch", type=values.positive, metavar="N", help="sequences in the global batch")
    add("--seq", type=values.positive, metavar="N", help="tokens in each sequence, such as 8k")


def _add_common(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    add = functools.partial(parser.add_argument, default=default)
    add("--json", action="store_true", help="print the result as JSON")
    add("--server", metavar="HOST:PORT", help="default: MESHPLAN_SERVER, or a private server")
