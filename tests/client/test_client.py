import copy
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

import meshplan
from meshplan._service import connection
from meshplan.v1 import plan_pb2, planner_pb2, planner_pb2_grpc
from tests.examples import HIDDEN, ROWS, WIDTH, plan_request
from tests.servers import children, is_running, wait_for

GRAPH = meshplan.Graph(plan_request().graph)


def test_analyze(client):
    analysis = pickle.loads(pickle.dumps(client.analyze(GRAPH, device="h100-80gb")))
    hidden, active, _, _ = copy.deepcopy(analysis.nodes)
    assert (hidden.name, hidden.op, hidden.parameters) == ("hidden", "aten.linear", ["up.weight"])
    assert hidden.elementwise_cost is None
    assert active.elementwise_cost.fwd.activation == 2 * 4 * ROWS * HIDDEN
    assert [saved.value for saved in analysis.context[: active.context_end]] == ["x", "active"]
    assert analysis.totals.parameter_bytes == 2 * 4 * WIDTH * HIDDEN


def test_a_plan_can_be_fetched_saved_and_pickled(client, tmp_path):
    plan = client.plan(GRAPH, cluster="cpu:1x4", mesh=(2, 2), memory_budget=0.6 * 2**30)
    assert 0 < plan.peak_bytes <= plan.proto.memory_budget == int(0.6 * 2**30)
    assert plan.step_seconds > 0
    assert plan.gap >= 0
    assert plan.warnings == []
    assert plan.id in str(plan)
    assert client.get_plan(plan.id) == pickle.loads(pickle.dumps(plan)) == plan
    for name in ("plan.pb", "plan.json"):
        plan.save(tmp_path / name)
        assert meshplan.Plan.load(tmp_path / name) == plan


def test_pins_reach_the_plan(client):
    pins = {"up.weight": {"placement": "S1R"}, "*": {"storage": "sharded", "keep": "input"}}
    blocks = client.plan(GRAPH, "cpu:1x4", mesh=(2, 2), pins=pins).proto.blocks
    assert blocks[0].parameters[0].sharding_spec == "S1R"
    assert all(block.keep == plan_pb2.KEEP_MODE_INPUT for block in blocks)
    assert not any(layout.replicate_axes for block in blocks for layout in block.parameters)


def test_infeasible_carries_a_budget_that_fits(client):
    with pytest.raises(meshplan.Infeasible) as caught:
        client.plan(GRAPH, "cpu:1x2", memory_budget="1 MB")
    budget = caught.value.min_memory_budget
    assert client.plan(GRAPH, "cpu:1x2", memory_budget=budget).peak_bytes <= budget


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"graph": "model.pb"}, "graph must"),
        ({"cluster": 8}, "cluster"),
        ({"cluster": "cpu"}, "PRESET:NODESxDEVICES"),
        ({"mesh": "2x2"}, "mesh"),
        ({"mesh": (2.5, 2)}, "mesh"),
        ({"mesh": (2**40,)}, "mesh"),
        ({"memory_budget": 0}, "memory_budget"),
        ({"memory_budget": 0.9}, "memory_budget"),
        ({"memory_budget": float("inf")}, "memory_budget"),
        ({"optimizer": None}, "optimizer"),
        ({"micro_batches": 0}, "micro_batches"),
        ({"time_limit": -1}, "time_limit"),
        ({"pins": ["*"]}, "pins"),
        ({"pins": {"*": "sharded"}}, "mapping"),
        ({"pins": {"*": {"store": "sharded"}}}, "store is unknown"),
        ({"pins": {"*": {"keep": "some"}}}, "all, matmul, attention, input"),
    ],
)
def test_bad_input_is_an_invalid_request(client, options, words):
    with pytest.raises(meshplan.InvalidRequest, match=words):
        client.plan(**{"graph": GRAPH, "cluster": "cpu:1x4"} | options)


def test_an_unknown_id_is_an_invalid_request(client):
    with pytest.raises(meshplan.InvalidRequest, match="f00"):
        client.get_plan("f00")


def test_a_private_server_ends_with_its_client():
    before = set(children(os.getpid()))
    with ThreadPoolExecutor() as pool:  # It must outlive the thread that starts it.
        client = pool.submit(meshplan.Client).result()
    with client:
        [server] = set(children(os.getpid())) - before
        [worker] = children(server)
        assert client.analyze(GRAPH).nodes
    assert not is_running(server)
    assert not is_running(worker)


