"""The actions that the server lists, against PyTorch's order and against each other."""

import functools
import itertools
import random

import pytest
import torch
from torch import nn
from torch.distributed.pipelining._schedule_visualizer import get_schedule_ops

import meshplan
from meshplan._formats import actions
from meshplan._render import facts
from meshplan._report import activities
from meshplan.v1 import plan_pb2
from tests import zoo
from tests.training.programs import named_program

PASSES = ("forward", "backward")


@functools.cache
def graph(rows):
    with torch.device("meta"):
        model = zoo.CrossEntropy(nn.Sequential(*(nn.Linear(8, 8) for _ in range(24))))
        return meshplan.capture(model, (torch.empty(rows, 8), torch.zeros(rows, dtype=torch.long)))


def estimate(client, meshes, each, count, **options):
    layout = {"pp": meshes, "interleave": each, "micro_batch": 2}
    return client.estimate(graph(2 * count), f"cpu:1x{meshes}", layout, advise=False, **options)


def passes(own):
    return [
        (x.stage, x.micro_batch, x.kind == actions.BACKWARD)
        for x in own.actions
        if x.kind in (actions.FORWARD, actions.BACKWARD)
    ]


def check_order(plan, name, meshes, each, count):
    theirs = get_schedule_ops(name, meshes, count, each)
    for own, expected in zip(plan.proto.program.schedule.actions, theirs, strict=True):
        assert passes(own) == [
            (x.stage_index, x.microbatch_index, "BACKWARD" in x.computation_type.name)
            for x in expected
            if x is not None and x.microbatch_index is not None and x.is_compute_op
        ]


@pytest.mark.parametrize("shape", [(2, 2, 2), (3, 4, 3), (4, 3, 12), (8, 2, 8), (5, 2, 20)])
def test_the_interleaved_order_is_pytorchs(client, shape):
    check_order(estimate(client, *shape), "Interleaved1F1B", *shape)


def test_gpipes_order_is_pytorchs_and_is_drawn(client):
    plan = estimate(client, 3, 1, 5, schedule="gpipe", optimizer="none")
    check_order(plan, "GPipe", 3, 1, 5)
    assert "on 3 such meshes, GPipe" in str(plan)
    drawn = activities.passes_of(plan.proto)
    forward, backward = ([x for x in drawn if facts.pass_of(x) == y] for y in PASSES)
    assert max(x.end_seconds for x in forward) <= min(x.start_seconds for x in backward)
    with pytest.raises(meshplan.InvalidRequest, match="takes one stage on each mesh"):
        estimate(client, 2, 2, 4, schedule="GPipe")


def shapes():
    for meshes, each in itertools.product((2, 3, 6), (1, 2, 4)):
        yield from ((meshes, each, count) for count in (1, 6, 12, *[7] * (each == 1)))
    yield from ((1, 1, 1), (1, 1, 6))


def exchanges_and_passes(program):
    others = actions.WAIT, actions.GATHER, actions.REDUCE, actions.BACKWARD_WEIGHTS
    return [[x for x in own.actions if x.kind not in others] for own in program.schedule.actions]


@pytest.mark.parametrize("name", ["1F1B", "ZeroBubble"])
def test_the_lists_get_through_in_the_order_that_the_releases_names_stood_for(client, name):
    for meshes, each, count in shapes():
        program = estimate(client, meshes, each, count, schedule=name).proto.program
        actions.check(program)
        assert gets_through(program)
        named = meshplan.Plan(plan_pb2.Plan(program=named_program(meshes, meshes * each, count)))
        assert exchanges_and_passes(program) == exchanges_and_passes(named.proto.program)
        assert program.schedule.rows == 2 * count


