"""Makes plans, and asserts what `meshplan verify` checks."""

import functools
import math

import pytest
import torch

import meshplan
from meshplan import _verify
from tests.analysis import architectures


def without_dropout(name):
    """A model of the zoo or of the sweep."""
    return _verify.runs.without_dropout(functools.partial(architectures.build, name))


def make_plan(client, build, mesh, budget=None, optimizer="none", **options):
    """`budget` is bytes, a float's share of the one-device peak, or "min": the smallest one.

    It accumulates only on request, so that a budget tests sharding and recomputation.
    """
    options.setdefault("micro_batches", 1)
    graph = meshplan.capture(*build())
    cluster = f"cpu:1x{math.prod(mesh)}"
    plan = functools.partial(client.plan, graph, cluster, mesh=mesh, optimizer=optimizer, **options)
    if budget == "min":
        with pytest.raises(meshplan.Infeasible) as raised:
            plan(memory_budget=1)
        budget = raised.value.min_memory_budget
    elif isinstance(budget, float):
        budget = int(budget * client.analyze(graph, device="cpu").totals.peak_bytes)
    result = plan(memory_budget=budget)
    assert budget is None or result.peak_bytes <= budget
    return result


def check(build, plan, steps=1):
    """Asserts that the plan trains as one process does, within 3% of its promised peak."""
    check_numbers(build, plan, steps, limit=4e-2 if plan.proto.HasField("precision") else 1e-3)
    check_peaks(build, plan)


def _without_onednn(build):
    torch.backends.mkldnn.enabled = False
    return build()


def check_peaks(build, plan):
    # On some processors its bfloat16 products take scratch memory, which no promise covers.
    has_bfloat16 = plan.proto.HasField("precision") or plan.proto.optimizer == "muon"
    if has_bfloat16 and not plan.proto.measured_on:
        build = functools.partial(_without_onednn, build)
    for peak in _verify.check_peaks(build, plan):
        print(peak)
        assert peak.passed, peak


def check_numbers(build, plan, steps=1, custom_ops=(), limit=1e-3):
    """Asserts that every rank gets the losses, gradients and state of plain PyTorch.

    `limit` holds even where `verify` would allow more for a batch norm.
    """
    for found in _verify.check_numbers(build, plan, steps, custom_ops):
        assert found.passed and abs(found.error) <= limit, found
