"""The readable plan."""

import itertools
import math
import re

import pytest

import meshplan
from meshplan._render.text import duration, size
from meshplan.v1 import plan_pb2

ATTENTION = {
    "name": "layers.{0-31}.attention",
    "count": 32,
    "keep": "KEEP_MODE_ATTENTION",
    "input_spec": "S0S1R",
    "parameters": [
        {"names": ["norm.weight"], "sharding_spec": "R", "replicate_axes": [0, 1]},
        {
            "names": ["q.weight", "k.weight"],
            "sharding_spec": "S1R",
            "shard_axes": [0],
            "gather": "GATHER_PER_PASS",
        },
    ],
    "collectives": [{"kind": "COLLECTIVE_KIND_ALL_GATHER", "axis": 1, "count": 2}],
}


def render(mesh=(8, 8), devices_per_node=8, **fields):
    nodes = math.prod(mesh) // devices_per_node
    proto = plan_pb2.Plan(
        cluster={"device": {"name": "gpu"}, "nodes": nodes, "devices_per_node": devices_per_node},
        mesh={"axes": [{"size": count} for count in mesh]},
        **fields,
    )
    return str(meshplan.Plan(proto))


def test_it_says_what_the_plan_holds():
    text = render(
        blocks=[ATTENTION],
        memory_budget=72 << 30,
        peak_bytes=36 << 30,
        peak_by_kind={"parameter_bytes": 9 << 30, "activation_bytes": 27 << 30},
        step_seconds=2.5,
        step_by_kind={"compute_seconds": 2, "recompute_seconds": 0.5},
        gap=0.012,
        warnings=["aten.odd has no rule"],
    )
    assert all(len(line) <= 100 and line == line.rstrip() for line in text.splitlines())
    words = " ".join(text.split())
    for phrase in (
        "64 x gpu in 8 nodes",
        "36.0 GiB on the fullest device, 50% of the budget of 72.0 GiB",
        "Gap 1.2%",
        "layers.{0-31}.attention x32 dim 0 over axis 0, dim 1 over axis 1 all but attention",
        "norm: copied along axes 0 and 1",
        "q, k: split on dim 0 over axis 1",
        "sharded over axis 0, gathered twice",
        "2 all-gathers on axis 1",
        "activations 27.0 GiB 75%",
        "recomputation 500 ms 20%",
        "aten.odd has no rule",
    ):
        assert phrase in words


def test_names_stay_text():
    name = "[/b][red]:smile:\x1b[2J"
    block = {"name": name, "parameters": [{"names": [name]}, ATTENTION["parameters"][0]]}
    text = render(blocks=[block], warnings=[name], optimizer=name, id=name)
    assert text.count(r"[/b][red]:smile:\x1b[2J") == 5
    assert "\x1b" not in text


@pytest.mark.parametrize("mesh", [(12,), (2, 6), (6, 2), (3, 4), (4, 3), (2, 3, 2), (3, 1, 4)])
@pytest.mark.parametrize("devices_per_node", [1, 2, 3, 4, 6, 12])
def test_an_axis_crosses_nodes_if_one_of_its_groups_does(mesh, devices_per_node):
    coordinates = list(itertools.product(*map(range, mesh)))
    crossing = set()
    for (a, first), (b, second) in itertools.combinations(enumerate(coordinates), 2):
        differing = [axis for axis in range(len(mesh)) if first[axis] != second[axis]]
        if len(differing) == 1 and a // devices_per_node != b // devices_per_node:
            crossing.update(differing)
    text = render(mesh, devices_per_node)
    assert {int(axis) for axis in re.findall(r"axis (\d) crosses", text)} == crossing


def test_units():
    sizes = [0, 1023, 1024, 10235, 2**20 - 1, 150 << 30]
    assert [*map(size, sizes)] == ["0 B", "1023 B", "1.00 KiB", "10.0 KiB", "1.00 MiB", "150 GiB"]
    assert [*map(duration, [0, 2.5e-6, 0.9999, 4000])] == ["0 s", "2.50 us", "1.00 s", "4000 s"]