@pytest.mark.parametrize("name", ["1F1B", "ZeroBubble"])
@pytest.mark.parametrize("shape", [(2, 1, 7), (6, 1, 12), (3, 4, 6), (2, 2, 1), (1, 1, 3)])
def test_the_activities_are_the_step_that_was_timed(client, shape, name):
    plan = estimate(client, *shape, schedule=name).proto
    assert max(x.end_seconds for x in plan.activities) == pytest.approx(plan.step_seconds)
    drawn = activities.passes_of(plan)
    for mesh in range(shape[0]):
        for a, b in itertools.pairwise(x for x in drawn if x.mesh == mesh):
            assert a.end_seconds <= b.start_seconds
    found = {(facts.pass_of(x), x.stage, x.micro_batch): x for x in drawn}
    for stage, index in itertools.product(range(1, len(plan.stages)), range(shape[2])):
        for way, stages in zip(PASSES, ((stage - 1, stage), (stage, stage - 1)), strict=True):
            sender, receiver = (found[way, each, index] for each in stages)
            assert sender.end_seconds < receiver.start_seconds


@pytest.mark.parametrize("kind", [actions.BACKWARD_WEIGHTS, actions.REDUCE])
def test_a_list_that_would_lose_deferred_gradients_is_refused(client, kind):
    program = estimate(client, 2, 1, 4, schedule="ZeroBubble").proto.program
    own = program.schedule.actions[1].actions
    del own[max(at for at, x in enumerate(own) if x.kind == kind)]
    with pytest.raises(meshplan.InvalidRequest, match="mesh 1"):
        actions.check(program)


def gets_through(program):
    """By brute force: each mesh waits at an exchange until all of its transfers have been met."""
    stages, batches = len(program.stages), []
    for own in program.schedule.actions:
        batches.append([set()])
        for x in own.actions:
            if x.kind == actions.EXCHANGE:
                batches[-1].append(set())
            if x.kind not in actions.DIRECTIONS:
                continue
            direction = actions.DIRECTIONS[x.kind]
            stage = x.stage + direction * (x.kind in (actions.FORWARD, actions.BACKWARD))
            batches[-1][-1] |= {(stage, x.micro_batch, direction)} if 0 <= stage < stages else set()
    while met := set().union(*(a[0] & b[0] for a, b in itertools.combinations(batches, 2))):
        for own in batches:
            own[0] -= met
            own[:] = own[1:] if len(own) > 1 and not own[0] else own
    return all(own == [set()] for own in batches)


def test_lists_that_would_hang_are_refused():
    generator, verdicts = random.Random(0), set()
    for _ in range(1000):
        meshes, each = generator.choice((2, 3)), generator.choice((1, 2))
        plan = meshplan.Plan(plan_pb2.Plan(program=named_program(meshes, meshes * each, 6))).proto
        own = generator.choice(plan.program.schedule.actions).actions
        moved = own.pop(position := generator.randrange(len(own)))
        own.insert(max(position + generator.randint(-6, 6), 0), moved)
        try:
            actions.check(plan.program)
        except meshplan.InvalidRequest as error:
            if "for ever" not in str(error):
                continue
            verdicts.add(False)
            assert not gets_through(plan.program)
        else:
            verdicts.add(True)
            assert gets_through(plan.program)
    assert verdicts == {False, True}


def test_an_unknown_schedule_and_too_many_passes_are_refused(client):
    with pytest.raises(meshplan.InvalidRequest, match=r'schedule is "2F2B", but must be .*1F1B'):
        estimate(client, 2, 1, 4, schedule="2F2B")
    with pytest.raises(meshplan.InvalidRequest, match="target chooses the schedule"):
        client.plan(graph(8), "h100-80gb:1x2", target="megatron", schedule="gpipe")
    with pytest.raises(meshplan.InvalidRequest, match=r"micro-batches times .* 1048576"):
        estimate(client, 2, 1, 1 << 20)


def test_the_rows_are_those_of_most_arguments_whichever_comes_first(client):
    class Weighted(nn.Linear):
        def forward(self, class_weights, x, y):
            return (super().forward(x) * class_weights - y).square().mean()

    example = torch.rand(3), torch.rand(8, 5), torch.rand(8, 3)
    plan = client.plan(
        meshplan.capture(model := Weighted(5, 3), example), "cpu:1x1", micro_batches=4
    )
    assert (plan.proto.program.schedule.rows, plan.proto.micro_batches) == (8, 4)
    expected = model(*example)
    torch.testing.assert_close(meshplan.apply(model, plan).step(*example), expected)
