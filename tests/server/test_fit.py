import grpc
import pytest

import meshplan
from meshplan.v1 import planner_pb2
from tests.examples import plan_request
from tests.servers import failure, wait_for

GRAPH = meshplan.Graph(plan_request().graph)


def fit_request(**fields):
    defaults = {
        "graph": GRAPH.proto,
        "device": "h100-80gb",
        "devices_per_node": 2,
        "max_devices": 4,
    }
    return planner_pb2.FitRequest(**defaults | fields)


@pytest.mark.parametrize(
    ("in_node", "most", "sizes"),
    [
        (8, 1, [(1, 1)]),
        (8, 3, [(1, 1), (2, 1), (3, 1)]),
        (6, 20, [(1, 1), (2, 1), (4, 1), (6, 1), (12, 2), (18, 3)]),
    ],
)
def test_sizes_double_and_end_with_the_largest(client, in_node, most, sizes):
    rows = client.fit(GRAPH, "h100-80gb", in_node, most)
    assert [(row.devices, row.nodes) for row in rows] == sizes


def test_each_row_is_a_stored_plan_that_fits(client):
    with pytest.raises(meshplan.Infeasible) as refusal:
        client.plan(GRAPH, "h100-80gb:1x2", memory_budget=1)
    budget = refusal.value.min_memory_budget
    fingerprint = client.put_graph(GRAPH)
    rows = client.fit(fingerprint, "h100-80gb", 2, 8, memory_budget=budget, labels={"fit": "1"})
    assert [row.devices for row in rows] == [2, 4, 8]
    for row in rows:
        plan = client.get_plan(row.plan_id)
        assert (plan.step_seconds, plan.peak_bytes) == (row.step_seconds, row.peak_bytes)
        assert row.peak_bytes <= budget
        assert client.plan(GRAPH, f"h100-80gb:{row.nodes}x2", memory_budget=budget) == plan
    labelled = {each.plan.id for each in client.list_plans(labels={"fit": "1"})}
    assert labelled == {row.plan_id for row in rows}


def test_if_no_size_fits_the_error_has_a_budget_that_does(client):
    with pytest.raises(meshplan.Infeasible, match="on 4 devices") as refusal:
        client.fit(GRAPH, "h100-80gb", 2, 4, memory_budget=1)
    rows = client.fit(GRAPH, "h100-80gb", 2, 4, memory_budget=refusal.value.min_memory_budget)
    assert rows[-1].devices == 4


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"device": "h900"}, "device: no preset"),
        ({"devices_per_node": 0}, "devices_per_node is 0"),
        ({"max_devices": -1}, "max_devices is -1"),
        ({"max_devices": 2**31 - 1}, "max_devices"),
        ({"graph": None}, "graph is missing"),
        ({"optimizer": "lion"}, "optimizer"),
    ],
)
def test_bad_input_is_named(server, fields, words):
    error = failure(server.stub.Fit, fit_request(**fields))
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert words in error.details()


def test_its_jobs_are_ordinary_ones(start_mocked, mock):
    server = start_mocked("--workers=1")
    call = mock.hold(server, fit_request(), "Fit")
    wait_for(lambda: server.metric('meshplan_jobs{state="queued"') == 2)
    call.cancel()
    wait_for(lambda: server.metric("meshplan_jobs{") == 0)
    mock.clear("hold")
    mock.set("jobs")
    assert server.stub.Fit(fit_request()) == server.stub.Fit(fit_request())
    assert len(mock.jobs()) == 3


def test_it_leaves_no_job_behind_when_the_queue_refuses_one(start_mocked, mock):
    server = start_mocked("--workers=1", "--max_queue_jobs=1")
    mock.set("hold")
    assert failure(server.stub.Fit, fit_request()).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    wait_for(lambda: server.metric("meshplan_jobs{") == 0)
