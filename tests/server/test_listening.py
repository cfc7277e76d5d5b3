"""Addresses, and the server as grpcurl sees it."""

import json
import re
import subprocess

import pytest

from tests.examples import ROOT, analyze_request
from tests.servers import refusal


def grpcurl(server, *arguments):
    command = ["grpcurl", "-plaintext", *arguments[:-1], server.address, arguments[-1]]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_health_and_reflection(server):
    assert {"meshplan.v1.Planner", "grpc.health.v1.Health"} < set(grpcurl(server, "list").split())
    for service in ("", "meshplan.v1.Planner"):
        answer = grpcurl(
            server, "-d", json.dumps({"service": service}), "grpc.health.v1.Health/Check"
        )
        assert json.loads(answer) == {"status": "SERVING"}


def test_grpcurl_shows_the_smallest_budget(server):
    request = json.loads((ROOT / "docs/examples/plan.json").read_text()) | {"memory_budget": "1kB"}
    with pytest.raises(subprocess.CalledProcessError) as caught:
        grpcurl(server, "-d", json.dumps(request), "meshplan.v1.Planner/Plan")
    assert re.search(r'"min_?[mM]emory_?[bB]udget": "\d+"', caught.value.stderr)


def test_two_servers_share_no_address(server, start_server, tmp_path_factory):
    local = start_server(f"--listen=unix:{tmp_path_factory.mktemp('s')}/socket")
    assert "in use" in refusal("--listen", server.address)
    assert "in use" in refusal("--listen", server.address.replace("127.0.0.1", "localhost"))
    assert "another server" in refusal("--listen", local.address)
    assert local.stub.Analyze(analyze_request()).analysis.nodes


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--listen=0.0.0.0:0"], "--insecure"),
        (["--listen=[::]:0"], "--insecure"),
        (["--listen=127.0.0.1"], "HOST:PORT"),
        (["--listen=127.0.0.1:0", "--workers=0"], "--workers"),
        (["--listen=127.0.0.1:0", "--worker_memory=lots"], "lots"),
        (["--listen=127.0.0.1:0", "plans.db"], "plans.db"),
        (["--metrics_listen=0.0.0.0:0"], "--insecure_metrics"),
        (["--metrics_listen=127.0.0.1:none"], "metrics"),
        (["--max_job_rate=0"], "--max_job_rate"),
        (["--lease=1ms"], "--lease"),
        (["--log_level=loud"], "loud"),
    ],
)
def test_bad_flags_are_refused(flags, words):
    assert words in refusal(*flags)
