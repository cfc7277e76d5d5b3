"""The command line's syntax."""

import argparse
import functools
import json
import re
from collections.abc import Callable

from meshplan._render.analysis import DEFAULT_DEPTH
from meshplan.v1.layout_pb2 import StandardLayout

_PLAN_EXAMPLES = """examples:
  meshplan plan --hf-config config.json --batch 64 --seq 4096 --cluster h100-80gb:8x8
  meshplan plan graph.pb --cluster a100-40gb:1x8 --memory-budget 30GiB --output plan.pb
  meshplan plan train:example --cluster cpu:1x4 --mesh 2x2 --pin '*.mlp:keep=input'"""
_ESTIMATE_EXAMPLES = """examples:
  meshplan estimate graph.pb --cluster h100-80gb:8x8 --layout fsdp=16,tp=4,micro_batch=1
  meshplan estimate graph.pb --cluster cluster.yaml --layout dp=8,zero=1,pp=8,recompute=full"""
_FIT_EXAMPLES = """examples:
  meshplan fit graph.pb --device h100-80gb --max-devices 256 --precision bf16-mixed"""
_CLUSTER_HELP = "PRESET:NODESxDEVICES, such as h100-80gb:8x8, or a YAML or JSON file"
_VERIFY_EXAMPLES = """examples:
  meshplan verify train:small_example --cluster cpu:1x4 --mesh 2x2
  meshplan verify train:small_example --plan plan.pb --steps 3"""

_ANSWERS = {"yes": True, "true": True, "on": True, "no": False, "false": False, "off": False}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="meshplan",
        description="Plans how to train a PyTorch model on a cluster.",
        epilog="Exit status: 0 done, 2 bad input, 3 no plan fits, 1 anything else.",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, examples: str | None = None) -> argparse.ArgumentParser:
        subparser = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=examples,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # A later option would change what an abbreviation means.
        )
        _add_shared(subparser)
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
        type=_depth,
        default=DEFAULT_DEPTH,
        metavar="N",
        help="levels of modules (default: %(default)s)",
    )
    add("--plan", metavar="FILE", help="a plan for the model: --nodes then shows what it does")
    add("--nodes", action="store_true", help="also list every node")
    add("--measure", action="store_true", help="run the nodes on a worker that has the device")

    plan = command("plan", "find the fastest way to train within a memory budget", _PLAN_EXAMPLES)
    _add_planning(plan, needs_cluster=True)
    _add_search(plan)
    add = plan.add_mutually_exclusive_group().add_argument
    add("-o", "--output", metavar="FILE", help="save it for training; JSON if it ends in .json")
    add(
        "--curve", action="store_true", help="show time against memory, from the smallest budget up"
    )
    plan.add_argument(
        "--points", type=_points, default=8, metavar="N", help="of the curve (default: 8)"
    )

    estimate = command(
        "estimate", "predict the time and memory of your own layout", _ESTIMATE_EXAMPLES
    )
    add = estimate.add_argument
    add("--cluster", required=True, help=_CLUSTER_HELP)
    add(
        "--layout",
        type=_layout,
        required=True,
        metavar="KEY=VALUE,...",
        help=f"of {', '.join(StandardLayout.DESCRIPTOR.fields_by_name)}; or the same as JSON",
    )
    add("--no-advice", action="store_true", help="do not compare it with others, which is quicker")
    _add_training(estimate)
    add("-o", "--output", metavar="FILE", help="save it for training; JSON if it ends in .json")

    fit = command("fit", "show the step time on each size of cluster that fits", _FIT_EXAMPLES)
    add = fit.add_argument
    add("--device", required=True, help="a preset such as h100-80gb, or a cluster file")
    add("--devices-per-node", type=_positive, default=8, metavar="N", help="default: 8")
    add("--max-devices", type=_positive, required=True, metavar="N", help="the most to try")
    _add_training(fit)
    _add_search(fit)

    verify = command(
        "verify", "train with a plan on local processes, beside plain PyTorch", _VERIFY_EXAMPLES
    )
    verify.add_argument("--plan", metavar="FILE", help="a saved plan; without it, one is made")
    verify.add_argument("--steps", type=_positive, default=1, metavar="N", help="default: 1")
    _add_planning(verify, needs_cluster=False)
    _add_search(verify, with_target=False)

    _add_plans(commands.add_parser("plans", help="list a server's plans", allow_abbrev=False))

    solve = commands.add_parser("solve", help="run a solver alone, on a problem from a file")
    problems = solve.add_subparsers(dest="problem", metavar="PROBLEM", required=True)
    chain = problems.add_parser(
        "chain", help="the fastest checkpointing of a chain within a budget", allow_abbrev=False
    )
    add = chain.add_argument
    add("file", metavar="FILE", help="JSON with budget, ftime, btime, x, xbar, ftmp and btmp")
    add("--json", action="store_true", help="print the result as JSON")

    commands.add_parser("serve", help="run a server; `serve --help` lists its flags")
    return parser


