"""`meshplan solve`: a solver alone, on a problem from a file."""

import argparse
import json
import math
import subprocess
import time
from pathlib import Path
from typing import Any

from meshplan._cli import BAD_INPUT, INFEASIBLE
from meshplan._errors import Infeasible, InvalidRequest
from meshplan._formats import files
from meshplan._service.executables import find_program

_TIMES, _SIZES = ("ftime", "btime"), ("x", "xbar", "ftmp", "btmp")
_LONGEST_START_SECONDS = 1.0


def solve(options: argparse.Namespace) -> None:
    {"chain": _solve_chain, "strategies": _solve_strategies}[options.problem](options)


def _solve_chain(options: argparse.Namespace) -> None:
    try:
        numbers = _read_chain(Path(options.file).read_bytes())
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{options.file}: {error}") from None
    result = _run(options, input=" ".join(map(str, numbers)))
    if (least := result.get("min_budget")) is not None:
        message = f"no sequence fits in {numbers[0]}; the smallest budget that fits is {least}"
        raise Infeasible(message, least)
    if not options.json:
        print(f"time {result['time']}\n{' '.join(result['sequence'])}")


def _solve_strategies(options: argparse.Namespace) -> None:
    limit = options.time_limit
    if not 0 < limit < math.inf:
        raise InvalidRequest(f"--time-limit is {limit:g}, but must be a positive number of seconds")
    # Starting Python counts too. It kept one core busy, so the processor's clock tells how long.
    started = min(time.process_time(), limit / 2, _LONGEST_START_SECONDS)
    with Path(options.file).open("rb") as file:
        result = _run(options, str(limit - started), stdin=file)
    if (least := result.get("min_usage_limit")) is not None:
        message = f"no strategies fit; the smallest usage_limit that fits is {least}"
        raise Infeasible(message, int(least))
    if not options.json:
        cost, bound = int(result["cost"]), int(result["lower_bound"])
        gap = "optimal" if cost == bound else f"{(cost - bound) / max(abs(cost), 1):.3%} below"
        print(f"cost {cost}\nlower bound {bound} ({gap})")
        print(*result["strategies"])


def _run(options: argparse.Namespace, *arguments: str, **source: Any) -> Any:
    """The solver's result, which it prints if JSON is asked for."""
    command = [find_program("meshplan-solve"), options.problem, *arguments]
    run = subprocess.run(command, text=True, capture_output=True, **source)
    if run.returncode == BAD_INPUT:
        raise InvalidRequest(f"{options.file}: {run.stderr.strip()}")
    if run.returncode not in (0, INFEASIBLE):
        raise RuntimeError(f"the solver failed with status {run.returncode}: {run.stderr.strip()}")
    result = json.loads(run.stdout)
    if options.json:
        print(json.dumps(result))
    return result


def _read_chain(data: bytes) -> list[float]:
    """The budget, and each list after its length. The solver checks how they fit together."""
    fields = files.parse_json(data)
    if not isinstance(fields, dict):
        raise ValueError(f"it must be one JSON object, with budget, {', '.join(_TIMES + _SIZES)}")
    for name in ("budget", *_TIMES, *_SIZES):
        if name not in fields:
            raise ValueError(f"{name} is missing")
    numbers = [_number("budget", fields["budget"], whole=True)]
    for name in _TIMES + _SIZES:
        if not isinstance(entries := fields[name], list):
            raise ValueError(f"{name} must be a list of numbers")
        numbers.append(len(entries))
        numbers += (_number(f"{name}[{i}]", x, name in _SIZES) for i, x in enumerate(entries))
    return numbers


def _number(field: str, value: object, whole: bool) -> float:
    limit = 2**63 - 1 if whole else 1e300
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= limit:
        shown = json.dumps(value)[:40]
        raise ValueError(f"{field} is {shown}, but must be a number from 0 to {limit:.3g}")
    if whole and value != int(value):
        raise ValueError(f"{field} is {value}, but must be a whole number")
    return int(value) if whole else value
