"""The Python client's part of a shared server: credentials, operations and what is stored."""

import os
import signal

import pytest

import meshplan
from meshplan.v1 import planner_pb2
from tests.examples import plan_request
from tests.servers import certify

GRAPH = meshplan.Graph(plan_request().graph)
TOKEN = "0123456789abcdef"


def test_graphs_plans_and_runs(start_server):
    with meshplan.Client(start_server().address) as client:
        fingerprint = client.put_graph(GRAPH)
        assert client.put_graph(client.get_graph(fingerprint)) == fingerprint
        assert [info.fingerprint for info in client.list_graphs()] == [fingerprint]
        assert client.analyze(fingerprint).totals == client.analyze(GRAPH).totals
        plans = [
            client.plan(fingerprint, "cpu:1x1", memory_budget=2**30 + n, labels={"odd": str(n % 2)})
            for n in range(52)  # More than a page.
        ]
        assert [each.plan.id for each in client.list_plans()] == [plan.id for plan in plans[::-1]]
        assert len(list(client.list_plans(fingerprint, {"odd": "1"}))) == 26
        client.report_run(plans[0].id, "job-1", step_seconds=2.5)
        assert client.plan_info(plans[0].id).runs[0].step_seconds == 2.5
        assert client.get_plan(plans[0].id) == plans[0]  # Ranks compare it.
        client.delete_plan(plans[0].id)
        for call, words in (
            (lambda: client.get_plan(plans[0].id), "no plan"),
            (lambda: client.plan("0" * 64, "cpu:1x1"), "no graph"),
            (lambda: client.plan(GRAPH, "cpu:1x1", labels={"job": 7}), "job"),
            (lambda: client.report_run(plans[1].id, "job-2", step_seconds=-1), "step_seconds"),
            (client.operation("operations/nil").result, "no operation"),
        ):
            with pytest.raises(meshplan.InvalidRequest, match=words):
                call()


def test_an_operation_returns_and_raises_as_plan_does(client, server):
    seen = []
    plan = client.plan(GRAPH, "cpu:1x3", progress=seen.append)
    assert plan == client.plan(GRAPH, "cpu:1x3")
    assert seen[-1].phase == planner_pb2.PHASE_DONE
    summarized = server.stub.StartPlan(plan_request()).name
    assert client.operation(summarized).result().proto.program.graphs
    operation = client.start_plan(GRAPH, "cpu:1x3", memory_budget=1)
    with pytest.raises(meshplan.Infeasible) as caught:
        operation.result()
    assert operation.done() and caught.value.min_memory_budget > 1


def test_waiting_outlasts_the_server(start_server, tmp_path):
    flags = [f"--listen=unix:{tmp_path}/socket", f"--store={tmp_path}/db"]
    servers = [start_server(*flags)]
    [worker] = servers[0].workers()
    os.kill(worker, signal.SIGSTOP)  # So that this server finishes nothing.

    def replace(_):
        if len(servers) == 1:
            servers[0].process.kill()
            os.kill(worker, signal.SIGKILL)
            servers[0].process.wait()
            servers.append(start_server(*flags))

    with meshplan.Client(servers[0].address) as client:
        assert client.plan(GRAPH, "cpu:1x2", progress=replace).peak_bytes > 0


def test_progress_does_not_cost_a_plan_when_the_store_is_full(start_server):
    with meshplan.Client(start_server("--max_store_size=1").address) as client:
        assert "could not store" in client.plan(GRAPH, "cpu:1x2", progress=print).warnings[-1]


def test_credentials_come_from_arguments_or_the_environment(start_server, tmp_path, monkeypatch):
    own, ann = certify(tmp_path, "server"), certify(tmp_path, "ann")
    (tmp_path / "tokens").write_text(f"ann {TOKEN}")
    flags = {"tls_cert": own[0], "tls_key": own[1], "tls_ca": ann[0], "tokens": tmp_path / "tokens"}
    server = start_server(*(f"--{name}={path}" for name, path in flags.items()))

    def graphs(credentials=None):
        with meshplan.Client(server.address, credentials=credentials, retry_seconds=0) as client:
            client.put_graph(GRAPH)
            return list(client.list_graphs())

    certified = graphs(meshplan.Credentials(tls_ca=own[0], tls_cert=ann[0], tls_key=ann[1]))
    with pytest.raises(ConnectionError):
        graphs()
    monkeypatch.setenv("MESHPLAN_TLS_CA", str(own[0]))
    with pytest.raises(PermissionError, match="MESHPLAN_TOKEN"):
        graphs()
    monkeypatch.setenv("MESHPLAN_TOKEN", f"{TOKEN}\n")
    assert graphs() == certified
    assert TOKEN not in repr(meshplan.Credentials(TOKEN))
    with pytest.raises(meshplan.InvalidRequest, match="PEM"):
        graphs(meshplan.Credentials(tls_ca=tmp_path / "tokens"))
