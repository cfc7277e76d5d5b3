"""The readable analysis."""

import pytest
import torch
from torch import nn

import meshplan
from meshplan._formats.analysis import Analysis, MetaInfo
from meshplan._render.modules import sum_by_module
from meshplan._render.text import flop
from meshplan.v1 import analysis_pb2


class Tower(nn.Module):
    """Three equal layers and a wider one, with a head that is tied to the embedding."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(100, 8), nn.Linear(8, 100, bias=False)
        self.head.weight = self.embed.weight
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.Linear(8, n), nn.ReLU(), nn.Linear(n, 8)) for n in (16, 16, 16, 32))
        )

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens))).sum()


@pytest.fixture(scope="module")
def analysis(client):
    return client.analyze(meshplan.capture(Tower(), (torch.zeros(4, dtype=torch.long),)))


def model_of(analysis, depth):
    return sum_by_module(analysis.proto.nodes, analysis.proto.parameter_sizes, depth)


def outline(analysis, depth):
    return ["." * level + m.name for level, m in model_of(analysis, depth).walk()]


def test_equal_layers_are_folded_down_to_the_depth(analysis):
    assert outline(analysis, 0) == [""]
    assert outline(analysis, 1) == ["", ".embed", ".layers", ".head"]
    assert outline(analysis, 2) == ["", ".embed", ".layers", "..{0-2}", "..3", ".head"]
    assert "{0-2}, each of 3" in str(analysis)


def test_modules_add_up_to_the_totals_with_a_tied_weight_once(analysis):
    model, totals = model_of(analysis, 2), analysis.totals
    assert (model.parameter_bytes, model.saved_bytes) == (
        totals.parameter_bytes,
        totals.saved_bytes,
    )
    assert (model.fwd_flop, model.bwd_flop) == (totals.fwd_flop, totals.bwd_flop)
    embed, layers, head = model.children
    assert embed.parameter_bytes == head.parameter_bytes == 100 * 8 * 4
    assert layers.saved_bytes == sum(each.saved_bytes * each.count for each in layers.children)


def test_a_node_prints_what_is_not_zero():
    fields = {"saved_size": 2048, "fwd_flop": 3_000_000, "fwd_comm": 1 << 20}
    node = MetaInfo(analysis_pb2.MetaInfo(name="mm", sharding_spec=["S0R"], **fields))
    assert str(node) == (
        "mm: saved_size=2.00 KiB, fwd_flop=3.00 MFLOP, fwd_comm=1.00 MiB, sharding_spec=S0R"
    )
    assert str(MetaInfo(analysis_pb2.MetaInfo(name="view"))) == "view"


def test_names_stay_text():
    node = analysis_pb2.MetaInfo(name="a\x1b[2J", module_path="[bold]x\x1b[2J")
    assert "\x1b" not in str(MetaInfo(node))
    text = str(Analysis(analysis_pb2.Analysis(nodes=[node])))
    assert "[bold]x" in text and "\x1b" not in text


def test_flop_beyond_64_bits_are_exact_to_their_unit(client):
    size, layers = 2**20, 5
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(size, size, bias=False) for _ in range(layers)))
        analysis = client.analyze(meshplan.capture(model, (torch.empty(size, size),)))
    assert analysis.proto.totals.flop_unit == 1000
    assert analysis.totals.fwd_matmul_flop == layers * 2 * size**3 // 1000 * 1000 > 2**63
    assert analysis.totals.parameter_bytes == layers * 4 * size**2
    assert f"{flop(layers * 2 * size**3)} in matmuls" in str(analysis)
