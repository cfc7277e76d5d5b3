"""`meshplan solve`: a solver alone, on a problem from a file."""

import argparse
import json
import subprocess
from pathlib import Path

from meshplan import _files
from meshplan._errors import Infeasible, InvalidRequest
from meshplan._programs import find_program

_TIMES, _SIZES = ("ftime", "btime"), ("x", "xbar", "ftmp", "btmp")
_BAD_INPUT, _INFEASIBLE = 2, 3


def solve_chain(options: argparse.Namespace) -> None:
    try:
        numbers = _read_chain(Path(options.file).read_bytes())
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{options.file}: {error}") from None
    command = [find_program("meshplan-solve"), "chain"]
    run = subprocess.run(command, input=" ".join(map(str, numbers)), text=True, capture_output=True)
    if run.returncode == _BAD_INPUT:
        raise InvalidRequest(f"{options.file}: {run.stderr.strip()}")
    if run.returncode not in (0, _INFEASIBLE):
        raise RuntimeError(f"the solver failed with status {run.returncode}: {run.stderr.strip()}")
    result = json.loads(run.stdout)
    if options.json:
        print(json.dumps(result))
    if run.returncode == _INFEASIBLE:
        least = result["min_budget"]
        message = f"no sequence fits in {numbers[0]}; the smallest budget that fits is {least}"
        raise Infeasible(message, least)
    if not options.json:
        print(f"time {result['time']}\n{' '.join(result['sequence'])}")


def _read_chain(data: bytes) -> list[float]:
    """The budget, and each list after its length. The solver checks how they fit together."""
    fields = _files.parse_json(data)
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
