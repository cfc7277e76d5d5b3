"""When each part of a plan's predicted step runs."""

from collections import deque
from collections.abc import Iterator, Sequence

from meshplan._formats.actions import BACKWARD, DIRECTIONS, FORWARD
from meshplan._render import facts
from meshplan.v1 import plan_pb2
from meshplan.v1.plan_pb2 import TRACK_COMPUTE, Activity

_MAX_PASSES = 4096  # More would be too thin to see.
_PASSES = {FORWARD: plan_pb2.PASS_FORWARD, BACKWARD: plan_pb2.PASS_BACKWARD}


def activities_of(plan: plan_pb2.Plan) -> Sequence[Activity]:
    """A stored plan may list none. Those of its kernels then follow from its other figures."""
    return plan.activities or [*(_of_stages(plan) if plan.stages else _of_timeline(plan))]


def passes_of(plan: plan_pb2.Plan) -> list[Activity]:
    """The whole passes on the devices."""
    on_devices = (each for each in activities_of(plan) if each.track == TRACK_COMPUTE)
    return [each for each in on_devices if not each.HasField("segment")]


def is_repeated(activity: Activity) -> bool:
    """Whether each micro-batch has such a pass."""
    return getattr(activity, "pass") in (*_PASSES.values(), plan_pb2.PASS_BACKWARD_WEIGHTS)


def describe_pass(activity: Activity) -> str:
    name = facts.pass_of(activity)
    if getattr(activity, "pass") in (plan_pb2.PASS_PROLOGUE, plan_pb2.PASS_UPDATE):
        return name
    batch = f", micro-batch {activity.micro_batch}" * is_repeated(activity)
    return f"{name} of stage {activity.stage}{batch}"


def _of_timeline(plan: plan_pb2.Plan) -> Iterator[Activity]:
    start = 0.0
    for period in plan.timeline:
        each = Activity(track=TRACK_COMPUTE, segment=period.segment, start_seconds=start)
        setattr(each, "pass", getattr(period, "pass"))
        each.end_seconds = start = start + period.seconds
        yield each


def _of_stages(plan: plan_pb2.Plan) -> Iterator[Activity]:
    """Each mesh runs its passes in order, as soon as their inputs are there."""
    lists, stages = plan.program.schedule.actions, len(plan.stages)
    queues = [deque(x for x in own.actions if x.kind in _PASSES) for own in lists]
    free, awake = [0.0] * len(queues), [*range(len(queues))]
    ends: dict[tuple[int, int, int], float] = {}
    while awake:
        queue = queues[mesh := awake.pop()]
        while queue:
            kind, stage, batch = queue[0].kind, queue[0].stage, queue[0].micro_batch
            source = ends.get((kind, sender := stage - DIRECTIONS[kind], batch))
            if source is None and 0 <= sender < stages:
                break
            times = plan.stages[queue.popleft().stage]
            each = Activity(mesh=mesh, track=TRACK_COMPUTE, stage=stage, micro_batch=batch)
            setattr(each, "pass", _PASSES[kind])
            each.start_seconds = max(free[mesh], source or 0)
            seconds = times.backward_seconds if kind == BACKWARD else times.forward_seconds
            ends[kind, stage, batch] = free[mesh] = each.end_seconds = each.start_seconds + seconds
            awake.append(plan.stages[(stage + DIRECTIONS[kind]) % stages].mesh)
            if 2 * stages * batch < _MAX_PASSES:
                yield each
