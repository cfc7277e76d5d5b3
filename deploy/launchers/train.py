"""Trains a small model. Run it under torchrun."""

import argparse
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


def dataset() -> torch.Tensor:
    return torch.randn(STEPS * BATCH, WIDTH, generator=torch.Generator().manual_seed(0))


def collate(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    features = torch.stack(rows)
    return {"features": features, "labels": features[:, :CLASSES].argmax(dim=1)}


def example() -> tuple[nn.Module, tuple[()], dict[str, torch.Tensor]]:
    """The model and its global batch, which `meshplan plan train.py:example` captures too."""
    with torch.device("meta"):
        return Classifier(), (), collate([torch.empty(WIDTH)] * BATCH)


def read_plan(path: str) -> Any:
    """Only rank 0 needs the file."""
    plans = [meshplan.Plan.load(path) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(plans)
    return plans[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", nargs="?", help="a plan's file; without one, rank 0 makes a plan")
    parser.add_argument("--checkpoint", help="a shared folder to resume from and to save to")
    options = parser.parse_args()
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")

    model, args, kwargs = example()
    if options.plan:
        planned = meshplan.apply(model, read_plan(options.plan))
    else:
        planned = meshplan.parallelize(model, args, kwargs)
    optimizer = torch.optim.AdamW(planned.parameters(), lr=1e-2)
    done = planned.load(options.checkpoint, optimizer, missing_ok=True) if options.checkpoint else 0
    for step, batch in enumerate(planned.loader(dataset(), collate, start=done), done + 1):
        loss = planned.step_local(**batch)
        planned.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step} loss {float(loss):.4f}", flush=True)
        if options.checkpoint and step % 10 == 0:
            planned.save(options.checkpoint, optimizer, step)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
