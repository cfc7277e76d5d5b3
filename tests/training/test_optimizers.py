"""Each optimizer's state and step are in the promise, and it trains as in one process."""

import functools
import re

import pytest
import torch

import meshplan
from meshplan._model import optimizers
from tests.examples import ROOT
from tests.marks import mostly_full
from tests.training import harness
from tests.training.models import tensor_parallel, tiny

# The rows of the manual's table.
NAMES = re.findall(r"^\| `([\w-]+)` \|", (ROOT / "docs/speed.md").read_text(), re.MULTILINE)
OPTIMIZERS = [pytest.param(x, marks=pytest.mark.full) if x == "adamw-8bit" else x for x in NAMES]

# With so few tokens, the peak is in the optimizer's step.
build = functools.partial(tiny, batch=2, seq=4, hidden_size=192, intermediate_size=768)


def plan_for(client, optimizer, mesh, **options):
    if optimizer == "adamw-8bit":
        pytest.importorskip("torchao")
    return harness.make_plan(client, build, mesh, optimizer=optimizer, **options)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_on_one_device(client, optimizer):
    harness.check(build, plan_for(client, optimizer, (1,)), steps=2)


PINS = {
    "sharded": {"*": {"storage": "sharded"}, "*_proj.weight": {"placement": "RR"}},
    "replicated": {"*": {"storage": "replicated"}, "*_proj.weight": {"placement": "RR"}},
    "split": tensor_parallel("llama"),
}


@pytest.mark.parametrize("pins", mostly_full(PINS, "sharded"))
@pytest.mark.parametrize("optimizer", mostly_full(NAMES, "muon"))
def test_on_a_mesh(client, optimizer, pins):
    harness.check(build, plan_for(client, optimizer, (2, 2), pins=PINS[pins]), steps=2)


def test_the_manual_lists_all_that_the_server_knows(client):
    with pytest.raises(meshplan.InvalidRequest, match="optimizer") as raised:
        plan_for(client, "wrong", (1,))
    assert set(str(raised.value).split("one of ")[1].split(", ")) == {"none", *NAMES}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_real_one_is_recognized_by_its_name(name):
    if name == "adamw-8bit":
        pytest.importorskip("torchao")
    assert optimizers.name_of(optimizers.made(name, [torch.nn.Linear(2, 2).weight])) == name


def test_muon_takes_the_hidden_matrices(client):
    model = build()[0]
    projections = {name for name, _ in model.named_parameters() if name.endswith("_proj.weight")}
    assert set(plan_for(client, "muon", (1,)).proto.muon_parameters) == projections
    assert not plan_for(client, "adamw", (1,)).proto.muon_parameters


def test_a_target_refuses_what_its_settings_cannot_say(client):
    with pytest.raises(meshplan.InvalidRequest, match='optimizer is "muon", for which a target'):
        client.plan(meshplan.capture(*build()), "cpu:1x2", target="megatron", optimizer="muon")
