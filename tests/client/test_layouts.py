"""Estimates and targets, through the client and the command line."""

import json

import pytest

import meshplan
from tests import language_models
from tests.bench import published, published_models

CLUSTER = "a100-40gb:2x2"
SHAPE = published_models.Workload("gpt", 4, 4096, 32, 32, 16384, 8192, 2048, False, 16, 0, True)
OPTIONS = {"precision": "bf16-mixed", "memory_budget": "9GiB"}


@pytest.fixture(scope="module")
def graph(client):
    return client.put_graph(published_models.capture(SHAPE))


@pytest.fixture
def run(command, server, graph):
    return lambda name, *flags: command(name, graph, f"--server={server.address}", *flags)


@pytest.mark.parametrize("target", ["torchtitan", "megatron", "deepspeed"])
def test_a_targets_layout_reproduces_its_plan(client, graph, target):
    plan = client.plan(graph, CLUSTER, target=target, **OPTIONS)
    estimate = client.estimate(graph, CLUSTER, plan.layout, advise=False, **OPTIONS)
    assert (estimate.step_seconds, estimate.peak_bytes) == (plan.step_seconds, plan.peak_bytes)
    assert estimate.proto.program == plan.proto.program
    assert (estimate.layout, estimate.over_budget) == (plan.layout, False)
    assert plan.settings()["target"] == target


@pytest.mark.parametrize("target", ["megatron", "deepspeed"])
def test_a_stack_with_master_weights_is_counted_with_them(client, target):
    graph = language_models.capture("llama3-8b", 8, 512, 2)  # In bfloat16.
    own, mixed = (
        client.plan(graph, "h100-80gb:1x1", target=target, precision=x).proto.peak_by_kind
        for x in (None, "bf16-mixed")
    )
    assert (own.optimizer_bytes, own.parameter_bytes) == (
        mixed.optimizer_bytes,
        mixed.parameter_bytes,
    )


def test_a_layout_that_does_not_fit_is_an_answer_with_advice(client, graph):
    layout = {"dp": 4, "micro_batch": 1, "recompute": "full"}
    plan = client.estimate(graph, CLUSTER, layout, **OPTIONS)
    assert plan.over_budget
    advice = plan.proto.advice
    advised = client.estimate(graph, CLUSTER, advice.layout, advise=False, **OPTIONS)
    assert (advised.step_seconds, advised.over_budget) == (advice.step_seconds, False)
    assert plan.proto.free_step_seconds <= advised.step_seconds
    assert "it does not fit" in str(plan)
    assert advice.change in str(plan)


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        ({"dp": 4, "tensor": 2}, "layout.tensor is unknown"),
        ({"dp": 0}, "layout.dp"),
        ({"dp": "4"}, "layout.dp"),
        ({"dp": 4, "fused": "no"}, "layout.fused"),
        ({"dp": 4, "reduce_dtype": "int8"}, "layout.reduce_dtype"),
        ({"dp": 2}, "the cluster has 4"),
        ("dp=4", "layout must be a mapping"),
    ],
)
def test_a_bad_layout_is_named(client, graph, layout, words):
    with pytest.raises(meshplan.InvalidRequest, match=words):
        client.estimate(graph, CLUSTER, layout)


def test_the_estimate_command(run, client, graph):
    layout = {"tp": 2, "pp": 2, "micro_batch": 2, "sequence_parallel": True}
    plan = client.estimate(graph, CLUSTER, layout, advise=False, precision="bf16-mixed")
    flags = [f"--cluster={CLUSTER}", "--precision=bf16-mixed", "--no-advice"]
    for text in ("TP = 2, pp=2,micro-batch=2 sequence_parallel=yes", json.dumps(layout)):
        assert json.loads(run("estimate", *flags, "--json", f"--layout={text}")[1])["id"] == plan.id
    _, out, _ = run("estimate", *flags, f"--layout={json.dumps(layout)}")
    for words in ("2 stages", "layers.2", "tp=2, pp=2, micro_batch=2, sequence_parallel=yes"):
        assert words in out
    assert run("estimate", *flags, "--layout=tp")[0] == 2


def test_the_commands_print_settings_and_sizes(run, client):
    flags = ["--precision=bf16-mixed", "--memory-budget=9GiB", "--target=deepspeed"]
    plan = json.loads(run("plan", f"--cluster={CLUSTER}", *flags, "--json")[1])
    assert plan["settings"] == client.get_plan(plan["id"]).settings()
    flags += ["--device=a100-40gb", "--devices-per-node=2", "--max-devices=4"]
    largest = json.loads(run("fit", *flags, "--json")[1])[-1]
    assert (largest["devices"], largest["nodes"], largest["plan_id"]) == (4, 2, plan["id"])
    assert plan["id"][:12] in run("fit", *flags)[1]


@pytest.mark.full
@pytest.mark.skipif(not published.RUNS.exists(), reason="there are no published runs")
def test_published_runs_are_predicted():
    rows = json.loads(published.RUNS.read_text())
    lines = list(published.predictions(rows))
    assert not [line for line in lines if "error" in line]
    pairs = published.compared(rows, lines)
    by_source = published.errors_by_source(pairs)
    del by_source["hagemann"]  # Their shapes are inferred, so they serve only for ranking.
    errors = [abs(error) for points in by_source.values() for _, error in points]
    assert sum(errors) / len(errors) <= 0.045
    sweeps = published.sweeps(pairs).values()
    assert sweeps and all(min(times[:2]) <= 1.05 * min(times) for times in sweeps)
