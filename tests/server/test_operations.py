"""Operations outlast their callers and their server."""

import pytest
from google.longrunning import operations_pb2
from grpc import StatusCode

from meshplan.v1 import catalog_pb2, graph_pb2, planner_pb2
from tests.examples import numbered, plan_request
from tests.servers import failure, is_running, wait_for

FULL = planner_pb2.PLAN_VIEW_FULL
CANCELLED = StatusCode.CANCELLED.value[0]


def watch(server, name):
    return server.stub.WatchOperation(planner_pb2.WatchOperationRequest(name=name), timeout=60)


def start_held(mock, server, request):
    return mock.hold(server, request, "StartPlan").result().name


def test_an_operation_gives_what_plan_does(start_server, store):
    server = start_server(store.flag)
    name = server.stub.StartPlan(plan_request(view=FULL, labels={"job": "1"})).name
    plan = server.plan_of(name)
    assert plan == server.stub.Plan(plan_request(view=FULL)).plan
    assert server.progress(name).best_step_seconds == plan.step_seconds
    again = server.stub.StartPlan(plan_request(labels={"job": "2"}))
    assert again.done and again.name != name
    assert not server.plan_of(again.name).HasField("program")
    for job in "12":
        assert server.stub.ListPlans(catalog_pb2.ListPlansRequest(labels={"job": job})).plans

    server.stub.DeletePlan(catalog_pb2.DeletePlanRequest(id=plan.id))
    assert "no longer stored" in server.plan_of(name).warnings[-1]
    error, infeasible = (
        server.wait(server.stub.StartPlan(numbered(9)).name).error,
        planner_pb2.Infeasible(),
    )
    assert error.code == StatusCode.FAILED_PRECONDITION.value[0]
    assert error.details[0].Unpack(infeasible) and infeasible.min_memory_budget > 9
    assert (
        "plenty" in failure(server.stub.StartPlan, plan_request(memory_budget="plenty")).details()
    )


def test_a_watcher_follows_the_queue(start_mocked, mock, store):
    server = start_mocked(store.flag)
    start_held(mock, server, numbered(1))
    second, third = (server.stub.StartPlan(numbered(number)).name for number in (2, 3))
    updates = watch(server, third)
    assert next(updates).progress.queue_position == 2
    server.cancel(second)
    assert next(updates).progress.queue_position == 1
    assert not server.wait(third, timeout={"nanos": 1000}).done
    mock.clear("hold")
    *_, last = updates
    assert last.progress.phase == planner_pb2.PHASE_DONE
    assert last.operation == server.get(third)
    assert mock.budgets() == [1, 3]

    def names(**fields):
        page = server.operations.ListOperations(operations_pb2.ListOperationsRequest(**fields))
        return [operation.name for operation in page.operations], page.next_page_token

    [newest], token = names(filter="done = true", page_size=1)
    assert (newest, names(page_size=1, page_token=token)[0]) == (third, [second])
    assert names(filter="done=false") == ([], "")
    assert "done=true" in failure(names, filter="labels.a=b").details()
    assert failure(server.get, "operations/nil").code() == StatusCode.NOT_FOUND


def test_a_search_reports_its_best_plan_so_far(start_server):
    server = start_server()  # Cancelling costs it its worker.
    # Progress is sampled five times a second. On three axes, seconds follow the first plan.
    request = plan_request(cluster="h100-80gb:8x8", memory_budget="4GiB", mesh=[4, 4, 4])
    graph, last = request.graph, "x"
    del graph.nodes[:3]
    for index in range(150):  # No two are alike, so that it takes a while.
        shape = [1024 + 64 * ((index + 1) % 150), 1024 + 64 * index]
        graph.inputs.add(name=f"w{index}", kind="INPUT_KIND_PARAMETER").type.shape.extend(shape)
        graph.inputs[-1].type.dtype = "float32"
        node = {"name": f"n{index}", "op": "aten.linear"}
        graph.nodes.insert(
            index, graph_pb2.Node(**node, args=[{"value": last}, {"value": f"w{index}"}])
        )
        last = node["name"]
    graph.nodes[-1].args[0].value = last
    name = server.stub.StartPlan(request).name
    updates = (update.progress for update in watch(server, name))
    best = next(progress for progress in updates if progress.HasField("best_step_seconds"))
    server.cancel(name)
    assert best.phase == planner_pb2.PHASE_SEARCHING
    assert best.best_step_seconds > 0 and best.HasField("gap")


def test_a_job_stops_only_when_its_last_caller_goes(start_mocked, mock, store):
    server = start_mocked(store.flag)
    first = start_held(mock, server, numbered(1))
    second = server.stub.StartPlan(numbered(1, labels={"of": "second"})).name
    calls = [server.stub.Plan.future(numbered(1)) for _ in range(2)]
    wait_for(lambda: server.metric('meshplan_requests_total{source="shared"}') == 3)
    server.cancel(second)
    calls[0].cancel()
    assert server.get(second).error.code == CANCELLED
    mock.clear("hold")
    assert calls[1].result().plan == server.plan_of(first)
    assert len(mock.jobs()) == 1
    assert not server.stub.ListPlans(catalog_pb2.ListPlansRequest(labels={"of": "second"})).plans
    server.cancel(first)
    assert server.get(first).HasField("response")

    name = start_held(mock, server, numbered(2))
    call = server.stub.Plan.future(numbered(2))
    wait_for(lambda: server.metric('meshplan_requests_total{source="shared"}') == 4)
    server.cancel(name)
    assert is_running(mock.jobs()[1])
    call.cancel()
    wait_for(lambda: not is_running(mock.jobs()[1]))


@pytest.mark.parametrize("how", ["kill", "terminate"])
def test_operations_resume_under_their_names(start_mocked, mock, store, how):
    # A server that is told to stop gives its leases back, so the next need not wait for them.
    lease = "--lease=1s" if how == "kill" else "--lease=1h"
    server = start_mocked(store.flag, "--shutdown_grace=0", lease)
    running = start_held(mock, server, numbered(1))
    queued = server.stub.StartPlan(numbered(2, labels={"a": "b"})).name
    updates = watch(server, queued)
    next(updates)
    getattr(server.process, how)()
    assert failure(list, updates).code() == StatusCode.UNAVAILABLE
    assert server.process.wait() == (-9 if how == "kill" else 0)
    wait_for(lambda: not is_running(mock.jobs()[0]))
    mock.clear("hold")
    server = start_mocked(store.flag)
    assert [server.plan_of(name).memory_budget for name in (running, queued)] == [1, 2]
    assert server.stub.ListPlans(catalog_pb2.ListPlansRequest(labels={"a": "b"})).plans
