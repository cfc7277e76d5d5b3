"""`meshplan report`, and its page in a real browser."""

import itertools
import json
import random
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from google.protobuf import json_format
from google.protobuf.message import Message
from playwright.sync_api import expect
from torch import nn

import meshplan
from meshplan._cli.main import main
from meshplan._render.text import duration, size
from meshplan._report import Subject, activities, check_plan, differences, mesh, render_report
from meshplan.v1 import plan_pb2
from tests.examples import ROOT
from tests.training.programs import named_program

MARKUP = '</script><img src=x onerror=alert(1)><a href="x">%{y}{{7*7}}&lt;<!--'
LAYERS = 12


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(self.layer() for _ in range(LAYERS)))
        self.neck, self.head = nn.Linear(32, 32), nn.Linear(32, 8)

    @staticmethod
    def layer():
        return nn.Sequential(
            OrderedDict(up=nn.Linear(32, 64), act=nn.Tanh(), down=nn.Linear(64, 32))
        )

    def forward(self, x):
        return self.head(self.neck(self.layers(x))).square().mean()


class Mean(nn.Module):
    def forward(self, x):
        return x.square().mean()


@pytest.fixture(scope="module")
def graph():
    captured = meshplan.capture(Tower(), (torch.ones(64, 32),), evaluation=False)
    text = json_format.MessageToJson(captured.proto).replace("neck", json.dumps(MARKUP)[1:-1])
    return meshplan.Graph(json_format.Parse(text, type(captured.proto)()))


