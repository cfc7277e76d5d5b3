"""Checkpoints that released versions wrote on two ranks, with the losses that they went on to."""

import json

import pytest

import meshplan
from meshplan._verify import ranks
from tests.compatibility import resumed

pytestmark = pytest.mark.parametrize("folder", resumed.FOLDERS, ids=lambda folder: folder.name)


def losses(folder, case):
    return pytest.approx(json.loads((folder / "losses.json").read_text())[case], rel=1e-5)


def test_it_trains_on_under_its_plan_with_the_same_dropout(folder):
    plan = meshplan.Plan.load(folder / "plan.pb")
    found = ranks.on_gloo(2, resumed.resume, plan, 0.5, folder / "checkpoint")
    assert found == [losses(folder, "two ranks")] * 2


def test_it_trains_on_under_a_new_plan_for_one_device(client, folder):
    plan = client.plan(meshplan.capture(resumed.Classifier(0.0), resumed.batch(0)), "cpu:1x1")
    found = resumed.resume(plan, 0.0, folder / "checkpoint")
    assert found == losses(folder, "one device without dropout")


def test_its_plan_is_still_for_its_graph(client, folder):
    analysis = client.analyze(meshplan.Graph.load(folder / "graph.pb"))
    plan = meshplan.Plan.load(folder / "plan.pb")
    assert analysis.proto.graph_fingerprint == plan.proto.graph_fingerprint
