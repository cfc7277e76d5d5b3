"""A server captures a Hugging Face configuration itself, and keeps a bad one from doing harm."""

import itertools
import json
import os
import signal
import subprocess
from pathlib import Path

import grpc
import pytest

import meshplan
from meshplan._cli.models import from_config
from meshplan.v1 import planner_pb2
from tests.examples import plan_request
from tests.servers import METRICS, Server, failure, wait_for

LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128}
LLAMA |= {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 2}
CAPTURES = 'meshplan_worker_runs_total{kind="capture"}'


@pytest.fixture(scope="module")
def server():
    with Server(METRICS, "--workers=2") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with meshplan.Client(server.address) as connected:
        yield connected


def grpcurl(server, method, request):
    command = ["grpcurl", "-plaintext", "-d", "@", server.address, f"meshplan.v1.Planner/{method}"]
    done = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_one_capture_serves_every_size_and_every_call(server, client, tmp_path):
    before, text = server.metric(CAPTURES), json.dumps(LLAMA)
    model = {"hf_config": {"json": text, "batch": 8, "seq": 64}}
    plan = grpcurl(server, "Plan", model | {"cluster": "cpu:1x2"})["plan"]
    assert "the configuration has no dtype, so the weights are in float32" in plan["warnings"]
    offers = [{"cluster": "cpu:1x2", "price": 1}]
    [row] = grpcurl(server, "Choose", {"plan": model, "offers": offers, "steps": 5})["rows"]
    assert row["plan_id"] == plan["id"]

    (tmp_path / "config.json").write_text(text)
    for rows, seq in ((2, 16), (12, 700)):
        config = meshplan.HfConfig(tmp_path, rows, seq)
        own = meshplan.capture(*from_config(tmp_path, rows, seq), evaluation=False)
        sent, local = (client.analyze(each).totals for each in (config, own))
        assert (sent.fwd_matmul_flop, sent.peak_bytes) == (local.fwd_matmul_flop, local.peak_bytes)
    assert client.fit(client.put_graph(config), "cpu", 2, 2) == client.fit(config, "cpu", 2, 2)
    assert client.start_plan(config, "cpu:1x1").result() == client.plan(config, "cpu:1x1")
    assert server.metric(CAPTURES) == before + 1


@pytest.mark.full
def test_grpcurl_alone_plans_llama_3_8b_and_chooses_among_three_kinds(server):
    text = (Path(__file__).parents[2] / "docs/examples/llama3-8b.json").read_text()
    model = {"hf_config": {"json": text, "batch": 64, "seq": 4096}}
    plan = grpcurl(server, "Plan", model | {"cluster": "h100-80gb:2x8"})["plan"]
    assert 0 < int(plan["peak_bytes"]) <= int(plan["memory_budget"]) < 80 << 30

    prices, steps = {"h100-80gb": 2.5, "a100-80gb": 1.2, "h200-141gb": 3.2}, 10_000
    deadline = 1.5 * steps * plan["step_seconds"]
    offers = [{"cluster": f"{kind}:5x8", "price": price} for kind, price in prices.items()]
    request = {"plan": model, "offers": offers, "steps": steps, "deadline": deadline}
    cheapest = grpcurl(server, "Choose", request)["rows"][0]
    ways = []
    for (kind, price), nodes in itertools.product(prices.items(), range(1, 6)):
        each = grpcurl(server, "Plan", model | {"cluster": f"{kind}:{nodes}x8"})["plan"]
        if (seconds := steps * each["step_seconds"]) <= deadline:
            ways.append((seconds / 3600 * nodes * 8 * price, each["id"]))
    assert 3 <= len(ways) < 15  # The deadline rules some out.
    assert (cheapest["cost"], cheapest["plan_id"]) == (pytest.approx(min(ways)[0]), min(ways)[1])


@pytest.mark.full
def test_with_lora_only_the_adapters_train(client):
    config = meshplan.HfConfig(LLAMA, 4, 32, {"rank": 4, "target_modules": ["q_proj"]})
    inputs = client.get_graph(client.put_graph(config)).proto.inputs
    trained = sorted(tuple(x.type.shape) for x in inputs if x.requires_grad)
    assert trained == [(4, 32)] * 2 + [(32, 4)] * 2


@pytest.mark.full
def test_a_table_of_positions_limits_the_length(client):
    gpt2 = {"model_type": "gpt2", "n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": 32}
    assert client.plan(meshplan.HfConfig(gpt2, 2, 32), "cpu:1x1").tokens_per_second
    with pytest.raises(meshplan.InvalidRequest, match="only 32 positions"):
        client.plan(meshplan.HfConfig(gpt2, 2, 33), "cpu:1x1")


REMOTE = {"model_type": "mine", "architectures": ["Mine"], "auto_map": {"AutoModel": "a/b--c.D"}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (LLAMA | {"num_hidden_layers": 10**9}, "'num_hidden_layers' is 1000000000"),
        (LLAMA | {"text_config": {"n_layer": 1e30}}, "'n_layer' is 1e.30"),
        (LLAMA | {"attn_implementation": {"": "someone/kernel"}}, "whose code is never run"),
        (LLAMA | {"x": json.loads("[" * 50 + "]" * 50)}, "nested more than"),
        (LLAMA | {"x": "y" * 2**20}, "the length of hf_config.json"),
        ({"hidden_size": 8}, "has no model_type"),
        pytest.param(REMOTE, "is never run", marks=pytest.mark.full),
        pytest.param(LLAMA | {"hidden_size": -1}, "no language model", marks=pytest.mark.full),
    ],
)
def test_a_hostile_one_is_refused(client, fields, words):
    with pytest.raises(meshplan.InvalidRequest, match=words):
        client.plan(meshplan.HfConfig(fields, 2, 8), "cpu:1x1")


def test_a_capture_has_a_time_limit(start_server):
    server = start_server("--time_limit=0.2s", "--worker_overrun=0s")
    with meshplan.Client(server.address) as client, pytest.raises(TimeoutError, match="stopped"):
        client.put_graph(meshplan.HfConfig(LLAMA, 2, 8))
    assert len(server.workers()) == 1


def test_a_capture_has_a_memory_limit(start_server):
    server = start_server("--worker_memory=160MiB")  # Importing transformers takes more.
    config = {"json": json.dumps(LLAMA), "batch": 2, "seq": 8}
    error = failure(server.stub.Analyze, planner_pb2.AnalyzeRequest(hf_config=config))
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert f"its memory limit of {160 << 20} bytes" in error.details()
    assert server.stub.Plan(plan_request()).plan.id


def test_a_capture_that_is_killed_runs_again_and_ends_with_its_caller(server):
    wait_for(lambda: len(server.workers()) == 2)
    lasting = set(server.workers())
    config = {"json": json.dumps(LLAMA | {"vocab_size": 99}), "batch": 2, "seq": 8}
    call = server.stub.Analyze.future(planner_pb2.AnalyzeRequest(hf_config=config))
    [first] = wait_for(lambda: set(server.workers()) - lasting)
    os.kill(first, signal.SIGKILL)
    wait_for(lambda: set(server.workers()) - lasting - {first})
    assert server.stub.Plan(plan_request()).plan.id
    call.cancel()
    wait_for(lambda: set(server.workers()) == lasting)


def test_a_server_without_python_says_to_send_a_graph(start_server):
    server = start_server("--python=/nonexistent")
    with meshplan.Client(server.address) as client, pytest.raises(RuntimeError, match="a graph"):
        client.put_graph(meshplan.HfConfig(LLAMA, 2, 8))
