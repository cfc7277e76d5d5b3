"""Servers that share a PostgreSQL, and lose it or each other."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc import StatusCode

from meshplan.v1 import planner_pb2
from tests.examples import analyze_request, numbered, plan_request
from tests.servers import METRICS, QUEUED, SEARCHES, Caller, failure, is_running, wait_for

ELSEWHERE = 'meshplan_jobs{state="elsewhere"}'


@pytest.fixture
def shared(postgres):
    return postgres.new_store()


def test_512_ranks_on_two_replicas_cause_one_search(start_server, shared):
    with ThreadPoolExecutor() as pool:  # They also make the schema at the same time.
        replicas = list(pool.map(lambda _: start_server(shared.flag, METRICS), "ab"))
    ranks = [Caller(replicas[rank % 2].address) for rank in range(512)]
    request = plan_request(cluster="h100-80gb:64x8", view=planner_pb2.PLAN_VIEW_FULL)
    calls = [rank.stub.Plan.future(request) for rank in ranks]
    assert len({call.result().plan.SerializeToString() for call in calls}) == 1
    assert sum(replica.metric(SEARCHES) for replica in replicas) == 1
    for rank in ranks:
        rank.channel.close()


def test_a_free_replica_takes_the_operations_of_a_busy_one(start_mocked, mock, shared):
    busy = start_mocked(shared.flag)
    held = mock.hold(busy, numbered(1))
    name = busy.stub.StartPlan(numbered(2)).name
    free = start_mocked(shared.flag)
    wait_for(lambda: mock.budgets() == [1, 2])
    assert mock.jobs()[1] in free.workers()
    wait_for(lambda: busy.progress(name).phase == planner_pb2.PHASE_TRACING)
    busy.cancel(name)
    wait_for(lambda: not is_running(mock.jobs()[1]))

    following = free.stub.Plan.future(numbered(1))
    wait_for(lambda: free.metric(ELSEWHERE) == 1)
    mock.clear("hold")
    assert following.result().plan == held.result().plan
    assert mock.budgets() == [1, 2]


def test_a_silent_replica_loses_its_lease_and_the_first_result_wins(start_mocked, mock, shared):
    mock.set("cut_short")
    silent = start_mocked(shared.flag, "--lease=2s")
    held = mock.hold(silent, numbered(1))
    name = silent.stub.StartPlan(numbered(1)).name
    other = start_mocked(shared.flag)
    renewals = set()
    wait_for(
        lambda: (
            renewals.update(shared.execute("SELECT leased_until FROM jobs")) or len(renewals) > 4
        )
    )
    assert len(mock.jobs()) == 1
    silent.process.send_signal(signal.SIGSTOP)
    try:
        wait_for(lambda: len(mock.jobs()) == 2)
        mock.clear("hold")
        plan = other.plan_of(name)
    finally:
        silent.process.send_signal(signal.SIGCONT)
    assert plan.peak_bytes == mock.jobs()[1]
    assert held.result().plan == plan


def test_without_its_database_a_server_is_alive_but_not_ready(start_mocked, mock, postgres, shared):
    server = start_mocked(shared.flag, "--health_listen=127.0.0.1:0")
    probe = Caller(server.health_address)
    running = mock.hold(server, numbered(1))
    name = server.stub.StartPlan(numbered(2)).name
    waiting = server.stub.Plan.future(numbered(3))
    wait_for(lambda: server.metric(QUEUED) == 2)
    postgres.kill()
    try:
        wait_for(lambda: not probe.serves() and not server.serves("meshplan.v1.Planner"))
        assert probe.serves("liveness") and server.serves("liveness")
        mock.clear("hold")
        errors = [running, waiting, failure(server.get, name)]
        errors += [failure(call, numbered(4)) for call in (server.stub.Plan, server.stub.StartPlan)]
        assert {error.code() for error in errors} == {StatusCode.UNAVAILABLE}
    finally:
        postgres.start()
    wait_for(probe.serves)
    assert server.plan_of(name).memory_budget == 2
    assert server.stub.Plan(numbered(1)).from_store
    assert mock.budgets() == [1, 2]


@pytest.mark.full
def test_a_frozen_database_is_unavailable_too(start_mocked, postgres, shared):
    server = start_mocked(shared.flag)
    server.stub.Plan(numbered(1))
    postgres.send(signal.SIGSTOP)
    try:
        call = server.stub.Plan.future(numbered(1))
        wait_for(lambda: not server.serves())
        assert call.code() == StatusCode.UNAVAILABLE
    finally:
        postgres.send(signal.SIGCONT)
    wait_for(server.serves)
    assert server.stub.Plan(numbered(1)).from_store


def test_one_replica_uses_what_another_has_measured(start_server, shared):
    first, second = (start_server(shared.flag) for _ in range(2))
    request, measured = plan_request(cluster="cpu:1x1"), analyze_request(device="cpu", measure=True)
    for graph in (request.graph, measured.graph):
        for each in graph.inputs:
            each.type.shape[:] = [size // 128 for size in each.type.shape]
    before = second.stub.Plan(request).plan
    first.stub.Analyze(measured)
    after = second.stub.Plan(request).plan
    assert after.measured_on and not before.measured_on
    assert after.id != before.id
    assert first.stub.Plan(request).from_store
    assert first.stub.GetPlan(planner_pb2.GetPlanRequest(id=before.id)).plan == before
