"""What a checkpoint restores, and what `load` refuses."""

import pytest
import torch
from torch import nn

import meshplan
from meshplan._verify import ranks
from tests.job import models
from tests.job.models import apply


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(6, 9, bias=False), nn.BatchNorm1d(9), nn.Linear(9, 6))
        self.gain = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return (self.layers(x) * self.gain - x).square().mean()


class Average:
    """Of the weights, as diffusion models keep one."""

    def __init__(self, model):
        self.state = {"weights": {n: x.detach().clone() for n, x in model.named_parameters()}}

    def update(self, model):
        self.state["count"] = self.state.get("count", 0) + 1  # A fresh one lacks it.
        for name, parameter in model.named_parameters():
            self.state["weights"][name].lerp_(parameter.detach(), 0.5)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9},
    "Adam": {"amsgrad": True},
    "NAdam": {},
    "RMSprop": {"centered": True},
    "Adagrad": {"foreach": True},
}
BATCHES = torch.randn(4, 12, 6, generator=torch.Generator().manual_seed(0))


def train(plan, folder, stop):
    """With each optimizer, beside a second one for the gain. With no plan, in plain PyTorch."""
    results = {}
    for kind, options in OPTIMIZERS.items():
        model = meshplan.apply(Normed(), plan) if plan else Normed()
        gain, *others = model.parameters()
        optimizer = getattr(torch.optim, kind)(others, **options)
        more = {"second": torch.optim.AdamW([gain]), "average": Average(model)}
        done = model.load(folder / kind, optimizer, True, **more) if plan else 0
        for batch in BATCHES[done:stop]:
            model.step(batch) if plan else model(batch).backward()
            for each in (optimizer, more["second"]):
                each.step()
                each.zero_grad()
            more["average"].update(model)
        if plan:
            model.save(folder / kind, optimizer, **more)
        average = more["average"].state
        assert average["count"] == stop
        results[kind] = model.full_state_dict() if plan else model.state_dict()
        for name, tensor in average["weights"].items():
            results[kind][f"average {name}"] = getattr(tensor, "full_tensor", tensor.clone)()
    return results


def test_optimizers_buffers_and_other_objects_move_between_clusters(client, tmp_path):
    graph = meshplan.capture(Normed(), (BATCHES[0],), evaluation=False)
    alone = client.plan(graph, "cpu:1x1")
    two = client.plan(graph, "cpu:1x2", mesh=(2,), pins={"layers.*": {"storage": "sharded"}})
    train(alone, tmp_path, 1)
    ranks.on_gloo(2, train, two, tmp_path, 3)
    found = train(alone, tmp_path, 4)
    for kind, expected in train(None, None, 4).items():
        models.assert_same(found[kind], expected, 1e-4)


def test_a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing(tmp_path):
    def layers(*widths):
        return apply(nn.Sequential(*(nn.Linear(2, width, bias=False) for width in widths)))

    def sgd(planned):
        return torch.optim.SGD(planned.parameters())

    first, second = (saved := layers(2, 3)).parameters()
    saved.save(tmp_path / "bare")
    saved.save(tmp_path, torch.optim.SGD([{"params": first}, {"params": second, "lr": 1}]), 5)
    fresh = layers(2, 3)
    before = fresh.full_state_dict()
    for load, message in [
        (lambda: layers(2).load(tmp_path), "another model, with '1.weight'"),
        (lambda: layers(2, 3, 3).load(tmp_path), "another model, without '2.weight'"),
        (lambda: layers(2, 4).load(tmp_path), r"'1.weight' has the shape \[3, 2\] there"),
        (lambda: fresh.load(tmp_path, torch.optim.Adam(fresh.parameters())), "SGD, and not Adam"),
        (lambda: fresh.load(tmp_path, sgd(fresh)), "its optimizer has other groups"),
        (lambda: fresh.load(tmp_path, sgd(saved)), "make it after apply"),
        (lambda: fresh.load(tmp_path / "bare", sgd(fresh)), "has no optimizer for '0.weight'"),
        (lambda: fresh.load(tmp_path, average=Average(fresh)), "it has no stateful.average"),
        (lambda: fresh.save(tmp_path, epoch=3), "stateful.epoch needs state_dict"),
        (lambda: fresh.save(tmp_path, None, 1.5), "step must be an integer"),
        (lambda: fresh.load(None), "path must be a folder's name"),
    ]:
        with pytest.raises(meshplan.InvalidRequest, match=message):
            load()
    with pytest.raises(FileNotFoundError, match="there is no checkpoint in"):
        fresh.load(tmp_path / "none")
    assert fresh.load(tmp_path / "none", missing_ok=True) == 0
    torch.testing.assert_close(fresh.full_state_dict(), before, atol=0, rtol=0)
    assert fresh.load(tmp_path) == 5

    (tmp_path / ".metadata").write_text("")
    with pytest.raises(meshplan.InvalidRequest, match="is damaged"):
        fresh.load(tmp_path, missing_ok=True)
