"""The job whose checkpoints are fixtures. A release writes them by running this in a folder."""

import json
from pathlib import Path

import torch
from torch import nn

import meshplan
from meshplan._verify import ranks

FOLDERS = sorted(Path(__file__).parent.glob("checkpoint-v*"))
SAVED_STEP = 3


class Classifier(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(6, 8), nn.Dropout(dropout), nn.Linear(8, 4)

    def forward(self, x, y):
        return nn.functional.cross_entropy(self.last(self.drop(self.first(x).tanh())), y)


def batch(step):
    """Without random numbers, which a PyTorch version may draw differently."""
    return (torch.arange(48.0) * (step + 1)).sin().view(8, 6), (torch.arange(8) + step) % 4


def start(plan, dropout):
    torch.manual_seed(0)
    planned = meshplan.apply(Classifier(dropout), plan)
    optimizer = torch.optim.AdamW(planned.parameters(), lr=0.05)
    return planned, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def train(planned, optimizer, scheduler, steps):
    losses = []
    for step in steps:
        losses.append(planned.step(*batch(step)).item())
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return losses


def resume(plan, dropout, checkpoint):
    planned, optimizer, scheduler = start(plan, dropout)
    done = planned.load(checkpoint, optimizer, scheduler=scheduler)
    losses = train(planned, optimizer, scheduler, range(done, done + 4))
    assert planned.plan == plan, "it has needed a server for another program"
    return losses


def save(plan, checkpoint):
    planned, optimizer, scheduler = start(plan, 0.5)
    train(planned, optimizer, scheduler, range(SAVED_STEP))
    planned.save(checkpoint, optimizer, scheduler=scheduler)


def write_fixtures():
    graph, plain = (meshplan.capture(Classifier(dropout), batch(0)) for dropout in (0.5, 0.0))
    with meshplan.Client() as client:
        pins = {"*": {"storage": "sharded", "input": "S0R"}}
        plan = client.plan(graph, "cpu:1x2", mesh=(2,), pins=pins, micro_batches=1)
        alone = client.plan(plain, "cpu:1x1")
    graph.save("graph.pb")
    plan.save("plan.pb")
    ranks.on_gloo(2, save, plan, "checkpoint")
    losses = {
        "two ranks": ranks.on_gloo(2, resume, plan, 0.5, "checkpoint")[0],
        "one device without dropout": resume(alone, 0.0, "checkpoint"),
    }
    Path("losses.json").write_text(json.dumps(losses, indent=2) + "\n")


if __name__ == "__main__":
    write_fixtures()
