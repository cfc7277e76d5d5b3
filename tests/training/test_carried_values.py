"""Layers between which more than one value passes are segments too."""

import functools

import pytest
import torch
import transformers as hf
from torch import nn

import meshplan
from tests.marks import mostly_full
from tests.training import harness

LAYERS = 4


def t5(rows=4, width=16):
    torch.manual_seed(0)
    sizes = {"d_model": width, "d_kv": width // 4, "d_ff": 2 * width, "num_heads": 4}
    others = {"dropout_rate": 0, "decoder_start_token_id": 0, "use_cache": False}
    config = hf.T5Config(vocab_size=64, num_layers=LAYERS, **sizes, **others)
    batch = {"input_ids": torch.randint(64, (rows, 12)), "labels": torch.randint(64, (rows, 8))}
    batch["attention_mask"] = (torch.arange(12) < 9 + torch.arange(rows)[:, None]).long()
    return hf.T5ForConditionalGeneration(config), (), batch


class Conditioned(nn.Module):
    """Each layer is scaled by one embedding, as a diffusion transformer's are by the time's."""

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.linear = nn.Linear(8, 32), nn.Linear(32, 32)

        def forward(self, x, time):
            return x + self.linear(x * self.scale(time)[:, None]).tanh()

    def __init__(self):
        super().__init__()
        self.time, self.patches, self.head = nn.Linear(1, 8), nn.Linear(3, 32), nn.Linear(32, 3)
        self.layers = nn.ModuleList(self.Layer() for _ in range(LAYERS))

    def forward(self, x, time):
        time, hidden = self.time(time).sin(), self.patches(x)
        for layer in self.layers:
            hidden = layer(hidden, time)
        return (self.head(hidden) - x).square().mean()


def conditioned(rows=4):
    torch.manual_seed(0)
    return Conditioned(), (), {"x": torch.randn(rows, 20, 3), "time": torch.rand(rows, 1)}


class Relaying(nn.Module):
    """Each layer hands the next a small state beside its result, as some routers do."""

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.gate, self.linear = (
                nn.Linear(32, 4),
                nn.Linear(4, 32),
                nn.Linear(32, 32),
            )

        def forward(self, x, state):
            state = self.down(x) + state / 2
            return x + self.linear(x).tanh() * self.gate(state), state

    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Linear(3, 32), nn.Linear(32, 3)
        self.layers = nn.ModuleList(self.Layer() for _ in range(LAYERS))

    def forward(self, x):
        hidden, state = self.patches(x), 0
        for layer in self.layers:
            hidden, state = layer(hidden, state)
        return (self.head(hidden) - x).square().mean()


def relaying():
    torch.manual_seed(0)
    return Relaying(), (), {"x": torch.randn(4, 20, 3)}


MODELS = {
    "t5": t5,
    "conditioned": conditioned,
    "relaying": relaying,
    "one row": functools.partial(t5, 1),
}


@pytest.mark.parametrize("budget", mostly_full([None, "min"], "min"))
@pytest.mark.parametrize("name", mostly_full(MODELS, "conditioned", "relaying"))
def test_they_train_as_one_process_does(client, name, budget):
    plan = harness.make_plan(client, MODELS[name], (2, 2), budget)
    assert len(plan.proto.program.stages[0].segments) > LAYERS
    harness.check(MODELS[name], plan)


def test_fsdp_gathers_one_layer_at_a_time(client):
    graph = meshplan.capture(*t5(width=256))
    plan = client.estimate(graph, "cpu:1x4", {"fsdp": 4, "recompute": "full"}, advise=False)
    assert len(plan.proto.program.stages[0].regions) == 2 * LAYERS
    weights = 4 * plan.proto.peak_by_kind.parameter_bytes
    assert max(x.peak_by_kind.gathered_bytes for x in plan.proto.timeline) < weights / 2


def test_t5s_bias_is_laid_out_for_a_fused_kernel_and_the_bound_holds(client):
    model, _, _ = t5(width=256)
    tokens = torch.zeros(8, 2048, dtype=torch.int64)
    graph = meshplan.capture(model, kwargs={"input_ids": tokens, "labels": tokens})
    options = {"precision": "bf16-mixed", "micro_batches": 1}
    plan = client.plan(graph, "h100-80gb:1x1", **options)
    stock = client.estimate(graph, "h100-80gb:1x1", {}, precision="bf16-mixed", advise=False)
    assert plan.peak_bytes < stock.peak_bytes / 2
    assert plan.proto.least_step_seconds < plan.step_seconds < stock.step_seconds / 2


def test_a_pipeline_is_cut_only_where_nothing_is_carried(client):
    estimate = functools.partial(client.estimate, meshplan.capture(*t5()), advise=False)
    plan = estimate("cpu:1x2", {"pp": 2, "micro_batch": 2, "recompute": "full"})
    assert plan.proto.stages[0].last_module.startswith("encoder")
    harness.check(t5, plan)
    with pytest.raises(meshplan.InvalidRequest, match="layers"):
        estimate("cpu:1x4", {"pp": 4, "micro_batch": 1})
