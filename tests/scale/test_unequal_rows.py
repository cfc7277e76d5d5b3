"""Replicas on faster devices get more rows."""

import pytest

import meshplan
from meshplan import _verify
from meshplan._distributed.mesh import world_size
from meshplan._formats import structure
from meshplan.v1 import cluster_pb2, plan_pb2
from tests import language_models
from tests.marks import mostly_full
from tests.sizes import ragged
from tests.sizes.families import FAMILIES, ROWS

LLAMA = FAMILIES["llama"]


def cpus(*slowdowns, link=1e12):
    """So slow that even a tiny model's time goes into its rows."""
    device = {"memory_bytes_per_second": 1e7}
    node = {"preset": "cpu", "nodes": 1, "devices_per_node": 1, "device": device}
    node["inter_node"] = {"bytes_per_second": link}
    return cluster_pb2.Cluster(parts=[node | {"slowdown": x} for x in slowdowns])


def example():
    return LLAMA.model(), (), LLAMA.batch(ROWS)


def shares_of(plan):
    return [x.rows for x in plan.proto.row_shares for _ in range(x.positions)]


def assert_each_rank_keeps_its_promise(plan):
    for rank in range(world_size(plan.proto.program)):
        check = _verify.check_peak(example, plan, rank=rank)
        assert check.passed, (rank, check)


@pytest.fixture(scope="module")
def graph():
    return LLAMA.capture(evaluation=True)


@pytest.fixture(scope="module")
def plan(client, graph):
    return client.plan(graph, cpus(2, 1), mesh=(2,), micro_batches=2)


def test_rows_follow_the_speeds_and_train_as_one_process_does(server, plan):
    assert shares_of(plan) == [2, 4]
    assert "at most 4 for 1 replica and 2 for 1 replica" in " ".join(str(plan).split())
    assert ragged.check(server, LLAMA, [plan]) == [1]
    assert_each_rank_keeps_its_promise(plan)


def test_the_step_is_that_of_the_summed_speeds(client, graph, plan):
    alone = client.plan(graph, cpus(1), micro_batches=2)
    assert plan.step_seconds == pytest.approx(alone.step_seconds / 1.5, rel=0.15)


@pytest.mark.full
def test_unequal_rows_and_unequal_stages_together(server, client, graph):
    plan = client.plan(graph, cpus(1, 2, 2, 4, link=3e5), micro_batches=4)
    assert structure.mesh_count(plan.proto.program) == 2
    assert shares_of(plan) == [2, 1]
    lengths = [len(stage.segments) for stage in plan.proto.program.stages]
    assert sum(lengths[::2]) > sum(lengths[1::2])
    assert ragged.check(server, LLAMA, [plan], ragged.SHAPES[::2]) == [1]
    assert_each_rank_keeps_its_promise(plan)


@pytest.mark.parametrize("name", mostly_full(["t5", "resnet", "clip"]))
def test_other_families_on_unequal_devices(server, client, name):
    family = FAMILIES[name]
    ragged.check(server, family, [client.plan(family.capture(), cpus(1, 3, 2), mesh=(3,))])


def test_a_few_slow_gpus_do_not_hold_the_others_back(client):
    graph = meshplan.capture(
        *language_models.example("llama3-8b", 96, 1024, 2),
        pad={"input_ids": 0, "labels": -100},
        evaluation=False,
    )
    kinds = "h100-80gb:1x4", "a100-80gb:1x4"
    mixed = client.plan(graph, "+".join(kinds), mesh=(8,), precision="bf16-mixed")
    slow = client.plan(graph, "a100-80gb:2x4", mesh=(8,), precision="bf16-mixed")
    assert shares_of(mixed)[0] > 1.5 * shares_of(mixed)[-1]
    assert mixed.step_seconds < 0.85 * slow.step_seconds


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [("positions", 2, "each position"), ("rows", 0, "do not hold"), ("rows", 5, "the largest of")],
)
def test_shares_that_do_not_suit_the_program_are_refused(plan, field, value, words):
    proto = plan_pb2.Plan.FromString(plan.proto.SerializeToString())
    setattr(proto.program.schedule.row_shares[0], field, value)
    with pytest.raises(meshplan.InvalidRequest, match=words):
        meshplan.apply(LLAMA.model(), meshplan.Plan(proto))
