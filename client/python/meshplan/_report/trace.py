"""A plan's predicted step in the Trace Event Format, which Perfetto opens."""

from collections.abc import Iterator
from typing import Any

from meshplan._render import facts
from meshplan._report import schedule
from meshplan.v1 import plan_pb2

Event = dict[str, Any]


def trace_of(plan: plan_pb2.Plan) -> dict[str, Any]:
    return {"traceEvents": [*_segments(plan), *_passes(plan)], "displayTimeUnit": "ms"}


def _segments(plan: plan_pb2.Plan) -> Iterator[Event]:
    """One after the other, as if nothing waited, with the most that is live in each."""
    yield _name("process", 1, 0, "the segments, one after the other")
    start = 0.0
    for period in plan.timeline:
        name = f"{facts.pass_of(period)} {period.module}".strip()
        yield _slice(1, 0, name, start, start + period.seconds)
        live = facts.memory_by_kind(period.peak_by_kind)
        yield {"ph": "C", "pid": 1, "name": "live bytes", "ts": 1e6 * start, "args": live}
        start += period.seconds


def _passes(plan: plan_pb2.Plan) -> Iterator[Event]:
    if not (passes := schedule.simulate(plan)):
        return
    yield _name("process", 2, 0, "the pipeline")
    for mesh in range(meshes := facts.meshes(plan)):
        yield _name("thread", 2, mesh + 1, f"mesh {mesh}, {facts.part_of(plan, mesh).device.name}")
    for each in passes:
        direction = "backward" if each.is_backward else "forward"
        name = f"{direction} of stage {each.stage}, micro-batch {each.micro_batch}"
        yield _slice(2, each.stage % meshes + 1, name, each.start, each.end)


def _slice(process: int, thread: int, name: str, start: float, end: float) -> Event:
    times = {"ts": 1e6 * start, "dur": 1e6 * (end - start)}
    return {"ph": "X", "pid": process, "tid": thread, "name": name} | times


def _name(kind: str, process: int, thread: int, name: str) -> Event:
    return {
        "ph": "M",
        "pid": process,
        "tid": thread,
        "name": f"{kind}_name",
        "args": {"name": name},
    }
