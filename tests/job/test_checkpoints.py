"""What a checkpoint restores, and what `load` refuses."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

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
    with_empty = torch.optim.SGD([torch.empty(0), *fresh.parameters()])
    for load, message in [
        (lambda: layers(2).load(tmp_path), "another model, with '1.weight'"),
        (lambda: layers(2, 3, 3).load(tmp_path), "another model, without '2.weight'"),
        (lambda: layers(2, 4).load(tmp_path), r"'1.weight' has the shape \[3, 2\] there"),
        (lambda: fresh.load(tmp_path, torch.optim.Adam(fresh.parameters())), "SGD, and not Adam"),
        (lambda: fresh.load(tmp_path, sgd(fresh)), "its optimizer has other groups"),
        (lambda: fresh.load(tmp_path, sgd(saved)), "not the model's parameters"),
        (lambda: fresh.load(tmp_path, with_empty), "not the model's parameters"),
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


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.seen = {"count": 0}

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(Counting(), Counting())

    def forward(self, x):
        return self.layers(x).square().mean()


def extra_states(plan, folder):
    planned = meshplan.apply(model := Stack(), plan)
    for layer in model.layers:
        if not layer.weight.is_meta:
            layer.seen = {"count": 3, "largest": torch.arange(2.0)}
    planned.save(folder)
    meshplan.apply(model := Stack(), plan).load(folder)
    return [layer.seen for layer in model.layers]


def test_extra_state_is_restored_from_the_stage_that_has_its_module(client, tmp_path):
    graph = meshplan.capture(Stack(), (BATCHES[0],), evaluation=False)
    plan = client.estimate(graph, "cpu:1x2", {"pp": 2, "micro_batch": 6}, advise=False)
    expected = [{"count": 3, "largest": torch.arange(2.0)}] * 2
    torch.testing.assert_close(ranks.on_gloo(2, extra_states, plan, tmp_path), [expected] * 2)
    apply(model := Stack()).load(tmp_path)
    torch.testing.assert_close([layer.seen for layer in model.layers], expected)

    model.layers[1] = nn.Linear(6, 6)
    with pytest.raises(meshplan.InvalidRequest, match=r"with 'extra_state\.layers\.1'"):
        apply(model).load(tmp_path)


def test_tensors_that_a_wrapper_renames_in_the_state_dict_are_saved_and_given(tmp_path):
    def build():
        return nn.Sequential(checkpoint_wrapper(nn.Linear(2, 2)))

    apply(saved := build()).save(tmp_path)
    apply(loaded := build()).load(tmp_path)
    apply(given := build().to("meta"), weights=saved.state_dict())
    for model in (loaded, given):
        torch.testing.assert_close(model.state_dict(), saved.state_dict(), atol=0, rtol=0)


def test_an_object_that_rejects_its_state_leaves_the_model_and_the_optimizer(tmp_path):
    (saved := apply(nn.Linear(2, 2))).save(
        tmp_path, torch.optim.SGD(saved.parameters(), 1), teacher=nn.Linear(2, 3)
    )
    planned = apply(nn.Linear(2, 2))
    before, optimizer = planned.full_state_dict(), torch.optim.SGD(planned.parameters(), 2)
    with pytest.raises(RuntimeError, match="size mismatch"):
        planned.load(tmp_path, optimizer, teacher=nn.Linear(2, 4))
    torch.testing.assert_close(planned.full_state_dict(), before, atol=0, rtol=0)
    assert optimizer.param_groups[0]["lr"] == 2


STATISTICS = {
    "whole": torch.arange(36.0).view(6, 6),
    "rows": torch.arange(6.0).view(6, 1),
    "columns": torch.arange(6.0).view(1, 6),
    "flat": torch.arange(6.0),
}


def statistics_of_other_shapes(plan, folder):
    def start():
        planned = meshplan.apply(model := Stack(), plan)
        return planned, torch.optim.SGD(model.parameters()), model.layers[0].weight

    planned, optimizer, weight = start()
    placements = {"rows": Shard(0), "columns": Replicate(), "flat": Shard(0)}
    optimizer.state[weight] = STATISTICS | {
        key: distribute_tensor(STATISTICS[key], weight.device_mesh, [placement])
        for key, placement in placements.items()
    }
    planned.save(folder, optimizer)
    planned, optimizer, weight = start()
    planned.load(folder, optimizer)
    state = optimizer.state[weight]
    return state | {key: state[key].full_tensor() for key in placements}


def test_state_that_is_not_laid_out_as_its_parameter_is_restored(client, tmp_path):
    graph = meshplan.capture(Stack(), (BATCHES[0],), evaluation=False)
    plan = client.plan(graph, "cpu:1x2", mesh=(2,), pins={"*": {"storage": "sharded"}})
    found = ranks.on_gloo(2, statistics_of_other_shapes, plan, tmp_path)
    torch.testing.assert_close(found, [STATISTICS] * 2)
    planned = apply(model := Stack())
    planned.load(tmp_path, optimizer := torch.optim.SGD(model.parameters()))
    torch.testing.assert_close(optimizer.state[model.layers[0].weight], STATISTICS)


def train_all_stages(plan, folder, steps):
    """The optimizer holds every parameter, and has state for each from the start."""
    planned = meshplan.apply(model := Stack(), plan)
    optimizer = torch.optim.Adagrad(model.parameters())
    for batch in BATCHES[planned.load(folder, optimizer, True) : steps]:
        planned.step(batch)
        optimizer.step()
        optimizer.zero_grad()
    planned.save(folder, optimizer)
    return {name: x for name, x in planned.full_state_dict().items() if torch.is_tensor(x)}


def test_an_optimizer_may_hold_the_parameters_of_other_stages(client, tmp_path):
    graph = meshplan.capture(Stack(), (BATCHES[0],), evaluation=False)
    alone = client.plan(graph, "cpu:1x1")
    pipeline = client.estimate(graph, "cpu:1x2", {"pp": 2, "micro_batch": 6}, advise=False)
    train_all_stages(alone, tmp_path, 1)
    ranks.on_gloo(2, train_all_stages, pipeline, tmp_path, 3)
    expected = train_all_stages(alone, tmp_path / "straight", 4)
    models.assert_same(train_all_stages(alone, tmp_path, 4), expected, 1e-5)


def test_extra_state_among_the_weights_is_given_to_its_module():
    (real := Counting()).seen = {"count": 3}
    apply(model := Counting().to("meta"), weights=real.state_dict())
    assert model.seen == {"count": 3} and model.seen is not real.seen
