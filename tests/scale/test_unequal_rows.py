"""Replicas on faster devices get more rows."""

import functools
import math

import pytest
import torch

import meshplan
from meshplan import _verify
from meshplan._distributed.mesh import world_size
from meshplan._formats import structure
from meshplan._verify.ranks import on_gloo
from meshplan.v1 import cluster_pb2, plan_pb2
from tests import language_models
from tests.marks import mostly_full
from tests.model.twins import use_server
from tests.sizes import ragged
from tests.sizes.families import FAMILIES, LENGTH, ROWS
from tests.training.harness import check_numbers

LLAMA = FAMILIES["llama"]


def cpus(*slowdowns, bytes_per_second=1e12):
    """So slow that even a tiny model's time goes into its rows."""
    device = {"float_flop_per_second": 1e8, "memory_bytes_per_second": 1e8}
    link = {"bytes_per_second": bytes_per_second}
    node = {"preset": "cpu", "nodes": 1, "devices_per_node": 1, "device": device}
    return cluster_pb2.Cluster(parts=[node | {"inter_node": link, "slowdown": x} for x in slowdowns])


def example(rows=ROWS, family="llama"):
    return FAMILIES[family].model(), (), FAMILIES[family].batch(rows)


def shares_of(plan):
    return [x.rows for x in plan.proto.row_shares for _ in range(x.positions)]


def peaks_of(build, plan):
    """Of each rank, over its promise, less 1."""
    checks = [_verify.check_peak(build, plan, rank=x) for x in range(world_size(plan.proto.program))]
    assert all(x.passed for x in checks), checks
    return [x.detail for x in checks]


@pytest.fixture(scope="module")
def graph():
    return LLAMA.capture(evaluation=True)


def test_rows_follow_the_speeds_and_train_as_one_process_does(server, client, graph):
    plan = client.plan(graph, cpus(2, 1), mesh=(2,), micro_batches=2)
    assert shares_of(plan) == [2, 4]
    assert "at most 4 for 1 replica and 2 for 1 replica" in " ".join(str(plan).split())
    assert ragged.check(server, LLAMA, [plan]) == [1]
