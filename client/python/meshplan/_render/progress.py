"""Shows what a long call is doing: in one line of a terminal, or else in the log "meshplan"."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from meshplan._render.text import duration
from meshplan.v1 import planner_pb2

_log = logging.getLogger("meshplan")


@contextlib.contextmanager
def showing(activity: str) -> Iterator[Callable[[str], None] | None]:
    """The line is gone afterwards. It yields how to change its text, or None off a terminal."""
    _log.info("%s", activity)
    start = time.monotonic()
    if sys.stderr.isatty():
        columns = (SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn())
        console = Console(stderr=True)
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as line:
            task = line.add_task(activity)
            yield lambda text: line.update(task, description=text, refresh=True)
    else:
        yield None
    _log.info("%s took %s", activity, duration(time.monotonic() - start))


@contextlib.contextmanager
def progress_line(activity: str) -> Iterator[Callable[[planner_pb2.Progress], None] | None]:
    """The same for a search, whose progress it takes."""
    with showing(activity) as update:
        yield update and (lambda progress: update(_describe(progress)))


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
