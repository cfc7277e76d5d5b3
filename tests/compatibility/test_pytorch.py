"""One pass over what the client does. tests/cuda repeats it under the other supported PyTorchs."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import meshplan
from meshplan._capture import identity
from meshplan._runtime.program import operators
from meshplan._torch.operators import NEWER_THAN_SERVER
from tests import zoo
from tests.compatibility import test_released
from tests.examples import ROOT
from tests.model import parts, twins
from tests.model.parts import Part
from tests.model.twins import Net, Twins, batch
from tests.training import models

LAYOUTS = [
    {"fsdp": 2, "micro_batch": 1, "recompute": "full"},
    {"tp": 2},
    {"pp": 2, "micro_batch": 2},
]


def llama():
    return models.tiny(seq=8, hidden_size=48, intermediate_size=64, vocab_size=64)


def trains_saves_and_loads(layout, folder):
    both = Twins(layout, lambda: llama()[0], lambda _: llama()[2])
    adamw = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3)
    optimizers = adamw(both.plain.parameters()), adamw(both.planned.parameters())
    both.train(1, optimizers)
    both.evaluate()
    both.planned.save(folder, optimizers[1])
    both.planned.step(**llama()[2])
    optimizers[1].step()
    optimizers[1].zero_grad()
    both.planned.load(folder, optimizers[1])
    both.train(1, optimizers)


def goes_on_after_a_failed_step(way):
    def fail_once(gradient):
        if failures:
            raise failures.pop()

    def hooked(_, x):
        x.register_hook(fail_once)
        return x

    failures = []
    both = Twins(way, lambda: Net(Part(hooked)), evaluation=False)
    both.backward()
    failures.append(ZeroDivisionError())
    with pytest.raises(ZeroDivisionError):
        both.planned.step(**batch(0))
    assert all(x.grad is not None for x in both.model.parameters())
    both.change(nn.Module.zero_grad)
    both.train()


def on_two_ranks(_, folder):
    for index, layout in enumerate(LAYOUTS):
        trains_saves_and_loads(layout, folder / str(index))
    goes_on_after_a_failed_step({"fsdp": 2, "micro_batch": 2})
    goes_on_after_a_failed_step({"dp": 2, "micro_batch": 2})


def test_two_ranks_train_as_plain_pytorch(server, tmp_path):
    twins.run(server, "sharded", on_two_ranks, tmp_path)


def test_one_device_trains_as_plain_pytorch(server, monkeypatch, tmp_path):
    monkeypatch.setenv("MESHPLAN_SERVER", server.address)
    trains_saves_and_loads("alone", tmp_path / "checkpoint")


@pytest.mark.parametrize("name", parts.ALL)
def test_the_models_own_gradients_and_effects_hold(name, server, monkeypatch):
    monkeypatch.setenv("MESHPLAN_SERVER", server.address)
    Twins("alone", lambda: Net(parts.ALL[name]()), evaluation=False).train(2)


@pytest.mark.full
def test_pytorch_may_be_installed_outside_the_environment(server, tmp_path):
    for name in "torch", "nvidia":  # A wheel finds CUDA's libraries beside itself.
        (tmp_path / name).symlink_to(Path(torch.__file__).parents[1] / name)
    code = (
        "from tests.model import parts, twins;"
        "twins.Twins('alone', lambda: twins.Net(parts.ALL['reentrant']())).train(2)"
    )
    path = f"{tmp_path}:{os.environ['PYTHONPATH']}:{ROOT}"
    env = os.environ | {"PYTHONPATH": path, "MESHPLAN_SERVER": server.address}
    subprocess.run([sys.executable, "-c", code], env=env, check=True)


def in_the_servers_pytorch(code):
    """What Python code prints in the environment that the server is built in."""
    python = Path(os.environ["CONDA_PREFIX"], "bin/python")
    env = os.environ | {"PYTHONPATH": f"{ROOT}/client/python:{ROOT}"}
    return subprocess.check_output([python, "-c", code], env=env, text=True)


def argument_names():
    """By overload, of the operators that a plan may call and that return new tensors."""
    found = {}
    for full in operators._allowed():
        schema = torch._C._get_schema(*full.partition(".")[::2])
        gives_tensors = any("Tensor" in str(x.type) for x in schema.returns)
        if gives_tensors and not any(x.is_out for x in schema.arguments) and "_for_mps" not in full:
            found[full.replace("::", ".")] = [x.name for x in schema.arguments]
    return found


def test_operators_have_the_servers_arguments_or_are_known_to_be_newer():
    code = f"import json, {__name__} as x; print(json.dumps(x.argument_names()))"
    own, servers = argument_names(), json.loads(in_the_servers_pytorch(code))
    assert {name for name in own.keys() & servers.keys() if own[name] != servers[name]} == set()
    known = {".".join(name.split(".")[:2]) for name in servers}
    assert not known & NEWER_THAN_SERVER
    newer = {".".join(name.split(".")[:2]) for name in own} - known
    writes = {name for name in newer if name.endswith("_")}  # No rule can describe those.
    # An older version has only those for named tensors besides.
    assert torch.__version__ < "2.13" or newer - writes <= NEWER_THAN_SERVER


@pytest.mark.skipif(not hasattr(torch.linalg, "matrix_sqrth"), reason="no operator is newer")
def test_an_operator_that_the_server_lacks_trains(server, monkeypatch):
    def root(self, x):
        weight = self.inner.weight
        return x @ torch.linalg.matrix_sqrth(weight @ weight.T + torch.eye(len(weight)))

    monkeypatch.setenv("MESHPLAN_SERVER", server.address)
    Twins("alone", lambda: Net(Part(root, inner=nn.Linear(twins.WIDTH, twins.WIDTH)))).train(2)


def test_a_graph_is_the_one_that_a_stored_plan_was_made_for():
    graph = meshplan.capture(*test_released.build())
    stored = meshplan.Graph.load(test_released.VERSIONS[0] / "graph.pb")
    assert identity.digest(graph.proto) == identity.digest(stored.proto)


@pytest.mark.full
@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v3_large", "swin_t", "unet", "lstm"])
def test_a_graph_is_the_one_that_the_servers_pytorch_gives(name, tmp_path):
    """So a plan that was made under one version needs no new program under another.

    The models are not from transformers, whose version differs between the environments too.
    """
    path = tmp_path / "graph.pb"
    in_the_servers_pytorch(
        "import meshplan; from tests import zoo;"
        f"meshplan.capture(*zoo.build({name!r}), evaluation=False).save({str(path)!r})"
    )
    own, other = (
        meshplan.capture(*zoo.build(name), evaluation=False).proto,
        meshplan.Graph.load(path).proto,
    )
    assert identity.digest(own) == identity.digest(other), identity.difference(other, own)
