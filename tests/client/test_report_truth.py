"""What the report says agrees with the plan and with itself, in windows of any width."""

import json
import re
from collections import defaultdict
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

import meshplan
from meshplan._cli.main import main
from meshplan._render.text import duration, duration_unit, size
from tests import language_models
from tests.scale.expert_models import build

NAMES = ["dense", "pipeline", "mixed", "experts"]


@pytest.fixture(scope="module")
def plans(client):
    graph = client.put_graph(language_models.capture("llama3-8b", 64, 4096, 8))
    mixed = {"precision": "bf16-mixed"}
    experts = meshplan.capture(*build("mixtral"), evaluation=False)
    layout = {"fsdp": 4, "pp": 4, "micro_batch": 1, "recompute": "full"}
    split = {
        "mesh": (1, 4),
        "micro_batches": 16,
        "pins": {"*.down_proj.weight": {"placement": "RS1"}},
    }
    return {
        "dense": client.plan(graph, "h100-80gb:1x4", **split),
        "narrow": client.plan(graph, "h100-80gb:1x4", **split, **mixed),
        "pipeline": client.estimate(graph, "a100-40gb:4x4", layout, advise=False, **mixed),
        "mixed": client.plan(graph, "h100-80gb:1x2+a100-40gb:1x2", **mixed),
        "experts": client.estimate(experts, "h100-80gb:1x4", {"fsdp": 4, "ep": 4}, advise=False),
    }


@pytest.fixture(scope="module")
def files(plans, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    for name, plan in plans.items():
        plan.save(folder / name)
    return SimpleNamespace(**{name: str(folder / name) for name in plans})


def amount(text):
    number, unit = re.search(r"([\d.]+) (\w+)", text).groups()
    units = {"us": 1e-6, "ms": 1e-3, "s": 1} | {
        x: 1024**i for i, x in enumerate(["B", "KiB", "MiB", "GiB"])
    }
    return float(number) * units[unit]


@pytest.mark.parametrize("name", NAMES)
def test_figures_agree_and_the_page_fits_any_window(open_report, plans, files, name):
    page, plan = open_report(getattr(files, name)), plans[name].proto
    spare = f"it fits, with {size(plan.memory_budget - plan.peak_bytes)} to spare"
    for text in (
        duration(plan.step_seconds),
        size(plan.peak_bytes),
        size(plan.reserved_bytes),
        spare,
    ):
        expect(page.locator(".headline")).to_contain_text(text)
    for bars, total in zip(
        page.locator(".shares").all(), (plan.peak_bytes, plan.step_seconds), strict=True
    ):
        assert sum(map(amount, bars.locator("data").all_inner_texts())) == pytest.approx(
            total, rel=0.01
        )
    timeline = page.get_by_role("img", name="Memory over a step")
    expect(timeline).to_contain_text(f"peak {size(plan.peak_bytes)}")
    expect(timeline).to_contain_text(f"reserved by the allocator, {size(plan.reserved_bytes)}")
    if plan.stages:
        check_schedule(page, plan)
    check_widths(page)


def check_schedule(page, plan):
    drawn = page.get_by_role("img", name="When each mesh").evaluate("chart => chart.data")
    end = max(a + b for each in drawn for a, b in zip(each["base"], each["x"], strict=True))
    assert end * duration_unit(plan.step_seconds)[1] == pytest.approx(plan.step_seconds)


def check_widths(page):
    is_cut = """() => document.documentElement.scrollWidth > innerWidth ||
        [...document.querySelectorAll("section, .shares data, .shares dt, .headline div")]
            .some((each) => each.scrollWidth > each.clientWidth + 1)"""
    for width in (390, 1024, 1440):
        page.set_viewport_size({"width": width, "height": 900})
        page.wait_for_function(f"() => !({is_cut})()", timeout=10_000)


def test_a_comparison_names_what_was_asked_differently(open_report, files):
    page = open_report(files.dense, files.narrow)
    expect(page.locator(".asked")).to_have_text("They were asked for with another precision.")
    expect(page.locator(".differs", has_text="Precision")).to_contain_text("stores float32")
    check_widths(page)


def test_a_difference_counts_a_module_as_each_plans_tab_does(open_report, files):
    page = open_report(files.dense, files.pipeline)
    row = page.locator("tr", has=page.locator(".aspect", has_text="recomputes"))
    said = row.filter(has_text="(model)").locator("td").all_inner_texts()[2:]
    for name, share in zip("AB", said, strict=True):
        page.get_by_role("tab", name=f"Plan {name}").click()
        whole = page.locator(".tree:visible tbody tr").first.locator("td").last
        assert share == (whole.inner_text() or "nothing")


def test_a_runner_up_over_the_budget_is_no_near_miss(open_report, plans, tmp_path):
    plan = meshplan.Plan(
        type(plans["dense"].proto).FromString(plans["dense"].proto.SerializeToString())
    )
    del plan.proto.runners_up[:]
    near = {"mesh": [4], "step_seconds": plan.step_seconds, "reason": "no faster"}
    plan.proto.runners_up.add(**near, peak_bytes=plan.proto.memory_budget + 1)
    plan.save(tmp_path / "plan.pb")
    page = open_report(str(tmp_path / "plan.pb"))
    expect(page.locator(".unfit .reason")).to_have_text("does not fit, and no faster")
    expect(page.get_by_role("img", name="Step time against")).to_contain_text("do not fit")


def test_names_are_found_as_they_are_printed_and_the_count_stays_true(open_report, files):
    page = open_report(files.dense)
    search, count = page.get_by_role("searchbox"), page.locator(".tree output")
    printed = [x for x in page.locator(".blocks td.name").all_inner_texts() if "{" in x]
    assert printed
    for name in (*printed, "{0-7}.mlp.up_proj"):
        search.fill(name)
        expect(count).to_have_text(re.compile(r"^\d+ match"))
    before = count.inner_text()
    page.get_by_role("button", name="Fold all", exact=True).click()
    expect(count).to_have_text(before)
    page.goto("about:blank")
    page.go_back()
    assert bool(search.input_value()) == bool(count.inner_text())
    expect(page.locator(".tree p")).to_contain_text("+P1")


def test_a_swipe_on_a_chart_scrolls_the_page(open_report, files):
    page = open_report(files.dense)
    page.set_viewport_size({"width": 390, "height": 700})
    chart = page.get_by_role("img", name="Memory over a step")
    chart.evaluate("chart => chart.scrollIntoView({block: 'center'})")
    before, touch = page.evaluate("scrollY"), page.context.new_cdp_session(page)
    for kind, y in [("touchStart", 430), *(("touchMove", y) for y in range(420, 300, -20))]:
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 220, "y": y}]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"() => scrollY > {before} + 50", timeout=10_000)


