"""Checks a program's actions: the list, for each mesh, of its passes and transfers in order."""

from collections import Counter
from collections.abc import Iterator

from meshplan._errors import InvalidRequest, require
from meshplan._formats import structure
from meshplan.v1 import program_pb2

FORWARD, BACKWARD = program_pb2.ACTION_KIND_FORWARD, program_pb2.ACTION_KIND_BACKWARD
BACKWARD_WEIGHTS = program_pb2.ACTION_KIND_BACKWARD_WEIGHTS
GATHER, REDUCE = program_pb2.ACTION_KIND_GATHER, program_pb2.ACTION_KIND_REDUCE
EXCHANGE, WAIT = program_pb2.ACTION_KIND_EXCHANGE, program_pb2.ACTION_KIND_WAIT
RECEIVES = {  # By the pass that reads what it receives.
    FORWARD: program_pb2.ACTION_KIND_RECEIVE_INPUT,
    BACKWARD: program_pb2.ACTION_KIND_RECEIVE_GRADIENT,
}
# From an action's stage to the next on the way of its micro-batch.
DIRECTIONS = {FORWARD: 1, BACKWARD: -1, RECEIVES[FORWARD]: 1, RECEIVES[BACKWARD]: -1}
MAX_PASSES = 1 << 20  # Stages times micro-batches.

_Transfer = tuple[int, int, int]  # The receiving stage, the micro-batch and the direction.


def check(program: program_pb2.Program) -> None:
    """Every pass must run once, after its input has come, and no mesh may wait for ever."""
    schedule, stages, meshes = program.schedule, len(program.stages), structure.mesh_count(program)
    counts = schedule.meshes, schedule.micro_batches, schedule.rows
    require(min(counts) >= 0, "its counts cannot be negative")
    require(
        len(schedule.actions) == meshes and stages % meshes == 0 and (meshes > 1) == (stages > 1),
        f"it has {len(schedule.actions)} lists of actions for {stages} stages on {meshes} meshes",
    )
    exchanges = [_exchanges(program, mesh) for mesh in range(meshes)]
    ready, unmet = [*range(meshes)], [0] * meshes
    waiting: dict[_Transfer, int] = {}  # The mesh that has posted it.
    while ready:
        transfers = next(exchanges[mesh := ready.pop()], ())
        unmet[mesh] = len(transfers)
        for transfer in transfers:
            if (peer := waiting.setdefault(transfer, mesh)) != mesh:
                del waiting[transfer]
                unmet[peer], unmet[mesh] = unmet[peer] - 1, unmet[mesh] - 1
                ready += (each for each in (peer, mesh) if not unmet[each])
    for (stage, index, _), mesh in waiting.items():
        raise InvalidRequest(
            f"mesh {mesh} would wait for ever for micro-batch {index} to reach stage {stage}"
        )


def stages_that_reduce_late(program: program_pb2.Program, mesh: int) -> set[int]:
    return {x.stage for x in program.schedule.actions[mesh].actions if x.kind == REDUCE}


def _exchanges(program: program_pb2.Program, mesh: int) -> Iterator[set[_Transfer]]:
    """The transfers of each exchange with other meshes. It also checks the mesh's own order."""
    stages, own = range(len(program.stages)), structure.local_stages(program, mesh)
    count, late = structure.micro_batch_count(program), stages_that_reduce_late(program, mesh)
    deferring = {x for x in own if any(each.deferred for each in program.stages[x].segments)}
    done = Counter[tuple[int, int]]()  # By kind and stage.
    queued, started, arrived = Counter[_Transfer](), Counter[_Transfer](), set[_Transfer]()

    def has_finished(stage: int) -> bool:
        passes = (FORWARD, BACKWARD, BACKWARD_WEIGHTS)[: 2 + (stage in deferring)]
        return all(done[kind, stage] == count for kind in passes)

    def is_ready(kind: program_pb2.ActionKind, stage: int, index: int) -> bool:
        if kind == GATHER:
            return index == done[FORWARD, stage] == 0
        if kind == REDUCE:
            return index == 0 and has_finished(stage)
        if kind == BACKWARD_WEIGHTS:
            return index < done[BACKWARD, stage]
        if kind not in RECEIVES:
            return kind in DIRECTIONS
        direction = DIRECTIONS[kind]
        has_input = stage - direction not in stages or (stage, index, direction) in arrived
        return has_input and (kind == FORWARD or index < done[FORWARD, stage])

    for position, action in enumerate(program.schedule.actions[mesh].actions):
        kind, stage, index = action.kind, action.stage, action.micro_batch
        if kind == EXCHANGE and queued and not started:
            started, queued = queued, Counter()
        elif kind == WAIT and started:
            # Between two of its own stages, it has both ends of a transfer.
            if with_others := {transfer for transfer, ends in started.items() if ends == 1}:
                yield with_others
            arrived.update(started)
            started = Counter()
        elif stage in own and index == done[kind, stage] and is_ready(kind, stage, index):
            done[kind, stage] += 1
            direction = DIRECTIONS.get(kind, 0)
            if direction and (receiver := stage + direction * (kind in RECEIVES)) in stages:
                queued[receiver, index, direction] += 1
        else:
            raise InvalidRequest(f"action {position} of mesh {mesh} is out of order")
    require(
        not (queued or started) and all(map(has_finished, own)),
        f"mesh {mesh} does not take {count} micro-batches through each of its stages and back",
    )
    require(deferring <= late, f"mesh {mesh} does not reduce the gradients that it defers")
