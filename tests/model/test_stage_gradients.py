"""In a pipeline, code that reduces over all gradients is right or raises."""

import pytest
import torch
from torch import nn

import meshplan
from meshplan._verify.ranks import on_gloo
from tests.model import twins
from tests.model.twins import Net, Twins


def gradients(parameters):
    return [x.grad for x in parameters if x.grad is not None]


def added_in_place(parameters):
    total = torch.zeros(())
    for gradient in gradients(parameters):
        total.add_(gradient.square().sum())


REDUCTIONS = [
    lambda x: torch.stack([g.norm() for g in gradients(x)]).norm(),
    lambda x: sum(g.detach().data.norm().item() ** 2 for g in gradients(x)),
    lambda x: max(g.abs().max() for g in gradients(x)),
    lambda x: torch.cat([(p.abs() * p.grad).flatten() for p in x if p.grad is not None]).norm(),
    lambda x: sum(torch._foreach_norm(gradients(x))),
    lambda x: sum(g.norm() for g in gradients(x) if g.ndim > 1),
    added_in_place,
]


def refused():
    return pytest.raises(meshplan.InvalidRequest, match=r"combines the gradients.*get_total_norm")


def reductions_are_refused(both):
    for reduction in REDUCTIONS:
        for owner in both.model, both.planned:
            with refused():
                reduction(list(owner.parameters()))
    with refused():
        torch.optim.LBFGS(both.planned.parameters()).step(lambda: torch.zeros(()))


def one_module_may_be_reduced(both):
    for name, layer in both.model.named_modules():
        if isinstance(layer, nn.Linear) and not layer.weight.is_meta:
            found, expected = (
                sum(g.norm().item() ** 2 for g in gradients(x.parameters()))
                for x in (layer, both.plain.get_submodule(name))
            )
            assert found == pytest.approx(expected, rel=1e-4)


def a_rank_may_compare_its_own(both):
    found = torch.cat([x.grad.flatten() for x in both.planned.parameters()])
    own = (both.plain.get_parameter(name) for name, _ in both.planned.named_parameters())
    assert (found - torch.cat([x.grad.flatten() for x in own])).norm() < 1e-5


def sharpness_aware_step_with_the_total_norm(model):
    scale = 0.1 / nn.utils.get_total_norm(gradients(model.parameters()))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad * scale
                parameter.grad[:1] = 0
                parameter.add_(parameter.grad)


class Momentum(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for x in self.param_groups[0]["params"]:
            x.sub_(self.state[x].setdefault("sum", x.grad.clone()).add_(x.grad), alpha=0.1)


def in_a_pipeline(layout, folder):
    both = Twins(layout, Net)
    both.backward()
    reductions_are_refused(both)
    one_module_may_be_reduced(both)
    a_rank_may_compare_its_own(both)
    both.change(sharpness_aware_step_with_the_total_norm)
    both.assert_same_gradients()
    optimizers = Momentum(both.plain.parameters()), Momentum(both.planned.parameters())
    both.train(1, optimizers)
    both.planned.save(folder, optimizers[1])
    both.planned.load(folder, optimizers[1])
    both.train(1, optimizers)


@pytest.mark.parametrize("fsdp", [1, 2])
def test_in_a_pipeline(server, fsdp, tmp_path):
    layout = {"pp": 2, "fsdp": fsdp, "micro_batch": 2}
    on_gloo(2 * fsdp, twins.with_server, server.address, in_a_pipeline, layout, tmp_path / "saved")
