"""Parameters that are stored in host memory, with their gradients and their optimizer's state."""

import functools

import pytest

import meshplan
from tests import language_models
from tests.marks import mostly_full
from tests.training import harness
from tests.training.models import tensor_parallel, tiny

ON_HOST = {"*.layers.*": {"storage": "host"}}
CASES = {
    "alone": ("llama", (1,), {"pins": ON_HOST}),
    "tied": ("gpt2", (1,), {"pins": {"*": {"storage": "host", "keep": "input"}}}),
    "mixed": ("llama", (1,), {"pins": ON_HOST, "precision": "bf16-mixed", "micro_batches": 2}),
    "split": ("llama", (1, 2), {"pins": tensor_parallel("llama") | ON_HOST}),
    "any": ("llama", (2, 2), {"pins": ON_HOST}),
}


def on_host(plan):
    return [each.input for each in plan.proto.program.parameters if each.on_host]


@pytest.mark.parametrize("name", mostly_full(CASES, "mixed", "split"))
def test_they_train_as_one_process_does(client, name):
    kind, mesh, options = CASES[name]
    build = functools.partial(tiny, kind)
    plan = harness.make_plan(client, build, mesh, optimizer="adamw", **options)
    assert len(on_host(plan)) >= 18 and "in host memory" in str(plan)
    harness.check_numbers(build, plan, steps=2, limit=4e-2 if "precision" in options else 1e-3)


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
