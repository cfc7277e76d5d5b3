"""Defines the commands and options of `meshplan`, with their help."""

import argparse
import itertools
from typing import Any, NoReturn

import meshplan
from meshplan._cli import values
from meshplan._errors import closest, suggestion
from meshplan._render.analysis import DEFAULT_DEPTH
from meshplan._render.text import printable
from meshplan.v1.layout_pb2 import StandardLayout

_CLUSTER_HELP = "PRESET:NODESxDEVICES, such as h100-80gb:8x8, or a YAML or JSON file"
_SCHEDULE_HELP = "the order of a pipeline's passes: 1F1B, ZeroBubble, ZeroBubbleV or GPipe"
_JSON_HELP = "print the result as JSON"
_LENGTHS_HELP = "show peak and step time for each of these lengths, such as 2k,8k,32k"
_SAVE_HELP = "save it for training; JSON if it ends in .json"
# What the help calls an option's value, by the function that parses it.
_METAVARS: dict[object, str] = {
    **dict.fromkeys((values.positive, values.depth, values.points), "N"),
    values.seconds: "SECONDS",
    values.size: "SIZE",
    **dict.fromkeys((values.label, values.pad), "NAME=VALUE"),
    values.offer: "CLUSTER=PRICE",
    values.lengths: "N,N,...",
    values.layout: "KEY=VALUE,...",
    values.pin: "PATTERN:KEY=VALUE",
}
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
        plan graph.pb --batch 128 --cluster h100-80gb:8x8 --lengths 2k,8k,32k
        plan train:example --cluster cpu:1x4 --mesh 2x2 --pin '*.mlp:keep=input'""",
    "estimate": """
        estimate graph.pb --cluster h100-80gb:8x8 --layout fsdp=16,tp=4,micro_batch=1
        estimate graph.pb --cluster cluster.yaml --layout dp=8,zero=1,pp=8,recompute=full""",
    "fit": """
        fit graph.pb --device h100-80gb --max-devices 256 --precision bf16-mixed""",
    "choose": """
        choose graph.pb --steps 5000 --offer h100-80gb:8x8=2.5 --offer a100-80gb:16x8=1.2
        choose graph.pb --steps 5000 --offer h100-80gb:8x8=2.5 --deadline 2h --plot cost.html""",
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


class _Options:
    """Adds options to a parser, or to one of its groups."""

    def __init__(self, target: Any) -> None:
        self._add = target.add_argument

    def value(self, names: str, summary: str, type: Any = None, **rest: Any) -> None:
        """One that takes a value. `names` are separated by spaces."""
        self._add(
            *names.split(), help=summary, type=type, **{"metavar": _METAVARS.get(type)} | rest
        )

    def repeated(self, name: str, summary: str, type: Any) -> None:
        self.value(name, f"{summary}; may be repeated", type, action="append", default=[])

    def switch(self, name: str, summary: str, **rest: Any) -> None:
        self._add(name, help=summary, action="store_true", **rest)

    def file(self, names: str, summary: str, **rest: Any) -> None:
        self.value(names, summary, metavar="FILE", **rest)


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "meshplan",
        description="Plans how to train a PyTorch model on a cluster.\n"
        "Exit status: 0 done, 2 bad input, 3 no plan fits, 1 anything else.",
    )
    parser.add_argument("--version", action="version", version=f"meshplan {meshplan.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, takes_model: bool = True) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        subparser = commands.add_parser(name, help=summary, description=description)
        if takes_model:
            _add_model(subparser, "model", nargs="?")
            _add_common(_Options(subparser))
        return subparser

    add = _Options(command("capture", "record a model as a graph, without its weights"))
    add.file("-o --output", "JSON if it ends in .json")
    add.switch("--upload", "store it on the server, and print its fingerprint")

    add = _Options(command("analyze", "show what each module computes and keeps on one device"))
    add.value("--device", "cpu (default), or e.g. h100-80gb", default="cpu")
    summary = "levels of modules (default: %(default)s)"
    add.value("--depth", summary, values.depth, default=DEFAULT_DEPTH)
    add.file("--plan", "a plan for the model: --nodes then shows what it does")
    add.switch("--nodes", "also list every node")
    add.switch("--measure", "run the nodes on a worker that has the device")

    plan = command("plan", "find the fastest way to train within a memory budget")
    _add_planning(add := _Options(plan), needs_cluster=True)
    _add_search(add)
    either = _Options(plan.add_mutually_exclusive_group())
    either.file("-o --output", _SAVE_HELP)
    either.switch("--curve", "show time against memory, from the smallest budget up")
    either.value("--lengths", _LENGTHS_HELP, values.lengths)
    _add_points(add)

    add = _Options(command("estimate", "predict the time and memory of your own layout"))
    add.value("--cluster", _CLUSTER_HELP, required=True)
    keys = ", ".join(StandardLayout.DESCRIPTOR.fields_by_name)
    add.value("--layout", f"of {keys}; or the same as JSON", values.layout, required=True)
    add.value("--schedule", _SCHEDULE_HELP)
    add.switch("--no-advice", "do not compare it with others, which is quicker")
    _add_training(add)
    add.file("-o --output", _SAVE_HELP)

    add = _Options(command("fit", "show the step time on each size of cluster that fits"))
    add.value("--device", "a preset such as h100-80gb, or a cluster file", required=True)
    add.value("--devices-per-node", "default: 8", values.positive, default=8)
    add.value("--max-devices", "the most to try", values.positive, required=True)
    _add_training(add)
    _add_search(add)

    add = _Options(command("choose", "find the cheapest nodes that finish a job in time"))
    summary = "up to so many nodes, at this price for a device and hour; may be repeated"
    add.value("--offer", summary, values.offer, action="append", required=True)
    add.value("--steps", "of the whole job", values.positive, required=True)
    add.value("--deadline", "for all steps, such as 12h (default: none)", values.seconds)
    add.value("--lora-rank", "with --hf-config: train LoRA adapters of this rank", values.positive)
    add.repeated("--lora-target", "a module to adapt, or all-linear (default: PEFT's)", str)
    add.file("--plot", "also draw cost against time, as HTML", dest="output")
    _add_training(add)
    _add_search(add)

    add = _Options(command("verify", "train with a plan on local processes, beside plain PyTorch"))
    add.file("--plan", "a saved plan; without it, one is made")
    add.value("--steps", "default: 1", values.positive, default=1)
    _add_planning(add, needs_cluster=False)
    _add_search(add, with_target=False)

    summary = "show a plan, or compare two, in one HTML file"
    _add_report(command("report", summary, takes_model=False))
    _add_plans(command("plans", "list a server's plans", takes_model=False))
    _add_solve(commands.add_parser("solve", help="run a solver alone, on a problem from a file"))
    commands.add_parser("serve", help="run a server; `serve --help` lists its flags")
    return parser


def _add_solve(parser: argparse.ArgumentParser) -> None:
    problem = parser.add_subparsers(dest="problem", metavar="PROBLEM", required=True).add_parser

    add = _Options(problem("chain", help="the fastest checkpointing of a chain within a budget"))
    add.file("file", "JSON with budget, ftime, btime, x, xbar, ftmp and btmp")
    add.switch("--json", _JSON_HELP)

    add = _Options(problem("strategies", help="a strategy for each node, within a memory limit"))
    add.file("file", "JSON in the IOPDDL contest's format, plain or gzipped")
    summary = "then take the best so far; it includes reading the file (default: 60)"
    add.value("--time-limit", summary, values.seconds, default=60)
    add.switch("--json", _JSON_HELP)


def _add_report(parser: argparse.ArgumentParser) -> None:
    add = _Options(parser)
    add.value("plan", "a plan's file, or the first digits of a stored plan's id", metavar="PLAN")
    add.value("other", "a second plan: what differs is shown first", metavar="OTHER", nargs="?")
    add.file("-o --output", "- is stdout (default: report.html)", default="report.html")
    add.file("--trace", "also write the predicted step as JSON that Perfetto opens")
    add.switch("--curve", "also plan for other budgets")
    _add_points(add)
    add.value("--lengths", _LENGTHS_HELP, values.lengths)
    add.value("--time-limit", "for each further plan", values.seconds)
    _add_model(parser, "--model")
    _add_common(add)


def _add_points(add: _Options) -> None:
    add.value("--points", "of the curve (default: 8)", values.points, default=8)


def _add_plans(parser: argparse.ArgumentParser) -> None:
    _add_common(add := _Options(parser))
    add.value("--graph", "only those of this graph", default="", metavar="FINGERPRINT")
    add.repeated("--label", "only those with this label", values.label)
    add.value("--limit", "the newest N (default: 50)", values.positive, default=50)
    actions = parser.add_subparsers(dest="action", metavar="ACTION")

    def action(name: str, summary: str) -> _Options:
        add = _Options(actions.add_parser(name, help=summary))
        add.value("id", "a plan's id, or its first digits", metavar="ID")
        _add_common(add, default=argparse.SUPPRESS)  # They may come before the action too.
        return add

    add = action("show", "show a plan, with its labels and runs")
    add.file("-o --output", "also save it for training")
    action("delete", "delete a plan")
    add = action("report", "note how a plan did in a real run")
    add.value("--run-id", "such as the scheduler's job id", required=True, metavar="NAME")
    add.value("--step-seconds", "of a steady step", values.seconds)
    add.value("--peak-bytes", "of the fullest device", values.size)
    add.switch("--out-of-memory", "the run failed for lack of memory")


def _add_training(add: _Options) -> None:
    add.value("--memory-budget", "such as 72GiB (default: what fits the device)", metavar="SIZE")
    add.value("--optimizer", "such as adamw (default), adamw-fused, sgd or none", default="adamw")
    add.value("--precision", "bf16-mixed or fp8 (default: the model's own dtypes)")
    add.switch("--per-micro-batch", "let batch statistics be taken over each micro-batch")
    add.switch("--compile", "fuse cheap operators with torch.compile")
    add.switch("--accumulate", "leave room for the gradients of earlier steps")
    add.value("--time-limit", "or 2min; then the best plan so far", values.seconds)
    add.repeated("--label", "keep the plan on the server under this label", values.label)


def _add_search(add: _Options, with_target: bool = True) -> None:
    add.value("--micro-batches", "parts of the batch (default: searched)", values.positive)
    if with_target:
        add.value("--target", "only the layouts of torchtitan, megatron or deepspeed")


def _add_planning(add: _Options, needs_cluster: bool) -> None:
    add.value("--cluster", _CLUSTER_HELP, required=needs_cluster)
    add.value("--mesh", "axis sizes, outermost first, such as 8x8 (default: searched)", values.mesh)
    _add_training(add)
    add.value("--schedule", _SCHEDULE_HELP)
    add.value(
        "--host-memory",
        "of each node, for activations and parameters (default: none)",
        metavar="SIZE",
    )
    summary = (
        "fix a choice: placement=S1R, storage=sharded|replicated|host, "
        "keep=all|matmul|attention|input, offload=yes|no, input=S0S1R or queries=S0RS1R"
    )
    add.repeated("--pin", summary, values.pin)
    add.switch("--measure", "first run the plan's nodes on a device worker")


def _add_model(parser: argparse.ArgumentParser, name: str, nargs: str | None = None) -> None:
    add = _Options(parser.add_argument_group("the model, as MODEL or --hf-config"))
    summary = (
        "a graph file, a stored graph's fingerprint, "
        "or a module:function that returns (model, args, kwargs)"
    )
    add.value(name, summary, nargs=nargs, metavar="MODEL")
    add.value("--hf-config", "a Hugging Face config.json, or its folder", metavar="PATH")
    add.value("--batch", "sequences in the global batch", values.positive)
    add.value("--seq", "tokens in each sequence, such as 8k", values.positive)
    add.repeated("--pad", "an argument that may be smaller, such as labels=-100", values.pad)


def _add_common(add: _Options, default: str | None = None) -> None:
    add.switch("--json", _JSON_HELP, default=default)
    summary = "default: MESHPLAN_SERVER, or a private server"
    add.value("--server", summary, metavar="HOST:PORT", default=default)