def _add_plans(parser: argparse.ArgumentParser) -> None:
    _add_common(parser)
    add = parser.add_argument
    add("--graph", default="", metavar="FINGERPRINT", help="only those of this graph")
    _add_label(parser, "only those with this label")
    add("--limit", type=_positive, default=50, metavar="N", help="the newest N (default: 50)")
    actions = parser.add_subparsers(dest="action", metavar="ACTION")

    def action(name: str, summary: str) -> Callable[..., object]:
        subparser = actions.add_parser(name, help=summary, allow_abbrev=False)
        subparser.add_argument("id", metavar="ID", help="a plan's id, or its first digits")
        _add_common(subparser, default=argparse.SUPPRESS)  # They may come before the action too.
        return subparser.add_argument

    action("show", "show a plan, with its labels and runs")(
        "-o", "--output", metavar="FILE", help="also save it for training"
    )
    action("delete", "delete a plan")
    note = action("report", "note how a plan did in a real run")
    note("--run-id", required=True, metavar="NAME", help="such as the scheduler's job id")
    note("--step-seconds", type=_seconds, metavar="SECONDS", help="of a steady step")
    note("--peak-bytes", type=int, metavar="N", help="of the fullest device")
    note("--out-of-memory", action="store_true", help="the run failed for lack of memory")


def _add_label(parser: argparse.ArgumentParser, summary: str) -> None:
    parser.add_argument(
        "--label",
        type=_label,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help=f"{summary}; may be repeated",
    )


def _add_training(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--memory-budget", metavar="SIZE", help="such as 72GiB (default: 90%% of the device)")
    add("--optimizer", default="adamw", help="adamw (default), sgd or none")
    add("--precision", help="bf16-mixed (default: the model's own dtypes)")
    add("--time-limit", type=_seconds, metavar="SECONDS", help="then take the best plan so far")
    _add_label(parser, "keep the plan on the server under this label")


def _add_search(parser: argparse.ArgumentParser, with_target: bool = True) -> None:
    add = parser.add_argument
    add("--micro-batches", type=int, metavar="N", help="parts of the batch (default: searched)")
    if with_target:
        add("--target", help="only the layouts of torchtitan, megatron or deepspeed")


def _add_planning(parser: argparse.ArgumentParser, needs_cluster: bool) -> None:
    add = parser.add_argument
    add("--cluster", required=needs_cluster, help=_CLUSTER_HELP)
    add("--mesh", type=_mesh, help="axis sizes, outermost first, such as 8x8 (default: searched)")
    _add_training(parser)
    add("--host-memory", metavar="SIZE", help="of each node, for offload (default: no offload)")
    add(
        "--pin",
        type=_pin,
        action="append",
        default=[],
        metavar="PATTERN:KEY=VALUE",
        help="fix a choice: placement=S1R, storage=sharded|replicated, "
        "keep=all|matmul|attention|input, offload=yes|no, input=S0S1R or queries=S0RS1R; "
        "may be repeated",
    )
    add("--measure", action="store_true", help="first run the plan's nodes on a device worker")


def _add_shared(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the model, as MODEL or --hf-config").add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a graph file, a stored graph's fingerprint, "
        "or a module:function that returns (model, args, kwargs)",
    )
    add("--hf-config", metavar="PATH", help="a Hugging Face config.json, or its folder")
    add("--batch", type=_positive, metavar="N", help="sequences in the global batch")
    add("--seq", type=_positive, metavar="N", help="tokens in each sequence")
    _add_common(parser)


def _add_common(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    add = functools.partial(parser.add_argument, default=default)
    add("--json", action="store_true", help="print the result as JSON")
    add("--server", metavar="HOST:PORT", help="default: MESHPLAN_SERVER, or a private server")


def _label(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name.strip() or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not like team=vision")
    return name.strip(), value.strip()


def _positive(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 999999999")
    return int(text)


def _depth(text: str) -> int:
    if not re.fullmatch(r"0*[0-9]{1,2}", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 99")
    return int(text)


def _points(text: str) -> int:
    if not 2 <= _positive(text) <= 100:
        raise argparse.ArgumentTypeError(f"{text!r} is not from 2 to 100")
    return int(text)


def _mesh(text: str) -> list[int]:
    return [
        _positive(size) for size in re.split("[xX,\N{MULTIPLICATION SIGN}]", text.strip("()[], "))
    ]


def _seconds(text: str) -> float:
    try:
        return float(text.removesuffix("s"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds") from None


def _layout(text: str) -> object:
    """The client checks the keys and their values."""
    if text.lstrip().startswith("{"):
        try:
            return json.loads(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from None
    layout: dict[str, int | str] = {}
    for choice in re.sub(r"\s*=\s*", "=", text.lower()).replace(",", " ").split():
        key, _, value = choice.partition("=")
        key = key.replace("-", "_")
        if not value or key in layout:
            fault = "is given twice" if value else "is not like tp=8"
            raise argparse.ArgumentTypeError(f"{key!r} {fault}")
        layout[key] = int(value) if value.isdecimal() else _ANSWERS.get(value, value)
    return layout


def _pin(text: str) -> tuple[str, dict[str, str | bool]]:
    pattern, _, choices = text.rpartition(":")
    pairs = [choice.partition("=") for choice in choices.split(",")]
    if not pattern or not all(value for _, _, value in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is not like '*.mlp:keep=input'")
    pin: dict[str, str | bool] = {key.strip(): value.strip() for key, _, value in pairs}
    if "offload" in pin:
        if (answer := _ANSWERS.get(str(pin["offload"]).lower())) is None:
            raise argparse.ArgumentTypeError(f"in {text!r}, offload must be yes or no")
        pin["offload"] = answer
    return pattern, pin
