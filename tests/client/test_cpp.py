"""The C++ client, through its example."""

import os
import subprocess

import pytest

import meshplan
from tests.examples import ROOT, plan_request
from tests.servers import METRICS, certify, schedule

TOKEN = "0123456789abcdef"
CLUSTERS = ["h100-80gb:4x8", "h100-80gb:1x1", "a100-40gb:1x1"]


def large_graph():
    """It fits in 80 GB, but not in 40."""
    graph = plan_request().graph
    graph.inputs[2].type.shape[0] = graph.inputs[3].type.shape[1] = 5 << 18
    graph.inputs[0].type.shape[0] = graph.inputs[1].type.shape[0] = 64
    return meshplan.Graph(graph)


def test_the_example_waits_out_an_absent_server_and_a_rate_limit(start_server, tmp_path):
    (tmp_path / "tokens").write_text(f"ann {TOKEN}")
    flags = [f"--listen=unix:{tmp_path}/s", f"--store={tmp_path}/db", f"--tokens={tmp_path}/tokens"]
    address, credentials = f"unix:{tmp_path}/s", meshplan.Credentials(TOKEN)
    with start_server(*flags), meshplan.Client(address, credentials=credentials) as client:
        fingerprint = client.put_graph(large_graph())
    process = schedule("example_scheduler", fingerprint, CLUSTERS, server=address, token=TOKEN)
    start_server(*flags, "--max_job_burst=1", "--max_job_rate=3")
    output = process.communicate(timeout=60)[0]
    with meshplan.Client(address, credentials=credentials) as client:
        [chosen] = client.list_plans(labels={"job": "job-7"})
    assert process.returncode == 0
    assert "a100-40gb:1x1 is too small" in output
    assert f"run plan {chosen.plan.id} on h100-80gb:1x1" in output


def test_other_errors_are_not_retried(start_server, tmp_path):
    own, ann = certify(tmp_path, "server"), certify(tmp_path, "ann")
    server = start_server(
        METRICS, f"--tls_cert={own[0]}", f"--tls_key={own[1]}", f"--tls_ca={ann[0]}"
    )
    tls = {"server": server.address, "tls_ca": own[0]}
    for more, words in (
        ({}, "UNAUTHENTICATED"),
        ({"tls_cert": ann[0], "tls_key": ann[1]}, "NOT_FOUND"),
    ):
        assert (
            words
            in schedule("example_scheduler", "0" * 64, CLUSTERS, **tls, **more).communicate()[0]
        )
    assert server.metric("meshplan_calls_total") == 2


@pytest.mark.full
def test_the_installed_package_builds_the_example(client, server, tmp_path):
    prefixes = f"-DCMAKE_PREFIX_PATH={tmp_path}/installed;{os.environ['CONDA_PREFIX']}"
    for arguments in (
        ["--install", ROOT / "build/release", "--component=cpp", f"--prefix={tmp_path}/installed"],
        ["-S", ROOT / "client/cpp/example", "-B", tmp_path, prefixes, "-GNinja"],
        ["--build", tmp_path],
    ):
        subprocess.run(["cmake", *arguments], check=True)
    fingerprint = client.put_graph(large_graph())
    process = schedule(tmp_path / "example_scheduler", fingerprint, CLUSTERS, server=server.address)
    assert "run plan" in process.communicate()[0]
