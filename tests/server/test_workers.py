"""Workers are confined, and their faults are not the server's."""

import functools
import os
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from google.rpc import error_details_pb2
from grpc import StatusCode
from grpc_status import rpc_status

from tests.examples import ROOT, analyze_request, numbered, plan_request
from tests.servers import METRICS, detail, failure, is_running, resident_bytes, wait_for


def socket_folder(worker):
    command = Path(f"/proc/{worker}/cmdline").read_text()
    return Path(re.search("--listen=unix:([^\0]*)", command)[1]).parent


def test_a_worker_is_confined(start_server, tmp_path):
    with (tmp_path / "inherited").open("w") as file:
        environment = os.environ | {"A_SECRET": "1"}
        server = start_server("--worker_memory=3GiB", env=environment, pass_fds=[file.fileno()])
    [worker] = server.workers()
    proc = Path(f"/proc/{worker}")
    assert "A_SECRET" not in (proc / "environ").read_text()
    assert Path(file.name) not in [link.resolve() for link in (proc / "fd").iterdir()]
    assert re.search(r"core file size +0 +0 ", (proc / "limits").read_text())
    assert re.search(rf"data size +{3 << 30} +{3 << 30} ", (proc / "limits").read_text())
    assert socket_folder(worker).stat().st_mode & 0o777 == 0o700
    assert "libtorch" in (proc / "maps").read_text()
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSEGV])
def test_a_dead_worker_is_replaced(start_server, how):
    server = start_server()
    [worker] = server.workers()
    folder = socket_folder(worker)
    os.kill(worker, how)
    assert server.stub.Analyze(analyze_request()).analysis.nodes
    assert server.workers() != [worker]
    assert not folder.exists()


def test_workers_end_with_a_killed_server(start_server):
    server = start_server()
    [worker] = server.workers()
    folder = socket_folder(worker)
    server.process.kill()
    wait_for(lambda: not is_running(worker))
    assert not folder.exists()


def test_a_job_past_the_memory_limit_fails_alone(start_server):
    server = start_server()
    server.stub.Analyze(analyze_request())
    # What an idle worker needs depends on the machine, so the limit is set from that.
    [worker] = server.workers()
    limit = resident_bytes(worker, "VmData") + (64 << 20)
    resource.prlimit(worker, resource.RLIMIT_DATA, (limit, limit))
    request = analyze_request()
    for index in range(100_000):
        request.graph.nodes.add(name=f"n{index}", op="aten.relu", args=[{"value": "hidden"}])
    error = failure(server.stub.Analyze, request)
    assert error.code() == StatusCode.RESOURCE_EXHAUSTED
    assert "memory limit" in error.details()
    assert server.stub.Analyze(analyze_request(device="cpu")).analysis.nodes


def test_a_search_does_without_threads_that_have_no_room(start_server):
    server = start_server()
    server.stub.Analyze(analyze_request())
    [worker] = server.workers()
    limit = resident_bytes(worker, "VmData") + (6 << 20)  # Less than a thread's stack.
    resource.prlimit(worker, resource.RLIMIT_DATA, (limit, limit))
    assert server.stub.Plan(plan_request()).plan.id


def test_a_job_survives_killed_workers(start_mocked, mock):
    server = start_mocked()
    call = mock.hold(server, plan_request())
    for count in range(1, 11):
        os.kill(mock.jobs()[-1], signal.SIGKILL)
        wait_for(lambda count=count: len(mock.jobs()) > count)
    mock.clear("hold")
    assert call.result().plan.id
    assert server.metric('meshplan_worker_losses_total{cause="kill"}') == 10


def test_a_graph_that_crashes_two_workers_is_refused_for_an_hour(start_mocked, mock, store):
    server = start_mocked(store.flag)
    mock.set("crash")
    error = failure(server.stub.Plan, plan_request())
    assert (error.code(), len(mock.jobs())) == (StatusCode.INTERNAL, 2)
    assert "SIGSEGV" in error.details()
    assert detail(error, error_details_pb2.ErrorInfo).reason == "GRAPH_CRASHES_WORKERS"
    mock.clear("crash")
    store.execute("UPDATE records SET created = created - 59 * 60000")
    for call in (server.stub.Plan, server.stub.StartPlan):
        assert "SIGSEGV" in failure(call, plan_request(optimizer="sgd")).details()
    assert len(mock.jobs()) == 2
    assert server.stub.Plan(plan_request(graph={"outputs": ["logits"]})).plan.id
    store.execute("UPDATE records SET created = created - 2 * 60000")
    assert server.stub.Plan(plan_request()).plan.id


