"""The manual's Python. tests/job/test_parallelize.py runs its training script under torchrun."""

import pytest
import torch
from torch import nn

import meshplan
from tests.docs.manual import PAGES, examples, shrunk
from tests.examples import ROOT
from tests.job import models


@pytest.fixture
def run(client, server, tmp_path, monkeypatch):
    """Runs a script among these names, and returns all names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MESHPLAN_SERVER", server.address)

    def run(script, **names):
        names |= {"torch": torch, "meshplan": meshplan, "client": client}
        exec(script, names)
        return names

    return run


def test_no_script_is_left_out():
    counts = {page.name: len(examples(page.name, "python")) for page in PAGES}
    tested = {"planning.md": 1, "operators.md": 1, "training.md": 2, "weights.md": 1}
    tested |= {"concepts.md": 1, "trainers.md": 1}
    assert {name: count for name, count in counts.items() if count} == tested


@pytest.mark.parametrize("budget", ["20GiB", "1KiB"])
def test_planning_from_python(run, budget):
    [script] = examples("planning.md", "python")
    script = shrunk(script, {"8x8": "1x2", "20GiB": budget})
    names = run(script, model=models.build("gpt2"), args=(), kwargs=models.largest())
    assert meshplan.Plan.load("plan.pb") == names["plan"]


def test_the_concepts_describe_their_plan(run):
    [script] = examples("concepts.md", "python")
    names = run(script)
    plan, program = names["plan"], names["plan"].proto.program
    listing = examples("concepts.md", "text")[0].splitlines()
    nodes = [f"{node.name:8} = {node.op}" for node in names["graph"].proto.nodes]
    assert [line.partition("(")[0] for line in listing] == nodes
    graphs = [program.graphs[segment.graph] for segment in program.stages[0].segments]
    shapes = [{tuple(value.type.shape) for value in graph.inputs} for graph in graphs]
    assert shapes == [{(256, 1024), (2048, 1024)}, {(256, 2048), (1024, 2048)}]
    assert round(plan.peak_bytes / 2**20) == 89


def test_planning_ahead_and_a_checkpoint(run):
    (reference := models.base("llama")).save_pretrained("source")
    script = shrunk(examples("training.md", "python")[1], {"h100-80gb:8x8": "cpu:1x1"})
    given = {"model": models.build("llama"), "largest": models.largest(), "pad": models.PAD}
    planned = run(script, source="source", **given)["planned"]
    batch = models.collate(models.ragged(4))
    torch.testing.assert_close(planned.step(**batch), reference(**batch).loss)

    optimizer = torch.optim.AdamW(planned.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    [script] = examples("weights.md", "python")
    names = run(script, planned=planned, optimizer=optimizer, scheduler=scheduler, step=7)
    assert names["step"] == 7


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return torch.ops.manual.swiglu(self.gate(x), self.up(x)).sum()


def test_a_custom_operator(run):
    @torch.library.custom_op("manual::swiglu", mutates_args=())
    def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return gate * up

    swiglu.register_fake(lambda gate, up: torch.empty_like(gate))
    swiglu.register_autograd(
        lambda ctx, grad: tuple(grad * each for each in reversed(ctx.saved_tensors)),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    [script] = examples("operators.md", "python")
    script = shrunk(script, {"ops.demo": "ops.manual", "h100-80gb:1x8": "cpu:1x1"})
    model, args = Gated(), (torch.randn(4, 8),)
    expected = model(*args)
    torch.testing.assert_close(run(script, model=model, args=args)["planned"].step(*args), expected)


def test_the_cluster_files(client, tmp_path):
    graph = meshplan.capture(Squared(nn.Linear(8, 8)), (torch.ones(64, 8),))
    clusters = []
    for text in examples("clusters.md", "yaml"):
        (file := tmp_path / "cluster.yaml").write_text(text)
        clusters.append(client.plan(graph, file, micro_batches=1).proto.cluster)
    uniform, mixed = clusters
    assert (uniform.device.memory_bytes, uniform.inter_node.bytes_per_second) == (80e9, 50e9)
    assert [(part.nodes, part.slowdown > 1) for part in mixed.parts] == [(7, False), (1, True)]


class Squared(nn.Sequential):
    def forward(self, x):
        return super().forward(x).pow(2).sum()


def test_the_sizes_of_the_worked_analysis(client):
    model = Squared(nn.Linear(8, 16, bias=False), nn.ReLU(), nn.Linear(16, 2, bias=False))
    *nodes, _ = client.analyze(meshplan.capture(model, (torch.ones(4, 8),))).nodes
    page = (ROOT / "docs/numbers.md").read_text()
    for x in nodes:
        assert f"| {x.saved_size} | {x.output_size} | {x.temp_size} | {x.accumulate_size} |" in page