def test_a_private_server_ends_with_a_killed_owner_and_needs_no_torch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t")
    code = "import meshplan, sys; c = meshplan.Client(); print('torch' in sys.modules); input()"
    with subprocess.Popen(
        [sys.executable, "-uc", code],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(folder)},
    ) as owner:
        assert owner.stdout.readline() == b"False\n"
        [server] = children(owner.pid)
        [worker] = children(server)
        assert {each.stat().st_mode & 0o777 for each in folder.iterdir()} == {0o700}
        owner.kill()
    wait_for(lambda: not is_running(server) and not is_running(worker))
    assert not list(folder.iterdir())


def test_the_address_may_come_from_the_environment(client, server, monkeypatch):
    plan = client.plan(GRAPH, "cpu:1x1")
    monkeypatch.setenv("MESHPLAN_SERVER", server.address)
    with meshplan.Client() as other:
        assert other.get_plan(plan.id) == plan


def test_a_call_waits_for_a_server_that_starts_late(start_server, tmp_path_factory):
    address = f"unix:{tmp_path_factory.mktemp('s')}/socket"
    with meshplan.Client(address, retry_seconds=0.1) as hasty, pytest.raises(ConnectionError):
        hasty.analyze(GRAPH)
    with meshplan.Client(address, retry_seconds=60) as patient, ThreadPoolExecutor() as pool:
        call = pool.submit(patient.analyze, GRAPH)
        start_server("--listen", address)
        assert call.result().nodes


@pytest.mark.parametrize(("address", "has_hint"), [("planner", True), ("planner:50051", False)])
def test_an_address_without_a_port_gets_a_hint(monkeypatch, tmp_path, address, has_hint):
    absent = grpc.insecure_channel(f"unix:{tmp_path}/absent")
    monkeypatch.setattr(connection, "open_channel", lambda *_: absent)
    with meshplan.Client(address, retry_seconds=0) as client, pytest.raises(OSError) as raised:
        client.analyze(GRAPH)
    assert ("has no port" in str(raised.value)) == has_hint


def test_only_unavailable_and_errors_with_a_delay_are_retried(tmp_path_factory):
    busy = status_pb2.Status(code=grpc.StatusCode.RESOURCE_EXHAUSTED.value[0], message="busy")
    busy.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"nanos": 1000}))
    answers = [
        status_pb2.Status(code=grpc.StatusCode.UNAVAILABLE.value[0], message="away"),
        busy,
        status_pb2.Status(code=grpc.StatusCode.RESOURCE_EXHAUSTED.value[0], message="too large"),
    ]

    class Failing(planner_pb2_grpc.PlannerServicer):
        def Analyze(self, request, context):
            context.abort_with_status(rpc_status.to_status(answers.pop(0)))

    address = f"unix:{tmp_path_factory.mktemp('s')}/socket"
    mock = grpc.server(ThreadPoolExecutor())
    planner_pb2_grpc.add_PlannerServicer_to_server(Failing(), mock)
    mock.add_insecure_port(address)
    mock.start()
    with meshplan.Client(address) as client, pytest.raises(RuntimeError, match="too large"):
        client.analyze(GRAPH)
    mock.stop(None)


def test_a_broken_stream_starts_anew_for_as_long_as_it_makes_progress(tmp_path_factory):
    positions = [3, 2, 1]

    class Breaking(planner_pb2_grpc.PlannerServicer):
        def WatchOperation(self, request, context):
            if not positions:
                context.abort(grpc.StatusCode.NOT_FOUND, "gone")
            yield planner_pb2.WatchOperationResponse(progress={"queue_position": positions.pop(0)})
            context.abort(grpc.StatusCode.UNAVAILABLE, "away")

    address, seen = f"unix:{tmp_path_factory.mktemp('s')}/socket", []
    mock = grpc.server(ThreadPoolExecutor())
    planner_pb2_grpc.add_PlannerServicer_to_server(Breaking(), mock)
    mock.add_insecure_port(address)
    mock.start()
    with (
        meshplan.Client(address, retry_seconds=0.1) as client,  # Less than one wait.
        pytest.raises(meshplan.InvalidRequest, match="gone"),
    ):
        client.operation("name").result(lambda progress: seen.append(progress.queue_position))
    mock.stop(None)
    assert seen == [3, 2, 1]
