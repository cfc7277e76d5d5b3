"""A plan for the largest batch trains smaller ones as one process does, with the same program."""

import functools

import pytest

from tests.marks import mostly_full
from tests.sizes import ragged
from tests.sizes.families import FAMILIES

LAYOUTS = [
    {"fsdp": 2, "micro_batch": 2, "recompute": "full"},
    {"pp": 2, "micro_batch": 3},
    {"cp": 2, "recompute": "selective_op"},
    {"tp": 2, "sequence_parallel": True},
]


@functools.cache
def captured(name):
    return FAMILIES[name].capture()


def assert_trains(server, name, plans):
    assert ragged.check(server, FAMILIES[name], plans) == [1] * len(plans)


@pytest.mark.parametrize("ranks", mostly_full([1, 2, 3], 3))
@pytest.mark.parametrize(
    "name",
    mostly_full(["llama", "gemma3", "t5", "bert", "resnet", "clip"], "resnet"),
)
def test_ragged_batches_equal_one_process(server, client, name, ranks):
    graph = captured(name)
    by_rows = client.estimate(graph, f"cpu:1x{ranks}", {"dp": ranks}, advise=False)
    assert_trains(server, name, [by_rows, ragged.random_plan(graph, (ranks,), seed=0)])


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["llama", "unmasked", "left", "packed", "mixtral", "gemma3", "gpt2"]
)
def test_ragged_batches_train_in_standard_layouts(server, client, name):
    plans = [client.estimate(captured(name), "cpu:1x2", each, advise=False) for each in LAYOUTS]
    assert_trains(server, name, plans)


@pytest.mark.parametrize("name", mostly_full(FAMILIES))
def test_ragged_batches_train_in_random_layouts(server, name):
    plans = [ragged.random_plan(captured(name), (2, 2), seed) for seed in range(3)]
    assert_trains(server, name, plans)