@pytest.fixture(scope="module")
def files(client, graph, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    options = {"mesh": (2, 2), "micro_batches": 1}
    kept = {"*": {"keep": "all"}}
    saved = {
        "graph": graph,
        "kept": client.plan(graph, "cpu:2x2", pins=kept, **options),
        "recomputed": client.plan(
            graph, "cpu:2x2", pins=kept | {"layers.3": {"keep": "input"}}, **options
        ),
        "pipeline": client.estimate(graph, "cpu:2x2", {"dp": 2, "pp": 2, "micro_batch": 8}),
    }
    saved["kept"].proto.warnings.append(MARKUP)
    for name, each in saved.items():
        each.save(folder / name)
    return SimpleNamespace(**{name: str(folder / name) for name in saved})


def traces(page, chart):
    figure = page.get_by_role("img", name=chart).evaluate("chart => chart.data")
    return {trace.get("name"): trace for trace in figure}


def test_the_tree_folds_and_searches_and_names_stay_text(open_report, files):
    page = open_report(files.kept)
    plan, tree = meshplan.Plan.load(files.kept), page.locator(".tree")
    expect(page.locator(".headline")).to_contain_text(size(plan.peak_bytes))
    expect(page.locator(".headline")).to_contain_text(duration(plan.step_seconds))
    kinds = traces(page, "Memory over a step")
    stacked = map(sum, zip(*(trace["y"] for name, trace in kinds.items() if name), strict=True))
    assert max(stacked) * 1024 == pytest.approx(plan.peak_bytes)

    names, search = tree.locator("td.name > :first-child"), tree.get_by_role("searchbox")
    tree.get_by_role("button", name="Fold all", exact=True).click()
    expect(names).to_contain_text(["(model)", "layers", MARKUP])
    expect(tree.locator(".count")).to_have_count(0)
    tree.get_by_role("button", name="layers").click()
    expect(tree.locator(".count").first).to_contain_text("each of")
    tree.get_by_role("button", name="layers").click()
    expect(tree.locator(".count")).to_have_count(0)

    search.fill("LAYERS.7.up")  # It is inside a row of equal layers.
    expect(names).to_have_text(["(model)", "layers", "7", "up"])
    tree.get_by_role("button", name="up").click()
    expect(tree.locator(".parameter").first).to_contain_text("float32[64, 32]")
    search.fill("tanh")
    assert 0 < tree.locator(".match").count() < LAYERS  # Layers that match alike stay folded.
    search.fill("(")
    search.fill("nothing like it")
    expect(tree.locator("output")).to_have_text("No matches")
    search.fill(MARKUP[:12])
    expect(names).to_have_text(["(model)", MARKUP])
    search.fill("")
    expect(names.nth(1)).to_have_text("layers")

    expect(page.locator(".warning")).to_have_text(MARKUP)
    chart = page.get_by_role("img", name="Memory over a step")
    place = next(i for i, text in enumerate(kinds[None]["hovertext"]) if "onerror" in text)
    chart.evaluate("(chart, x) => Plotly.Fx.hover(chart, {xval: x + 0.5})", place)
    expect(chart.locator(".hovertext")).to_contain_text(MARKUP)
    expect(page.locator("img, a")).to_have_count(0)


def test_two_plans_show_what_differs_and_then_each(open_report, files):
    page = open_report(files.recomputed, files.pipeline)
    expect(page.locator(".differs", has_text="Mesh")).to_contain_text("2 meshes of 2")
    expect(page.locator(".same", has_text="Optimizer")).to_be_visible()
    page.get_by_role("tab", name="Plan B").click()
    passes = traces(page, "When each mesh")
    assert len(passes["forward"]["x"]) == len(passes["backward"]["x"]) == 2 * 4
    expect(page.locator(".axis:visible h3")).to_contain_text(["between nodes", "inside a node"])
    page.get_by_role("tab", name="Differences").click()
    expect(page.locator(".summary")).to_be_visible()


def test_only_what_differs_is_listed(files):
    kept, recomputed = (meshplan.Plan.load(path).proto for path in (files.kept, files.recomputed))
    assert differences.by_module(kept, kept) == []
    found = [row for row in differences.by_module(kept, recomputed) if row.aspect == "recomputes"]
    [row] = (row for row in found if row.names != ["(model)"])
    assert (row.first, row.second) == ("nothing", "all")
    assert "layers.3.act" in row.names
    assert all(name.startswith("layers.3.") for name in row.names)


def test_a_plans_nodes_have_the_figures_of_the_analysis(client, graph, files):
    analysed = {node.name: node for node in client.analyze(graph).nodes}
    nodes = [node for node in meshplan.Plan.load(files.kept).proto.nodes if node.name in analysed]
    assert len(nodes) > 3 * LAYERS
    for node, field in itertools.product(nodes[:-1], ("op", "module_path", "parameters")):
        assert getattr(node, field) == getattr(analysed[node.name], field)
    for node, field in itertools.product(nodes[:-1], ("saved_size", "fwd_flop", "bwd_flop")):
        assert getattr(node, field) == getattr(analysed[node.name], field)


def test_a_stored_plan_gets_its_curve(client, server, graph, files, tmp_path, capsys):
    plan = client.plan(client.put_graph(graph), "cpu:1x1")
    output = tmp_path / "curve.html"
    options = ["--server", server.address, "--curve", "--points=2", "--json", "-o", str(output)]
    assert main(["report", plan.id[:10], *options]) == 0
    assert json.loads(capsys.readouterr().out)["plan_ids"] == [plan.id]
    assert '"best within other budgets"' in output.read_text()


def test_a_curve_may_accumulate_if_its_plan_may(client, server, tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), Mean())
    graph = client.put_graph(meshplan.capture(model, (torch.ones(16, 8),), evaluation=False))
    plan = client.plan(graph, "cpu:1x1", per_micro_batch=True)
    options = ["--server", server.address, "--curve", "--points=2", "-o", str(tmp_path / "a.html")]
    assert main(["report", plan.id, *options]) == 0
    stored = [each.plan for each in client.list_plans(graph)]
    assert len(stored) > 1
    assert all(each.per_micro_batch for each in stored)


