"""What users do with a model whose parameters are partly on the host. Those have real values."""

import pytest
import torch

import meshplan
from meshplan._runtime.parameters.groups import local
from tests.cuda import steps
from tests.cuda.processes import in_new_process
from tests.marks import mostly_full
from tests.training.models import tiny


def use(path, folder):
    plan = meshplan.Plan.load(path)
    with steps.as_rank(0, plan):
        model, _, batch = tiny()
        name = next(name for name, _ in model.named_parameters() if "up_proj" in name)
        weight, given = model.get_parameter(name), model.get_parameter(name).detach().clone()
        planned = meshplan.apply(model, plan)
        optimizer = torch.optim.AdamW(model.parameters())
        assert {x.device.type for x in model.parameters()} == {"cpu", "cuda"}
        assert local(weight.detach()).is_pinned()

        planned.step(**batch)
        assert local(weight.grad).is_cpu and weight.grad.shape == weight.shape
        assert planned.clip_grad_norm_(1).is_cuda
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        assert local(optimizer.state[weight]["exp_avg"]).is_cpu
        with planned.gathered():
            assert model.get_parameter(name).is_cuda
        assert planned.full_state_dict()[name].shape == given.shape
        if torch.distributed.is_initialized():  # The other rank would not write its part.
            return
        trained = weight.detach().clone()
        torch.testing.assert_close(trained, given * (1 - 1e-5) - 1e-3)
        planned.save(folder, optimizer)
        optimizer.step()
        planned.load(folder, optimizer)
        assert torch.equal(weight, trained) and weight.is_pinned()
        assert optimizer.state[weight]["exp_avg"].eq(0.1).all()


CASES = {"alone": (1, {}, 1), "kept": (1, {}, 2), "split": (2, {}, 1)}
CASES["sharded"] = 2, {"placement": "RR"}, 1


@pytest.mark.parametrize("name", mostly_full(CASES, "sharded"))
def test_they_are_clipped_updated_gathered_and_saved(client, null_gpu, tmp_path, name):
    devices, pin, count = CASES[name]
    options = {"pins": {"*.mlp.*": {"storage": "host"} | pin}, "micro_batches": count}
    plan = client.plan(
        meshplan.capture(*tiny()), f"h100-80gb:1x{devices}", mesh=[devices], **options
    )
    plan.save(path := tmp_path / "plan.pb")
    in_new_process(use, path, tmp_path / "checkpoint")
