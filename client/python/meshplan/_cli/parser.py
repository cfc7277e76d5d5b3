"""The command line's syntax."""

import argparse
import functools
import re
from collections.abc import Callable

from meshplan._render.analysis import DEFAULT_DEPTH

_PLAN_EXAMPLES = """examples:
  meshplan plan --hf-config config.json --batch 64 --seq 4096 --cluster h100-80gb:8x8
  meshplan plan graph.pb --cluster a100-40gb:1x8 --memory-budget 30GiB --output plan.pb
  meshplan plan train:example --cluster cpu:1x4 --mesh 2x2 --pin '*.mlp:keep=input'"""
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
    add = plan.add_mutually_exclusive_group().add_argument
    add("-o", "--output", metavar="FILE", help="save it for training; JSON if it ends in .json")
    add(
        "--curve", action="store_true", help="show time against memory, from the smallest budget up"
    )
    plan.add_argument(
        "--points", type=_points, default=8, metavar="N", help="of the curve (default: 8)"
    )

    verify = command(
        "verify", "train with a plan on local processes, beside plain PyTorch", _VERIFY_EXAMPLES
    )
    verify.add_argument("--plan", metavar="FILE", help="a saved plan; without it, one is made")
    verify.add_argument("--steps", type=_positive, default=1, metavar="N", help="default: 1")
    _add_planning(verify, needs_cluster=False)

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


def _add_planning(parser: argparse.ArgumentParser, needs_cluster: bool) -> None:
    add = parser.add_argument
    add("--cluster", required=needs_cluster, help="PRESET:NODESxDEVICES, such as h100-80gb:8x8")
    add("--mesh", type=_mesh, help="axis sizes, outermost first, such as 8x8 (default: searched)")
    add("--memory-budget", metavar="SIZE", help="such as 72GiB (default: 90%% of the device)")
    add("--host-memory", metavar="SIZE", help="of each node, for offload (default: no offload)")
    add("--optimizer", default="adamw", help="adamw (default), sgd or none")
    add("--micro-batches", type=int, metavar="N", help="only 1 is supported")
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
    add("--time-limit", type=_seconds, metavar="SECONDS", help="then take the best plan so far")
    add("--measure", action="store_true", help="first run the plan's nodes on a device worker")
    _add_label(parser, "keep the plan on the server under this label")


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