@pytest.fixture
def start_faulty(start_server, tmp_path):
    """Starts a server whose real workers have faulty_kernels.cc."""
    program = shutil.copy(shutil.which("meshplan-server"), tmp_path)
    programs = ROOT / "build/release/bin"
    (tmp_path / "meshplan-worker").write_text(
        f"#!/bin/sh\nLD_PRELOAD='{programs}/libfaulty_kernels.so' "
        f"exec '{programs}/meshplan-worker' \"$@\"\n"
    )
    (tmp_path / "meshplan-worker").chmod(0o755)
    return functools.partial(start_server, METRICS, program=program)


def test_a_crash_names_its_node_and_a_signal_from_outside_is_none(start_faulty):
    server = start_faulty()
    request = analyze_request()
    request.graph.nodes[1].op = "aten.celu"
    error = failure(server.stub.Analyze, request)
    assert error.code() == StatusCode.INTERNAL
    assert re.search(r'SIGSEGV\) at node "active" \("aten.celu"\)', error.details())

    request.graph.nodes[1].args.add(real=2)
    call = server.stub.Analyze.future(request)
    for runs in (3, 4, 5):
        wait_for(lambda runs=runs: server.metric("meshplan_worker_runs_total") == runs)
        os.kill(server.workers()[0], signal.SIGSEGV)
    wait_for(lambda: server.metric('meshplan_worker_losses_total{cause="kill"}') == 3)
    assert call.cancel()


def test_a_graph_cannot_reach_files(server, tmp_path):
    request = analyze_request()
    args = [{"text": str(tmp_path / "made")}, {"boolean": True}, {"integer": 8}]
    request.graph.nodes.add(name="file", op="aten.from_file", args=args)
    assert "not allowed" in failure(server.stub.Analyze, request).details()
    assert not (tmp_path / "made").exists()


def test_a_worker_that_overruns_is_killed(start_server, mock):
    server = start_server("--worker_overrun=0", program=mock.program)
    [worker] = server.workers()
    mock.set("hold")
    error = failure(server.stub.Plan, plan_request(time_limit=0.1))
    assert error.code() == StatusCode.DEADLINE_EXCEEDED
    assert not is_running(worker)


def test_cancelled_and_expired_calls_give_up_their_places(start_server, mock):
    server = start_server(program=mock.program)
    running = mock.hold(server, plan_request())
    error = failure(server.stub.Plan, plan_request(optimizer="sgd"), timeout=0.2)
    assert error.code() == StatusCode.DEADLINE_EXCEEDED
    running.cancel()
    wait_for(lambda: not is_running(mock.jobs()[0]))
    mock.clear("hold")
    assert not server.stub.Plan(plan_request(optimizer="sgd")).from_store
    assert len(mock.jobs()) == 2


@pytest.mark.parametrize("limit", ["--max_queue_jobs=1", "--max_queue_size=1"])
def test_a_full_queue_says_when_to_retry_and_the_store_still_answers(start_server, mock, limit):
    server = start_server(limit, program=mock.program)
    server.stub.Plan(plan_request())
    running = mock.hold(server, plan_request(optimizer="sgd"))
    calls = [server.stub.Plan.future(numbered(number)) for number in (1, 2)]
    [refused] = wait_for(lambda: [call for call in calls if call.done()])
    assert refused.code() == StatusCode.RESOURCE_EXHAUSTED
    assert rpc_status.from_call(refused).details[0].Is(error_details_pb2.RetryInfo.DESCRIPTOR)
    assert server.stub.Plan(plan_request()).from_store
    mock.clear("hold")
    assert [call.code() for call in (running, *calls)].count(StatusCode.OK) == 2


def test_sigterm_lets_a_job_finish_and_takes_no_more(start_server, mock):
    server = start_server(program=mock.program)
    running = mock.hold(server, plan_request())
    server.process.terminate()
    wait_for(lambda: not server.serves())
    assert server.serves("liveness")
    late = server.stub.Plan.future(plan_request(optimizer="sgd"))
    assert late.code() == StatusCode.UNAVAILABLE
    mock.clear("hold")
    assert running.result().plan.id
    assert server.process.wait() == 0
    assert not is_running(mock.jobs()[0])


def test_a_job_that_outlasts_the_grace_is_unavailable(start_server, mock):
    server = start_server("--shutdown_grace=0", program=mock.program)
    running = mock.hold(server, plan_request())
    server.process.terminate()
    assert running.code() == StatusCode.UNAVAILABLE
    assert server.process.wait() == 0


def test_a_worker_of_another_build_is_not_used(start_server, mock):
    server = start_server(program=mock.program)
    mock.set("build", "second")
    os.kill(server.workers()[0], signal.SIGKILL)
    assert "restart the server" in failure(server.stub.Plan, plan_request()).details()


def test_a_server_without_its_worker_does_not_start(tmp_path):
    program = shutil.copy(shutil.which("meshplan-server"), tmp_path)
    done = subprocess.run([program, "--listen=127.0.0.1:0"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "meshplan-worker" in done.stderr
