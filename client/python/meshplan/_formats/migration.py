"""Gives a stored plan what its format lacks.

A plan without actions names its schedule, and its promise holds for just the order that the name
stood for. So these orders are part of that format, and never change with the server's schedules. A
plan without waits was promised for exchanges that wait at once.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import product

from meshplan._formats import structure
from meshplan._formats.actions import BACKWARD, EXCHANGE, FORWARD, MAX_PASSES, RECEIVES, WAIT
from meshplan.v1 import plan_pb2, program_pb2

_Pass = tuple[program_pb2.ActionKind, int, int]  # With its stage and its micro-batch.
_Slot = tuple[list[_Pass], list[_Pass]]  # What runs, and whose inputs come in the exchange after.


def migrate(plan: plan_pb2.Plan) -> None:
    """Changes it in place. A damaged schedule gets no actions, which `actions.check` reports."""
    if plan.stages and plan.micro_batches > 1 and not plan.schedule:
        plan.schedule = "1F1B"
    for other in plan.runners_up:
        if not other.HasField("fits"):
            _say_if_it_fits(other, plan)
    for program in (plan.program, plan.program.evaluation):
        if program.schedule.kind:
            _list_actions(program)
        for own in program.schedule.actions:
            if not any(action.kind == WAIT for action in own.actions):
                _add_waits(own)


def _say_if_it_fits(other: plan_pb2.RunnerUp, plan: plan_pb2.Plan) -> None:
    """A mesh of larger devices has more than the plan's budget, which only the reason told."""
    says_not = other.reason.startswith("does not fit")
    is_within = other.peak_bytes <= plan.memory_budget or bool(plan.cluster.parts)
    other.fits = bool(other.step_seconds) and is_within and not says_not
    if not (other.fits or says_not):
        other.reason = f"does not fit, and {other.reason}"


def _list_actions(program: program_pb2.Program) -> None:
    schedule, stages = program.schedule, len(program.stages)
    meshes, count = structure.mesh_count(program), structure.micro_batch_count(program)
    schedule.ClearField("kind")
    schedule.ClearField("actions")
    schedule.rows = _count_rows(program)
    for mesh in range(meshes) if meshes <= stages <= MAX_PASSES // count else ():
        _write(_slots(mesh, meshes, stages, count), stages, schedule.actions.add())


def _add_waits(own: program_pb2.ActionList) -> None:
    listed = [*own.actions]
    own.ClearField("actions")
    for action in listed:
        own.actions.append(action)
        if action.kind == EXCHANGE:
            own.actions.add(kind=WAIT)


def _count_rows(program: program_pb2.Program) -> int:
    tensors = [value for value in program.inputs if value.kind in structure.USER_KINDS]
    padded = [value for value in tensors if value.HasField("pad")]
    sizes = Counter(size for value in padded or tensors for size in value.type.shape[:1])
    return max(sizes, key=lambda size: (size > 1, sizes[size]), default=1)


def _write(slots: Iterator[_Slot], stages: int, into: program_pb2.ActionList) -> None:
    last = {FORWARD: stages - 1, BACKWARD: 0}
    for runs, receives in slots:
        posted = [(RECEIVES[k], s, i) for k, s, i in receives if s != stages - 1 - last[k]]
        for kind, stage, index in runs + posted:
            into.actions.add(kind=kind, stage=stage, micro_batch=index)
        if posted or any(stage != last[kind] for kind, stage, _ in runs):
            into.actions.add(kind=EXCHANGE)


def _slots(mesh: int, meshes: int, stages: int, count: int) -> Iterator[_Slot]:
    own = range(mesh, stages, meshes)
    if meshes == 1 or count == 1:
        order = [*product([FORWARD], own), *product([BACKWARD], own[::-1])]
        for index, (kind, stage) in product(range(count), order):
            yield from (([], [(kind, stage, index)]), ([(kind, stage, index)], []))
    elif stages == meshes:
        passes = [*product((FORWARD, BACKWARD), own, range(count))]
        passes.sort(key=lambda x: x[2] + (stages - mesh - 0.5) * (x[0] == BACKWARD))
        yield from (
            (passes[max(at - 1, 0) : at], passes[at : at + 1]) for at in range(len(passes) + 1)
        )
    else:
        slots = defaultdict[int, _Slot](lambda: ([], []))
        for each in product((FORWARD, BACKWARD), own, range(count)):
            sender = each[1] + (1 if each[0] == BACKWARD else -1)
            slots[_interleaved_time(each, meshes, stages)][0].append(each)
            slots[_interleaved_time((each[0], sender, each[2]), meshes, stages)][1].append(each)
        yield from (slots[time] for time in sorted(slots))


def _interleaved_time(each: _Pass, meshes: int, stages: int) -> int:
    kind, stage, index = each
    later_meshes = meshes - 1 - stage % meshes
    earlier_stages = (stages - 1 - stage if kind == BACKWARD else stage) // meshes
    turn = index // meshes * stages + earlier_stages * meshes + index % meshes
    warm_up, steady = stages - meshes + 2 * later_meshes, stages + 2 * later_meshes
    if kind == BACKWARD:
        return steady + 2 * turn + 1
    return stage % meshes + turn if turn < warm_up else steady + 2 * (turn - warm_up)
