"""The search over meshes, micro-batches and pipelines."""

import contextlib
import functools
import itertools

import pytest

import meshplan
from tests.language_models import capture
from tests.training import harness
from tests.training.models import tiny


@pytest.mark.parametrize("kind", ["gpt2", pytest.param("llama", marks=pytest.mark.full)])
def test_slow_links_and_little_memory_give_a_pipeline_that_trains(client, kind):
    build = functools.partial(tiny, kind, batch=16, num_hidden_layers=4)
    graph = meshplan.capture(*build())
    cluster = {"preset": "cpu", "nodes": 2, "devices_per_node": 1}
    cluster["inter_node"] = {"bytes_per_second": 1e7, "latency_seconds": 1e-4}
    cluster = meshplan.v1.cluster_pb2.Cluster(**cluster)
    budget = client.plan(graph, "cpu:1x1", micro_batches=1).peak_bytes // 4
    plan = client.plan(graph, cluster, memory_budget=budget)
    assert len(plan.proto.stages) >= 2 and plan.peak_bytes <= budget
    harness.check(build, plan)


def test_gpipe_holds_every_micro_batch_and_trains_within_its_promise(client):
    build = functools.partial(tiny, "gpt2", batch=16, num_hidden_layers=4)
    graph, layout = meshplan.capture(*build()), {"pp": 2, "micro_batch": 2}
    usual, gpipe = (
        client.estimate(graph, "cpu:1x2", layout, advise=False, optimizer="sgd", schedule=name)
        for name in ("1F1B", "GPipe")
    )
    assert gpipe.peak_bytes > 1.5 * usual.peak_bytes
    harness.check(build, gpipe)


def test_the_search_splits_backward_where_that_gains(client):
    graph = capture("llama3-8b", 16, 2048, 8)
    slow = {"bytes_per_second": 2e9, "latency_seconds": 1e-5}
    cluster = meshplan.v1.cluster_pb2.Cluster(
        preset="a100-80gb", nodes=4, devices_per_node=1, inter_node=slow
    )
    free, plain = (client.plan(graph, cluster, schedule=name) for name in (None, "1F1B"))
    assert (free.proto.schedule, plain.proto.schedule) == ("ZeroBubble", "1F1B")
    assert free.step_seconds < 0.99 * plain.step_seconds


@pytest.mark.full
def test_a_tight_budget_accumulates_on_a_mesh(client):
    build = functools.partial(tiny, batch=16)
    plan = harness.make_plan(client, build, (2, 2), "min", "adamw", micro_batches=None)
    assert plan.proto.micro_batches > 1
    harness.check(build, plan, steps=2)


def test_a_hundred_times_the_batch_takes_about_a_hundred_times_as_long(client):
    """Few micro-batches would seem to fit, but for the gradients of their logits."""
    small, large = (
        client.plan(capture("llama3-8b", rows, 4096), "h100-80gb:8x8") for rows in (64, 6400)
    )
    assert large.step_seconds < 120 * small.step_seconds


@pytest.mark.full
def test_no_standard_layout_that_fits_is_faster(client):
    options = {"cluster": "a100-40gb:2x8", "precision": "bf16-mixed"}
    graph = capture("llama3-8b", 64, 4096)
    estimates = []
    for tp, pp, zero, recompute in itertools.product(
        (1, 2, 8), (1, 2, 4), (1, 3), ("none", "full")
    ):
        layout = {"dp": 16 // tp // pp, "tp": tp, "pp": pp, "zero": zero, "micro_batch": 1}
        layout |= {"sequence_parallel": True, "recompute": recompute}
        with contextlib.suppress(meshplan.InvalidRequest):  # There are too few devices.
            estimates.append(client.estimate(graph, layout=layout, advise=False, **options))
    fitting = [each.step_seconds for each in estimates if not each.over_budget]
    assert len(fitting) > 10
    assert client.plan(graph, **options).step_seconds <= min(fitting)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "rows", "tokens", "nodes"),
    [
        ("llama3-70b", 512, 8192, 32),
        ("llama3-405b", 2048, 8192, 2048),
        ("mixtral-8x7b", 256, 4096, 8),
    ],
)
def test_a_large_model_reaches_a_quarter_of_the_peak_rate(client, name, rows, tokens, nodes):
    graph = capture(name, rows, tokens)
    plan = client.plan(graph, f"h100-80gb:{nodes}x8", precision="bf16-mixed")
    assert plan.peak_bytes <= plan.proto.memory_budget and not plan.warnings
    totals = client.analyze(capture(name, 1, tokens), device="h100-80gb").totals
    flop = rows * (totals.fwd_matmul_flop + totals.bwd_matmul_flop)  # It can pass 64 bits.
    share = flop / plan.step_seconds / (8 * nodes * plan.proto.cluster.device.half_flop_per_second)
    print(f"{name}: {plan.step_seconds:.3g} s, {share:.0%} of the peak rate")
    assert share >= 0.25
