"""A graph whose sizes are wrong is refused or planned, and never ends a worker."""

import contextlib
import functools
import random

import pytest

import meshplan
from meshplan._formats.sizes import arguments_of
from meshplan.v1 import graph_pb2
from tests.marks import mostly_full
from tests.sizes.families import FAMILIES


@functools.cache
def captured(name):
    return FAMILIES[name].capture().proto


def damage(graph, draw):
    index, size = draw.randint(-1, len(graph.sizes)), draw.choice(graph.sizes)
    shapes = [x.sizes for node in graph.nodes for x in node.shapes if x.sizes]
    inputs = [x.type.sizes for x in graph.inputs if x.type.sizes]
    match draw.randrange(7):
        case 0:
            size.op = draw.randrange(19)
        case 1:
            size.value = draw.choice([0, -3, 0.5, 1, 7, 2.0**60, float("nan")])
        case 2:
            size.operands[:] = [*size.operands[1:], index]
        case 3 | 4:
            sizes = draw.choice(draw.choice([shapes, inputs]))
            sizes[draw.randrange(len(sizes))] = index
        case 5:
            arguments = (x for node in graph.nodes for x in arguments_of(node))
            draw.choice(
                [x for x in arguments if x.WhichOneof("kind") in ("size", "integer")]
            ).size = index
        case 6:
            del draw.choice(graph.nodes).shapes[:]


@pytest.mark.parametrize("seed", mostly_full(range(10), 0))
@pytest.mark.parametrize("name", ["bert", "packed"])
def test_a_damaged_graph_is_refused_or_planned(server, client, name, seed):
    draw, workers = random.Random(seed), server.workers()
    for _ in range(40):
        graph = graph_pb2.Graph()
        graph.CopyFrom(captured(name))
        damage(graph, draw)
        size = {"batch": draw.choice([None, 24]), "seq": draw.choice([None, 10])}
        with contextlib.suppress(meshplan.InvalidRequest):
            client.plan(meshplan.Graph(graph), "cpu:1x2", mesh=(2,), micro_batches=2, **size)
    assert set(workers) <= set(server.workers())
