"""Trains a small model with a plan. Run it under torchrun: train.py PLAN."""

import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import meshplan

BATCH, WIDTH, CLASSES, STEPS = 256, 128, 16, 20


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, CLASSES)
        )

    def forward(self, features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(features), labels)


def batch(step: int) -> dict[str, torch.Tensor]:
    """The global batch, which must be the same on every rank."""
    features = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step))
    return {"features": features, "labels": features[:, :CLASSES].argmax(dim=1)}


def example() -> tuple[nn.Module, tuple[()], dict[str, torch.Tensor]]:
    """What `meshplan plan train.py:example` captures."""
    with torch.device("meta"):
        model = Classifier()
    return model, (), {name: tensor.to("meta") for name, tensor in batch(0).items()}


def main(plan_file: str) -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    is_first = dist.get_rank() == 0

    # So that the nodes need no shared folder.
    plans: list[Any] = [meshplan.Plan.load(plan_file) if is_first else None]
    dist.broadcast_object_list(plans)

    torch.manual_seed(0)
    planned = meshplan.apply(Classifier(), plans[0])
    optimizer = torch.optim.AdamW(planned.parameters(), lr=1e-2)
    for step in range(STEPS):
        loss = planned.step(**batch(step))
        optimizer.step()
        optimizer.zero_grad()
        if is_first:
            print(f"step {step} loss {float(loss):.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
