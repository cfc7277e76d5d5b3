"""Runs a command, and turns its errors into a line and an exit status."""

import argparse
import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from meshplan._cli import BAD_INPUT, FAILED, INFEASIBLE, INTERRUPTED, graphs, planning
from meshplan._cli.parser import make_parser
from meshplan._cli.plans import plans
from meshplan._cli.report import report
from meshplan._cli.serve import serve
from meshplan._cli.solve import solve
from meshplan._cli.verify import verify
from meshplan._errors import Infeasible, InvalidRequest
from meshplan._render.text import printable, size

_BAD_PATH = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments:
        make_parser().print_help(sys.stderr)
        return BAD_INPUT
    if arguments[0] == "help":
        arguments = [*arguments[1:], "--help"]
    if arguments[0] == "serve":  # The server reads its own flags.
        options = argparse.Namespace(command="serve", flags=arguments[1:])
    else:
        options = make_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        for option in "output", "trace":
            _check_output(getattr(options, option, None))
        _COMMANDS[options.command](options)
        sys.stdout.flush()
    except InvalidRequest as error:
        return _fail(error, BAD_INPUT)
    except Infeasible as error:
        if options.command == "solve":  # Its sizes have no unit.
            return _fail(error, INFEASIBLE)
        if options.json:
            print(json.dumps({"min_memory_budget": error.min_memory_budget}))
        return _fail(f"{error} ({size(error.min_memory_budget)})", INFEASIBLE)
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except OSError as error:
        if error.filename is None:
            return _fail(error, FAILED)
        status = BAD_INPUT if isinstance(error, _BAD_PATH) else FAILED
        return _fail(f"{error.filename}: {error.strerror}", status)
    except (RuntimeError, ImportError) as error:
        return _fail(error, FAILED)
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0


_COMMANDS: dict[str, Callable[[argparse.Namespace], None]] = {
    "capture": graphs.capture,
    "analyze": graphs.analyze,
    "plan": planning.plan,
    "estimate": planning.estimate,
    "fit": planning.fit,
    "choose": planning.choose,
    "verify": verify,
    "report": report,
    "plans": plans,
    "solve": solve,
    "serve": lambda options: serve(options.flags),
}


def _check_output(output: str | None) -> None:
    """Fails before the work, not after it."""
    if output is not None and (Path(output).is_dir() or not Path(output).parent.is_dir()):
        raise InvalidRequest(f"the output {output} is not a file in an existing folder")


def _fail(message: object, status: int) -> int:
    lines = "\n".join(printable(line) for line in str(message).split("\n"))
    print(f"meshplan: {lines}", file=sys.stderr)
    return status
