"""Prints results on standard output, and progress on standard error if that is a terminal."""

import contextlib
import copy
import json
import sys
from collections.abc import Iterator
from typing import Any

from google.protobuf import json_format
from rich.console import Console, RenderableType
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from meshplan._formats.plan import Plan
from meshplan._render.text import WIDTH, duration, plain
from meshplan._service.operation import OnProgress
from meshplan.v1 import plan_pb2, planner_pb2


def as_json(message: Any, with_defaults: bool = True) -> dict[str, Any]:
    return json_format.MessageToDict(
        message,
        preserving_proto_field_name=True,
        always_print_fields_with_no_presence=with_defaults,
        unquote_int64_if_possible=True,  # type: ignore[call-arg]  # The stubs lag behind.
    )


def summary_of(plan: Plan) -> plan_pb2.Plan:
    """A copy of the plan without the parts that are too long to print."""
    summary = copy.deepcopy(plan.proto)
    summary.ClearField("program")
    summary.ClearField("nodes")
    return summary


def print_json(message: Any, with_defaults: bool = True) -> None:
    print(json.dumps(as_json(message, with_defaults), indent=2))


def show(renderable: RenderableType) -> None:
    if sys.stdout.isatty():
        console = Console(highlight=False)
        console.print(renderable, width=min(console.width, WIDTH))
    else:
        print(plain(renderable))


@contextlib.contextmanager
def progress_line(activity: str) -> Iterator[OnProgress | None]:
    """A line that is gone afterwards. It yields how to update it, or None off a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    columns = (SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as line:
        task = line.add_task(activity)
        yield lambda progress: line.update(task, description=_describe(progress), refresh=True)


def _describe(progress: planner_pb2.Progress) -> str:
    known = planner_pb2.Phase.DESCRIPTOR.values_by_number.get(progress.phase)
    parts = [known.name.removeprefix("PHASE_").lower() if known else "planning"]
    if progress.queue_position:
        parts.append(f"place {progress.queue_position}")
    if progress.HasField("best_step_seconds"):
        parts.append(f"best step {duration(progress.best_step_seconds)}")
    if progress.HasField("gap"):
        parts.append(f"gap {progress.gap:.1%}")
    return ", ".join(parts)
