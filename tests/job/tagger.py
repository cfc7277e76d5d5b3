"""A model of two layers with padded batches, which is quick to capture and to train."""

import torch
from torch import nn

import meshplan
from tests.job import models

ROWS = 8
PAD = {"x": 0, "labels": -100}


class Tagger(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head, self.drop = (
            nn.Embedding(16, 8),
            nn.Linear(8, 16),
            nn.Dropout(dropout),
        )

    def forward(self, x, labels, scale):
        logits = self.head(self.drop(self.embed(x)) * scale)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss, "first": logits[:, 0, 0], "size": logits.square().mean()}


def rows(count):
    return [row % 16 for row in models.ragged(count)]


def collate(own):
    x, labels = models.collate(own).values()
    return {"x": x, "labels": labels, "scale": torch.full((1, 8), 2.0)}


def capture(model, pad=PAD, **options):
    largest = collate([torch.zeros(models.COLUMNS, dtype=torch.long)] * ROWS)
    return meshplan.capture(model, tuple(largest.values()), pad=pad, **options)


def plan_on(client, graph, mesh, data_axes, **options):
    plan = client.plan(graph, f"cpu:1x{torch.Size(mesh).numel()}", mesh=mesh, **options)
    plan.proto.data_axes[:] = data_axes  # Any choice must give the same numbers.
    return plan
