"""A user's script for torchrun. It trains with plan.pb, beside a plain copy of the model."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import meshplan


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 512), nn.GELU(), nn.Linear(512, 32))

    def forward(self, x):
        return nn.functional.mse_loss(self.layers(x), x)


def example():
    torch.manual_seed(0)
    return Regression(), (torch.randn(64, 32),), {}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    plain, batch, _ = example()
    planned = meshplan.apply(copy.deepcopy(plain), meshplan.Plan.load("plan.pb"))
    optimizers = [torch.optim.AdamW(each.parameters()) for each in (plain, planned)]
    for _ in range(3):
        expected = plain(*batch)
        expected.backward()
        torch.testing.assert_close(float(planned.step(*batch)), expected.item(), rtol=1e-4, atol=0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    print("trained with", meshplan.__file__)
    dist.barrier()
    dist.destroy_process_group()
