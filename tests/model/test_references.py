"""What the user has made from a model before `apply`, or does to its parameters, still works."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.optim import swa_utils
from transformers.optimization import Adafactor

import meshplan
from tests.marks import mostly_full
from tests.model import twins
from tests.model.parts import Part
from tests.model.twins import Net, Twins, batch, whole

OPTIMIZERS = {
    "momentum": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "adamw": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3),
    "foreach": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3, foreach=True),
    "fused": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3, fused=True),
    "adafactor": torch.optim.Adafactor,
    "adafactor of transformers": functools.partial(Adafactor, lr=0.01, relative_step=False),
}


def optimizer_made_before(name, way):
    both = Twins(way, Net, prepare=lambda model: OPTIMIZERS[name](model.parameters()))
    both.train(3, both.prepared)


def optimizer_that_has_stepped(way):
    def prepare(model):
        optimizer = OPTIMIZERS["adamw"](model.parameters())
        model(**batch(0)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return optimizer

    both = Twins(way, Net, prepare=prepare)
    both.train(2, both.prepared)


def parameters_stay_the_same_objects(way):
    both = Twins(way, Net, prepare=lambda model: dict(model.named_parameters()))
    both.train()
    assert all(x is both.prepared[1][name] for name, x in both.model.named_parameters())


def average_made_before(way):
    both = Twins(way, Net, prepare=copy.deepcopy)
    both.train(2)
    for average, model in zip(both.prepared, both.models, strict=True):
        for name, _ in both.planned.named_parameters():
            with torch.no_grad():
                average.get_parameter(name).lerp_(model.get_parameter(name), 0.5)
    for name, _ in both.planned.named_parameters():
        expected, actual = (average.get_parameter(name) for average in both.prepared)
        both.assert_close(name, actual, expected)


def weights_swapped_for_an_evaluation(way):
    both = Twins(way, Net)
    both.train()
    kept = [(x, x.data) for model in both.models for x in model.parameters()]
    for parameter, data in kept:
        parameter.data = data * 0.5
    both.evaluate()
    for parameter, data in kept:
        parameter.data = data
    both.train()


def stock_clipping(way):
    both = Twins(way, Net)
    both.backward()
    expected = nn.utils.clip_grad_norm_(both.plain.parameters(), 0.05)
    both.assert_close("the norm", nn.utils.clip_grad_norm_(both.model.parameters(), 0.05), expected)
    both.assert_same_gradients()


def norms_by_hand(way):
    both = Twins(way, Net)
    both.backward()
    for name, parameter in both.planned.named_parameters():
        expected = both.plain.get_parameter(name).grad.norm().item()
        assert parameter.grad.norm().item() == pytest.approx(expected, rel=1e-4)


def optimizer_in_backward(way):
    def step(parameter):
        with torch.no_grad():
            parameter.sub_(parameter.grad, alpha=0.1)
        parameter.grad = None

    def prepare(model):
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(step)

    both = Twins(way, Net, prepare=prepare)
    both.backward()
    both.backward()
    both.assert_same_state()


@pytest.mark.parametrize("way", mostly_full(twins.WAYS, "alone", "sharded", "pipeline"))
def test_references(server, way):
    cases = [functools.partial(optimizer_made_before, name) for name in OPTIMIZERS]
    cases += [optimizer_that_has_stepped, parameters_stay_the_same_objects, average_made_before]
    cases += [weights_swapped_for_an_evaluation]
    twins.run_each(server, way, [*cases, stock_clipping, norms_by_hand, optimizer_in_backward])


def stock_average(way):
    average_of = functools.partial(swa_utils.AveragedModel, avg_fn=swa_utils.get_ema_avg_fn(0.5))
    both = Twins(way, Net, prepare=average_of)
    for _ in range(2):
        both.train()
        for average, model in zip(both.prepared, both.models, strict=True):
            average.update_parameters(model)
    both.assert_close("the loss", *(average(**batch(0)) for average in both.prepared))


def test_the_averaged_model_of_pytorch_follows_a_sharded_one(server):
    twins.run(server, "sharded", stock_average)


def written_through_a_view(way):
    both = Twins(way, Net)
    with pytest.raises(meshplan.InvalidRequest, match="view across the shards"):
        both.model.layers[0].weight.data[3:11].zero_()
    both.train()


def test_a_write_that_would_reach_only_a_copy_is_refused(server):
    twins.run(server, "sharded", written_through_a_view)


def noisy_losses(way):
    runs = []
    for number in 1, 1, 2:
        twins.seed(0)
        model = Net(Part(lambda _, x: x + torch.randn_like(x)))
        plan = twins.make_plan(way, model, batch(0))
        torch.manual_seed(number)
        planned = meshplan.apply(model, plan)
        calls = planned.step, planned.step, planned.evaluate, planned.evaluate
        runs.append([whole(call(**batch(0))).item() for call in calls])
    return runs


@pytest.mark.parametrize("way", ["alone", "sharded"])
def test_manual_seed_decides_the_noise_and_each_call_has_its_own(server, way):
    first, again, other = twins.run(server, way, noisy_losses)[0]
    assert first == again and len({*first, *other}) == 8
