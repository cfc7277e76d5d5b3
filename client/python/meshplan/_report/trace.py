"""A plan's predicted step in the Trace Event Format, which Perfetto opens.

Each mesh is a process, and its host and each of its streams a thread. A pass has its segments
inside it.
"""

from collections.abc import Iterator
from typing import Any

from meshplan._render import facts
from meshplan._report.activities import activities_of, describe_pass
from meshplan.v1 import plan_pb2

Event = dict[str, Any]

_TRACKS = {
    plan_pb2.TRACK_HOST: "host",
    plan_pb2.TRACK_COMPUTE: "compute",
    plan_pb2.TRACK_GATHER: "gather",
    plan_pb2.TRACK_REDUCE: "reduce",
    plan_pb2.TRACK_PIPELINE: "exchange",
}


def trace_of(plan: plan_pb2.Plan) -> dict[str, Any]:
    return {"traceEvents": [*_names(plan), *_slices(plan)], "displayTimeUnit": "ms"}


def _names(plan: plan_pb2.Plan) -> Iterator[Event]:
    def name(kind: str, mesh: int, track: int, text: str) -> Event:
        place = {"pid": mesh + 1, "tid": track}
        return {"ph": "M", **place, "name": f"{kind}_name", "args": {"name": text}}

    for mesh in range(facts.meshes(plan)):
        yield name("process", mesh, 0, f"mesh {mesh}, {facts.part_of(plan, mesh).device.name}")
    for mesh, track in sorted({(each.mesh, each.track) for each in activities_of(plan)}):
        yield name("thread", mesh, track, _TRACKS.get(track, ""))


def _slices(plan: plan_pb2.Plan) -> Iterator[Event]:
    """With a counter of the most that is live in each segment, in any micro-batch."""
    periods = {(facts.pass_of(each), each.segment): each for each in plan.timeline}
    for each in activities_of(plan):
        # Perfetto counts whole nanoseconds, and drops a slice that sticks out of another.
        start, end = round(1e9 * each.start_seconds), round(1e9 * each.end_seconds)
        place = {"pid": each.mesh + 1, "tid": each.track, "ts": start / 1e3}
        if each.track not in (plan_pb2.TRACK_HOST, plan_pb2.TRACK_COMPUTE):
            name = _TRACKS.get(each.track, "")
        elif each.HasField("segment"):
            module = periods.get(("forward", each.segment), plan_pb2.Period()).module
            name = f"{facts.pass_of(each)} {module}".strip()
        else:
            name = describe_pass(each)
        yield {"ph": "X", **place, "name": name, "dur": (end - start) / 1e3}
        period = periods.get((facts.pass_of(each), each.segment))
        is_period = each.HasField("segment") or getattr(each, "pass") == plan_pb2.PASS_UPDATE
        if period and is_period and each.track == plan_pb2.TRACK_COMPUTE:
            live = facts.memory_by_kind(period.peak_by_kind)
            yield {"ph": "C", **place, "name": "live bytes", "args": live}
