"""Layouts that no search would choose must train correctly, and keep their promise, too."""

import functools
import math
import subprocess

import pytest

import meshplan
from meshplan.v1 import plan_pb2, planner_pb2
from tests.training import harness, models, odd_models


def check(build, mesh, seed):
    request = planner_pb2.PlanRequest(
        graph=meshplan.capture(*build()).proto,
        cluster=f"cpu:1x{math.prod(mesh)}",
        mesh=mesh,
        optimizer="sgd",
    )
    command = ["random_plan", str(seed)]
    output = subprocess.check_output(command, input=request.SerializeToString())
    harness.check(build, meshplan.Plan(plan_pb2.Plan.FromString(output)), steps=2)


def decoder(kind):
    return functools.partial(models.tiny, kind, 12, 24, **models.TRANSFORMERS[kind])


@pytest.mark.parametrize("kind", ["llama", pytest.param("gpt2", marks=pytest.mark.full)])
def test_a_random_layout_trains(kind):
    check(decoder(kind), (2, 2), seed=0)


@pytest.mark.full
@pytest.mark.parametrize("kind", models.TRANSFORMERS)
@pytest.mark.parametrize(
    ("mesh", "seed"), [((3,), 1), ((2, 2), 2), ((2, 3), 3), ((2, 2, 2), 4)], ids=str
)
def test_random_layouts_of_transformers_train(kind, mesh, seed):
    check(decoder(kind), mesh, seed)


@pytest.mark.full
@pytest.mark.parametrize("function", odd_models.FUNCTIONS)
@pytest.mark.parametrize("seed", range(2))
def test_random_layouts_of_odd_models_train(function, seed):
    check(functools.partial(odd_models.build, function), (2, 2), seed)
