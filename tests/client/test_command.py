import itertools
import json
import os
import re
import shlex
import subprocess
import sys

import pytest

import meshplan
from meshplan._cli.parser import make_parser
from meshplan.v1 import graph_pb2
from tests.examples import EXAMPLES, HIDDEN, ROOT, WIDTH, plan_request
from tests.training.models import selu, stack

MODULE = """
import torch

def example():
    print("building")
    return torch.nn.MSELoss(), (torch.ones(4, requires_grad=True), torch.ones(4)), {}

def broken():
    return 1 / 0

def short():
    return torch.nn.ReLU()
"""
TINY_LLAMA = json.loads((EXAMPLES / "llama3-8b.json").read_text()) | {"num_hidden_layers": 1}


@pytest.fixture
def run(command, server, tmp_path, monkeypatch):
    """Runs a command line in a folder that has mlp.json and my_model.py."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MESHPLAN_SERVER", server.address)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_model", raising=False)
    meshplan.Graph(plan_request().graph).save("mlp.json")
    (tmp_path / "my_model.py").write_text(MODULE)

    return lambda line: command(*line.split())


def test_the_launcher_plans_with_a_private_server(tmp_path):
    meshplan.Graph(plan_request().graph).save(tmp_path / "mlp.pb")
    command = ["meshplan", "plan", "mlp.pb", "--cluster", "h100-80gb:2x2", "-o", "plan.pb"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == f"{meshplan.Plan.load(tmp_path / 'plan.pb')}\n"


def test_analyze(run):
    status, out, _ = run("analyze mlp.json --device h100-80gb --json")
    assert status == 0
    assert json.loads(out)["totals"]["parameter_bytes"] == 2 * 4 * WIDTH * HIDDEN
    rows = [line.split() for line in run("analyze mlp.json --nodes")[1].splitlines()]
    assert ["Parameters", "32.0", "MiB"] in rows
    assert ["hidden", "linear", "16.0", "MiB"] in [row[:4] for row in rows]


def test_analyze_measures_on_request(run, start_server):
    own = start_server().address  # Its measurements would change other tests' plans.
    status, out, _ = run(f"analyze my_model:example --measure --depth 0 --server {own}")
    assert status == 0
    assert "Measured on" in out


@pytest.mark.full
def test_the_demo_prints_a_plan_that_fits():
    out = subprocess.run([ROOT / "dev", "demo", "--json"], capture_output=True, check=True).stdout
    plan = json.loads(out)
    assert 0 < plan["peak_bytes"] <= plan["memory_budget"] < 80 << 30
    assert (plan["cluster"]["nodes"], plan["optimizer"]) == (8, "adamw")
    assert not plan.get("warnings")


def test_plan_passes_its_options_on(run, client):
    status, out, _ = run(
        "plan mlp.json --cluster cpu:1x4 --mesh 2x2 --memory-budget 1GiB --optimizer sgd --json "
        "--time-limit 30 --pin up.weight:placement=S1R --pin up.weight:storage=sharded"
    )
    plan = client.plan(
        meshplan.Graph.load("mlp.json"),
        "cpu:1x4",
        mesh=(2, 2),
        memory_budget=2**30,
        optimizer="sgd",
        pins={"up.weight": {"placement": "S1R", "storage": "sharded"}},
    )
    printed = json.loads(out)
    assert (status, printed["id"], printed["peak_bytes"]) == (0, plan.id, plan.peak_bytes)
    assert "program" not in printed


def test_an_impossible_budget_exits_with_3(run):
    status, out, err = run("plan mlp.json --cluster cpu:1x2 --memory-budget 1kB --json")
    budget = json.loads(out)["min_memory_budget"]
    assert status == 3
    assert str(budget) in err
    assert run(f"plan mlp.json --cluster cpu:1x2 --memory-budget {budget}")[0] == 0


@pytest.mark.parametrize("model", ["my_model:example", "./my_model.py:example"])
def test_capture_from_a_function(run, model):
    status, out, err = run(f"capture {model} --json -o graph.pb")
    assert (status, err) == (0, "building\n")
    ops = [node.op for node in meshplan.Graph.load("graph.pb").proto.nodes]
    assert [node["op"] for node in json.loads(out)["nodes"]] == ops
    assert "aten.mse_loss" in ops


@pytest.mark.parametrize(
    ("fields", "encoding", "dtype"),
    [
        (TINY_LLAMA, "utf-16", "bfloat16"),
        ({"model_type": "gpt2", "n_layer": 1, "torch_dtype": "float16"}, "utf-8-sig", "float16"),
    ],
)
def test_capture_from_a_hugging_face_config(run, tmp_path, fields, encoding, dtype):
    (tmp_path / "config.json").write_text(json.dumps(fields), encoding)
    assert run("capture --hf-config . --batch 3 --seq 16 -o graph.pb")[0] == 0
    inputs = meshplan.Graph.load("graph.pb").proto.inputs
    batch = {i.argument: i.type.shape for i in inputs if i.kind == graph_pb2.INPUT_KIND_USER}
    assert batch == {"input_ids": [3, 16], "labels": [3, 16]}
    assert {i.type.dtype for i in inputs if i.kind == graph_pb2.INPUT_KIND_PARAMETER} == {dtype}


@pytest.mark.parametrize(
    "fields",
    [
        TINY_LLAMA,
        {"model_type": "mistral", "num_hidden_layers": 1, "layer_types": ["full_attention"]},
        {"model_type": "mamba2", "time_step_limit": [0.0, {"__float__": "Infinity"}]},
    ],
    ids=lambda fields: fields["model_type"],
)
def test_a_config_is_read_as_transformers_reads_its_file(tmp_path, fields):
    import transformers

    from meshplan._torch.huggingface.configs import config_from

    (tmp_path / "config.json").write_text(json.dumps(fields))
    expected, found = transformers.AutoConfig.from_pretrained(tmp_path), config_from(dict(fields))
    found.name_or_path = expected.name_or_path
    assert (type(found), found.to_dict()) == (type(expected), expected.to_dict())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"model_type": "llama",\n}', "line 2, column 1, '}': a comma"),
        ("// Llama\n{}", "invalid JSON at line 1, column 1, '// Llama'"),
        ("[]", "model_type"),
        ('{"model_type": "lama"}', "'lama'; the closest is 'llama'"),
        ('{"model_type": "resnet"}', "no language model"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
    ],
)
def test_a_bad_config_is_named(run, tmp_path, text, words):
    (tmp_path / "bad.json").write_text(text)
    status, _, err = run("analyze --hf-config bad.json --batch 1 --seq 8")
    assert status == 2
    assert "bad.json" in err
    assert words in err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("analyze", "name one model"),
        ("analyze missing.pb", "missing.pb: No such file"),
        ("analyze .", "Is a directory"),
        ("analyze my_model.py", "not a graph"),
        ("analyze mlp.json --device h100", "h100-80gb"),
        ("analyze mlp.json --batch 2", "only with --hf-config"),
        ("analyze --hf-config config.json", "--batch and --seq"),
        ("analyze --hf-config config.json --batch 0 --seq 8", "--batch"),
        ("analyze no_such_module:example", "no_such_module"),
        ("analyze my_model:missing", "missing"),
        ("analyze my_model:broken", "my_model.py, line 9"),
        ("analyze my_model:short", "(model, args, kwargs)"),
        ("plna mlp.json", "the closest is plan"),
        ("plan mlp.json --clustr cpu:1x2", "try --cluster"),
        ("--json plans", "after the command"),
        ("plan mlp.json --cluster h10-80gb:1x2", "(nearest: h100-80gb)"),
        ("plan mlp.json --cluster a100:1x2", "(nearest: a100-40gb or a100-80gb)"),
        ("plan mlp.json --cluster tpu-v5:1x2", '"tpu-v5"; there are cpu'),
        ("estimate mlp.json --cluster cpu:1x2 --layout fspd=2", "the closest is fsdp"),
        ("plan mlp.json --cluster cpu:1x2 --time-limit 2days", "'days' is unknown"),
        (f"analyze {EXAMPLES}/llama3-8b.json", "give --hf-config"),
        ("analyze --hf-config team/model --batch 1 --seq 8", "could not be had from the Hub"),
        ("capture mlp.json", "--output"),
        ("capture mlp.json -o missing/graph.pb", "missing/graph.pb"),
        ("verify mlp.json --cluster cpu:1x2", "has no weights"),
        ("verify my_model:example", "--plan FILE, or --cluster"),
        ("plan mlp.json", "--cluster"),
        ("plan mlp.json --cluster cpu:1x2 --mesh 2x2", "4 devices"),
        ("plan mlp.json --cluster cpu:1x2 --mesh two", "--mesh"),
        ("plan mlp.json --cluster cpu:1x2 --pin up", "--pin"),
        ("plan mlp.json --cluster cpu:1x2 --memory-budget 3G", "GiB"),
    ],
)
def test_a_mistake_exits_with_2_and_a_message(run, line, words):
    status, out, err = run(line)
    assert (status, out) == (2, "")
    assert words in err


def test_values_are_read_as_people_type_them():
    def parsed(line):
        return make_parser().parse_args(line.split())

    options = parsed("plan --cluster c --batch 2_048 --seq 8k --time-limit 1.5min")
    assert (options.batch, options.seq, options.time_limit) == (2048, 8192, 90)
    options = parsed("plans report 1 --run-id 7 --step-seconds 560ms --peak-bytes 1.5GiB")
    assert (options.step_seconds, options.peak_bytes) == (0.56, 3 << 29)


def test_each_commands_help_has_examples_that_parse(run):
    status, _, overview = run("")
    commands = re.findall(r"^    (\w+)  ", overview, re.MULTILINE)
    assert status == 2 and "report" in commands
    for command in set(commands) - {"serve"}:
        examples = re.findall(r"^  meshplan (.*)", run(f"help {command}")[1], re.MULTILINE)
        assert examples, command
        for example in examples:
            assert make_parser().parse_args(shlex.split(example)).command == command


def test_the_curve_trades_time_for_memory(run):
    meshplan.capture(*stack(selu)).save("stack.pb")

    def plan(options):
        status, out, _ = run(f"plan stack.pb --cluster h100-80gb:1x1 --optimizer none {options}")
        assert status == 0
        return out

    curve = json.loads(plan("--curve --points 4 --host-memory 1GB --json"))
    assert (
        2 <= len(curve) <= 4
        and curve[-1]["id"] == json.loads(plan("--host-memory 1GB --json"))["id"]
    )
    for smaller, larger in itertools.pairwise(curve):
        assert smaller["peak_bytes"] < larger["peak_bytes"]
        assert smaller["step_seconds"] > larger["step_seconds"]
    assert "Slower by" in plan("--curve --pin *:offload=no")


def test_plans_are_listed_shown_reported_and_deleted(run):
    fingerprint = run("capture mlp.json --upload")[1].strip()
    planned = run(f"plan {fingerprint} --cluster cpu:1x5 --label job=[b]7 --label a= --json")
    plan = json.loads(planned[1])
    short, seconds = plan["id"][:12], 2 * plan["step_seconds"]
    assert run(f"plans report {short} --run-id 7 --step-seconds {seconds}")[0] == 0
    assert run(f"plans report {short} --run-id 8 --out-of-memory")[0] == 0
    [_, row] = run(f"plans --label job=[b]7 --graph {fingerprint}")[1].splitlines()[:2]
    assert all(word in row for word in (short, "cpu:1x5", "out of memory"))
    shown = run(f"plans show {short} -o plan.pb")[1]
    assert "job=[b]7" in shown and "200%" in shown
    assert meshplan.Plan.load("plan.pb").id == plan["id"]
    [listed] = json.loads(run("plans --json --label a=")[1])["plans"]
    assert json.loads(run(f"plans --json show {short}")[1])["info"] == listed["info"]
    assert run(f"plans delete {plan['id']}")[0] == 0
    assert run(f"plans show {short}")[0] == run("plans show 1")[0] == run("plans --label a")[0] == 2


def test_serve_is_the_server_and_a_terminal_shows_progress(tmp_path):
    meshplan.Graph(plan_request().graph).save(tmp_path / "mlp.json")
    command = ["meshplan", "serve", "--listen", "127.0.0.1:0", "--max-queue-jobs=9", "--workers=1"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            address = server.stdout.readline().split()[-1]
            screen, terminal = os.openpty()
            command = ["meshplan", "plan", "mlp.json", "--cluster=cpu:1x2", f"--server={address}"]
            options = {"cwd": tmp_path, "stderr": terminal, "env": os.environ | {"TERM": "xterm"}}
            assert json.loads(subprocess.check_output([*command, "--json"], **options))["id"]
            assert b"done, best step" in os.read(screen, 1 << 16)
        finally:
            server.terminate()
        assert '"method":"StartPlan"' in server.stderr.read()
    assert server.returncode == 0


def test_one_capture_is_planned_for_other_sizes(run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA))
    config, cluster = "--hf-config config.json", "--cluster h100-80gb:1x1"
    pads = "--pad input_ids=0 --pad labels=-100"
    assert run(f"capture {config} --batch 2 --seq 16 {pads} -o graph.pb")[0] == 0
    fresh, resized = (
        json.loads(run(f"plan {model} --batch 4 --seq 2k {cluster} --json -o plan.pb")[1])
        for model in (config, "graph.pb")
    )
    assert resized["peak_bytes"] == fresh["peak_bytes"]
    rows = json.loads(run(f"plan {config} --batch 4 {cluster} --lengths 2048k,2k --json")[1])
    assert (rows[0]["seq"], rows[0]["peak_bytes"]) == (2048, fresh["peak_bytes"])
    assert rows[1]["min_memory_budget"] > 80e9
    assert "does not fit" in run(f"plan graph.pb {cluster} --lengths 1k,2048k")[1]
    assert run("report plan.pb --lengths 1k,4k")[::2] == (0, "")
    assert "memory against length" in (tmp_path / "report.html").read_text()
    assert "only with --hf-config" in run("analyze graph.pb --seq 8")[2]