def test_a_summary_and_a_plan_of_an_earlier_version_are_shown(files, capsys):
    summary = meshplan.Plan.load(files.pipeline).proto
    for field in ("program", "nodes", "timeline"):
        summary.ClearField(field)
    assert "summary, without its timeline" in render_report(Subject("plan", summary))
    assert main(["report", str(ROOT / "tests/compatibility/v1-pipeline/plan.pb"), "-o", "-"]) == 0
    assert capsys.readouterr().out.startswith("<!doctype html>")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("missing.pb", "No such file"),
        ("{graph}", "holds a graph, not a plan"),
        ("0123abcd", "give --server"),
        ("{kept} --lengths 8,16", "Capture the model with `pad`"),
        ("{kept} -o {kept}", "would replace the plan"),
        ("{kept} -o missing/report.html", "existing folder"),
        ("{kept} --trace missing/trace.json", "existing folder"),
        ("{kept} {kept} {kept}", "unrecognized"),
    ],
)
def test_a_mistake_is_named(command, files, line, words):
    status, _, error = command("report", *line.format(**vars(files)).split())
    assert status == 2 and words in error


def numbers_in(message):
    for field, content in message.ListFields():
        for value in content if field.is_repeated else [content]:
            if isinstance(value, Message):
                yield from numbers_in(value)
            elif isinstance(value, int | float) and not field.is_repeated:
                yield message, field.name


@pytest.mark.parametrize("trials", [10, pytest.param(400, marks=pytest.mark.full)])
def test_a_damaged_plan_is_shown_or_refused(files, trials):
    generator = random.Random(0)
    for _ in range(trials):
        plan = meshplan.Plan.load(files.pipeline).proto
        del plan.timeline[3:], plan.nodes[3:], plan.program.graphs[:], plan.program.stages[:]
        del plan.program.parameters[3:]
        for message, name in generator.sample([*numbers_in(plan)], 4):
            is_real = isinstance(getattr(message, name), float)
            odd = [0, 1e-320, 1e99, float("nan")] if is_real else [0, 0, 1, 77, 2**31 - 1, -1]
            setattr(message, name, generator.choice(odd))
        try:
            check_plan(plan, "plan")
        except meshplan.InvalidRequest:
            continue
        render_report(Subject("plan", plan))


def pipeline(meshes, interleave, micro_batches):
    stage = {"forward_seconds": 1, "backward_seconds": 2}
    stages = [stage | {"mesh": index % meshes} for index in range(meshes * interleave)]
    program = named_program(meshes, len(stages), micro_batches)
    return meshplan.Plan(plan_pb2.Plan(stages=stages, program=program)).proto


@pytest.mark.parametrize("shape", [(2, 1, 2), (4, 1, 7), (2, 2, 4), (3, 4, 3), (4, 3, 12)], ids=str)
def test_a_plan_without_activities_is_drawn_as_the_papers_formula_says(shape):
    meshes, interleave, micro_batches = shape
    passes = activities.passes_of(pipeline(*shape))
    assert len(passes) == 2 * meshes * interleave * micro_batches
    # Narayanan et al. 2021: the bubble is one forward and backward of a stage for each other mesh.
    assert max(each.end_seconds for each in passes) == 3 * (interleave * micro_batches + meshes - 1)


def test_a_long_schedule_is_drawn_with_its_first_micro_batches():
    passes = activities.passes_of(pipeline(16, 8, 128))
    assert 0 < len(passes) < 5000


@pytest.mark.parametrize("sizes", [(64, 8), (2, 4, 4), (6, 4), (3, 8), (16,)], ids=str)
def test_the_marked_devices_differ_from_rank_0_on_one_axis(sizes):
    coordinates = list(itertools.product(*map(range, sizes)))
    plan = plan_pb2.Plan(
        cluster={"nodes": len(coordinates) // 8, "devices_per_node": 8},
        mesh={"axes": [{"size": count} for count in sizes]},
    )
    for index, axis in enumerate(mesh.describe_axes(plan)):
        devices = [device for node in axis.nodes for device in node.devices]
        for rank, place in devices:
            own = coordinates[rank]
            assert place == (own[index] if sum(own) == own[index] else None)
        assert {0, sizes[index] - 1} <= {place for _, place in devices}
        assert sum(node.skipped + 1 for node in axis.nodes) == plan.cluster.nodes
