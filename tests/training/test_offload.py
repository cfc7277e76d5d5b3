"""Saved activations in host memory."""

import functools

import pytest

import meshplan
from tests import language_models
from tests.training import harness
from tests.training.models import Gru, deep_llama, stack, tiny


@pytest.mark.parametrize(
    ("keep", "mesh"),
    [("all", (1,)), ("matmul", (1,)), ("input", (1,)), ("attention", (2,))],
    ids=str,
)
def test_a_pinned_offload_trains_as_eager_does(client, keep, mesh):
    pins = {"*.layers.*": {"offload": True, "keep": keep, "storage": "sharded"}}
    plan = harness.make_plan(client, tiny, mesh, pins=pins)
    assert plan.proto.host_bytes > 0 and plan.proto.step_by_kind.offload_seconds > 0
    harness.check(tiny, plan)


@pytest.mark.parametrize("keep", ["all", "matmul", "input"])
def test_so_does_one_whose_regions_travel_together(client, keep):
    """Only a plan for GPUs has those, and the null GPU computes nothing."""
    pins = {"*.layers.*": {"offload": True, "keep": keep}}
    plan = harness.make_plan(client, tiny, (1,), pins=pins)
    assert not plan.proto.program.overlaps_offload
    plan.proto.program.overlaps_offload = True
    harness.check_numbers(tiny, plan, steps=2)


def test_a_gpu_hides_most_of_a_short_copy(client):
    graph, pins = (
        language_models.capture("llama3-8b", 1, 8192, 4),
        {"offload": True, "keep": "input"},
    )
    plan = client.plan(graph, "h100-80gb:1x1", pins={"*.layers.*": pins}).proto
    copying = 2 * plan.host_bytes / plan.cluster.host.bytes_per_second
    assert plan.program.overlaps_offload and 0 < plan.step_by_kind.offload_seconds < 0.6 * copying


def test_it_keeps_what_an_operator_changes_after_saving_it(client):
    build = functools.partial(stack, Gru, 2)
    harness.check(build, harness.make_plan(client, build, (1,), pins={"*": {"offload": True}}))


@pytest.fixture(scope="module")
def graph():
    return meshplan.capture(*deep_llama(8))


def smallest(client, graph, cluster, **options):
    plan = functools.partial(client.plan, graph, cluster, optimizer="none", **options)
    with pytest.raises(meshplan.Infeasible) as raised:
        plan(memory_budget=1)
    return plan(memory_budget=raised.value.min_memory_budget).proto


def test_host_memory_lowers_a_gpus_smallest_budget_and_is_not_exceeded(client):
    graph = meshplan.capture(*deep_llama(16))
    none, little, much = (
        smallest(client, graph, "h100-80gb:1x1", host_memory=size, micro_batches=2)
        for size in (None, "1.5MB", 10**9)
    )
    assert none.host_bytes == 0 and little.host_bytes <= 1.5e6
    assert none.peak_bytes >= little.peak_bytes >= much.peak_bytes
    assert none.peak_bytes > much.peak_bytes


def test_the_cpu_never_chooses_it(client, graph):
    assert smallest(client, graph, "cpu:1x1", host_memory="1GB").host_bytes == 0


def test_nodes_say_whether_they_offload(client, graph):
    plan = client.plan(graph, "h100-80gb:1x1", pins={"*.0.mlp": {"offload": True}})
    nodes = client.analyze(graph, "h100-80gb", plan=plan).nodes
    modules = {node.module_path for node in nodes if node.to_offload}
    assert "model.model.layers.0.mlp.up_proj" in modules
    assert all(".layers.0." in module for module in modules)
    assert "wait in host memory" in str(plan)


def test_pins_beyond_the_hosts_memory_are_refused(client, graph):
    with pytest.raises(meshplan.InvalidRequest, match="the pins offload at least"):
        client.plan(graph, "h100-80gb:1x1", host_memory=1000, pins={"*": {"offload": True}})