def test_reported_runs_stand_beside_the_prediction(open_report, server, client, plans):
    plan = plans["mixed"]
    client.report_run(plan.id, "job 7", step_seconds=1.25 * plan.step_seconds)
    page = open_report(plan.id, "--server", server.address)
    expect(page.locator("h1")).to_contain_text("2 x h100-80gb in 1 node and 2 x a100-40gb")
    expect(page.locator(".runs tr", has_text="job 7")).to_contain_text("125%")


def test_the_trace_has_the_host_and_each_stream(plans, files, tmp_path):
    outputs = ["-o", str(tmp_path / "a.html"), "--trace", str(tmp_path / "a.json")]
    assert main(["report", files.pipeline, *outputs]) == 0
    events = json.loads((tmp_path / "a.json").read_text())["traceEvents"]
    plan, tracks = plans["pipeline"].proto, defaultdict(list)
    names = {(x["pid"], x["tid"]): x["args"]["name"] for x in events if x["ph"] == "M"}
    for each in (x for x in events if x["ph"] == "X"):
        tracks[each["pid"], names[each["pid"], each["tid"]]].append(each)
    assert {name for _, name in tracks} == {"host", "compute", "gather", "reduce", "exchange"}
    for name in ("host", "compute"):
        passes = [x for mesh in range(4) for x in tracks[mesh + 1, name] if "batch" in x["name"]]
        assert len(passes) == 2 * len(plan.stages) * plan.micro_batches
    ends = []
    for slices in tracks.values():  # Perfetto drops a slice that overlaps another's end.
        around = []
        for each in sorted(slices, key=lambda x: (x["ts"], -x["dur"])):
            ends.append(end := round(each["ts"] + each["dur"], 3))
            around = [x for x in around if x > each["ts"]]
            assert end <= min(around, default=end), each
            around.append(end)
    assert max(ends) == pytest.approx(1e6 * plan.step_seconds)
    assert max(sum(x["args"].values()) for x in events if x["ph"] == "C") == plan.peak_bytes


@pytest.mark.full
def test_a_whole_models_schedule_ends_with_its_step(open_report, client, tmp_path):
    graph = language_models.capture("llama3-8b", 64, 4096)
    plan = client.plan(graph, "a100-40gb:4x4", precision="bf16-mixed")
    plan.save(tmp_path / "plan.pb")
    check_schedule(open_report(str(tmp_path / "plan.pb")), plan.proto)
