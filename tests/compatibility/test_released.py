"""Files that released versions wrote. Each folder has one version's, for the model of `build`."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import meshplan
from tests import zoo
from tests.training import harness

VERSIONS = sorted(Path(__file__).parent.glob("v[0-9]*"))
pytestmark = pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)


def build():
    torch.manual_seed(0)
    layers = [nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 8)]
    return (
        zoo.CrossEntropy(nn.Sequential(*layers)),
        (torch.randn(512, 64), torch.arange(512) % 8),
        {},
    )


def test_a_plan_still_trains_within_its_promise(folder):
    harness.check(build, meshplan.Plan.load(folder / "plan.pb"))


def with_another_activation():
    model, args, kwargs = build()
    model.model[1] = nn.Tanh()
    return model, args, kwargs


def test_a_plan_does_not_run_the_model_that_it_was_made_for_in_place_of_another(folder):
    harness.check_numbers(with_another_activation, meshplan.Plan.load(folder / "plan.pb"))


def test_a_graph_keeps_its_fingerprint(client, folder):
    analysis = client.analyze(meshplan.Graph.load(folder / "graph.pb"))
    plan = meshplan.Plan.load(folder / "plan.pb")
    assert analysis.proto.graph_fingerprint == plan.proto.graph_fingerprint


def test_a_store_still_has_its_plan(start_server, folder, tmp_path):
    plan = meshplan.Plan.load(folder / "plan.pb")
    server = start_server(f"--store={shutil.copy(folder / 'store.sqlite', tmp_path)}")
    with meshplan.Client(server.address) as client:
        assert client.get_plan(plan.id) == plan
        assert [each.plan.id for each in client.list_plans(plan.proto.graph_fingerprint)] == [
            plan.id
        ]


def test_a_store_still_has_its_measurements(start_server, folder, tmp_path):
    server = start_server(f"--store={shutil.copy(folder / 'measured.sqlite', tmp_path)}")
    with meshplan.Client(server.address) as client:
        plan = client.plan(meshplan.Graph.load(folder / "graph.pb"), "cpu:1x1")
    assert plan.proto.step_by_origin.measured_seconds > 0
