"""Parameters that are stored in host memory, with their gradients and their optimizer's state."""

import functools

import pytest

import meshplan
from meshplan.v1 import cluster_pb2
from tests import language_models
from tests.marks import mostly_full
from tests.training import harness
from tests.training.models import tensor_parallel, tiny

ON_HOST = {"*.layers.*": {"storage": "host"}}
DATA_PARALLEL = {"*.layers.*_proj.weight": {"placement": "RR"}} | ON_HOST
CASES = {
    "alone": ("llama", (1,), {"pins": ON_HOST}),
    "tied": ("gpt2", (1,), {"pins": {"*": {"storage": "host", "keep": "input"}}}),
    "mixed": ("llama", (1,), {"pins": ON_HOST, "precision": "bf16-mixed", "micro_batches": 2}),
    "split": ("llama", (1, 2), {"pins": tensor_parallel("llama") | ON_HOST}),
    "any": ("llama", (2, 2), {"pins": ON_HOST}),
    "sharded": ("llama", (2,), {"pins": DATA_PARALLEL}),
    "accumulating": ("llama", (2,), {"pins": DATA_PARALLEL, "micro_batches": 2}),
}


def on_host(plan):
    return [each.input for each in plan.proto.program.parameters if each.on_host]


@pytest.mark.parametrize("name", mostly_full(CASES, "mixed", "sharded"))
def test_they_train_as_one_process_does(client, name):
    kind, mesh, options = CASES[name]
    build = functools.partial(tiny, kind)
    plan = harness.make_plan(client, build, mesh, optimizer="adamw", **options)
    assert len(on_host(plan)) >= 18 and "in host memory" in str(plan)
    is_sharded = any(x.on_host and x.shard_axes for b in plan.proto.blocks for x in b.parameters)
    assert is_sharded or options["pins"] is not DATA_PARALLEL
    harness.check_numbers(build, plan, steps=2, limit=4e-2 if "precision" in options else 1e-3)


@pytest.mark.parametrize("devices", mostly_full([1, 2], 1))
def test_so_they_do_in_a_pipeline(client, devices):
    slow = {"inter_node": {"bytes_per_second": 1e5}, "device": {"float_flop_per_second": 1e7}}
    cluster = cluster_pb2.Cluster(preset="cpu", nodes=2, devices_per_node=devices, **slow)
    plan = client.plan(meshplan.capture(*tiny()), cluster, pins=ON_HOST, micro_batches=2)
    assert plan.proto.stages and len(on_host(plan)) >= 18
    harness.check_numbers(tiny, plan, steps=2)


@pytest.mark.full
def test_with_many_micro_batches_only_the_optimizer_stays_away(client, graph):
    options = {"precision": "bf16-mixed", "host_memory": "200GB"}
    large = language_models.capture("llama3-8b", 32, 2048, 12)
    plan = client.plan(large, "a100-40gb:1x1", micro_batches=32, **options)
    assert "copied to the device once a step" in " ".join(str(plan).split())
    alone = client.plan(graph, "a100-40gb:1x1", **options)
    assert plan.tokens_per_second > 3 * alone.tokens_per_second


@pytest.fixture(scope="module")
def graph():
    return language_models.capture("llama3-8b", 1, 2048, 12)


def test_the_search_moves_what_a_card_cannot_hold_and_no_more(client, graph):
    plan = functools.partial(client.plan, graph, precision="bf16-mixed")
    with pytest.raises(meshplan.Infeasible):
        plan("a100-40gb:1x1")
    small, large = (plan(f"a100-{size}gb:1x1", host_memory="200GB") for size in (40, 80))
    assert not on_host(large) and 0 < len(on_host(small)) < 7 * 12 + 2
    assert small.peak_bytes <= small.proto.memory_budget and small.proto.host_bytes <= 200e9
    with pytest.raises(meshplan.Infeasible):
        plan("a100-40gb:1x1", host_memory="4GB")


def test_an_optimizer_that_reads_a_whole_matrix_is_refused(client, graph):
    with pytest.raises(meshplan.InvalidRequest, match="on the host, where muon cannot update it"):
        client.plan(graph, "a100-80gb:1x1", optimizer="muon", pins=ON_HOST)
