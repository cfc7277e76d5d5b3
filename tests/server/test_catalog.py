"""Stored graphs, listings, labels and reported runs."""

import time

import pytest
from google.rpc import error_details_pb2
from grpc import StatusCode

from meshplan.v1 import catalog_pb2 as catalog
from meshplan.v1 import planner_pb2
from tests.examples import analyze_request, numbered, plan_request
from tests.servers import detail, failure

HOSTILE = "'); DROP TABLE records; -- $1 {now} %s é\n"


def graph_named(name):
    graph = plan_request().graph
    graph.nodes[0].module_path = name
    return graph


def put(server, graph):
    return server.stub.PutGraph(catalog.PutGraphRequest(graph=graph)).info


def by_fingerprint(request, fingerprint):
    request.ClearField("graph")
    request.graph_fingerprint = fingerprint
    return request


def listed(server, **fields):
    plans = server.stub.ListPlans(catalog.ListPlansRequest(**fields)).plans
    return [each.plan.memory_budget for each in plans]


def info_of(server, id):
    return server.stub.GetPlan(planner_pb2.GetPlanRequest(id=id)).info


def test_a_fingerprint_stands_for_its_graph(start_server, store):
    server = start_server(store.flag)
    info = put(server, plan_request().graph)
    assert (info.node_count, info.input_count) == (4, 4)
    assert abs(info.create_time.seconds - time.time()) < 600
    fetched = server.stub.GetGraph(catalog.GetGraphRequest(fingerprint=info.fingerprint))
    assert fetched.info == info == put(server, fetched.graph)
    assert fetched.graph.ByteSize() == info.size_bytes

    plan = server.stub.Plan(by_fingerprint(plan_request(), f"{info.fingerprint.upper()}\n")).plan
    again = server.stub.Plan(plan_request())
    assert (again.plan, again.from_store) == (plan, True)
    analysis = server.stub.Analyze(by_fingerprint(analyze_request(), info.fingerprint)).analysis
    assert analysis.graph_fingerprint == plan.graph_fingerprint == info.fingerprint
    unknown = by_fingerprint(plan_request(), "0" * 64)
    for method in (server.stub.Plan, server.stub.StartPlan):
        assert failure(method, unknown).code() == StatusCode.NOT_FOUND


def test_pages_have_each_row_once_while_rows_come_and_go(start_mocked, store):
    server = start_mocked(store.flag)
    ids = [server.stub.Plan(numbered(number)).plan.id for number in range(1, 8)]
    request, seen = catalog.ListPlansRequest(page_size=2), []
    while True:
        page = server.stub.ListPlans(request)
        seen.append([each.plan.id for each in page.plans])
        assert not page.plans[0].plan.HasField("program")
        if not page.next_page_token:
            break
        request.page_token = page.next_page_token
        server.stub.Plan(numbered(100 + len(seen)))
        server.stub.DeletePlan(catalog.DeletePlanRequest(id=seen[-1][-1]))
    assert seen == [ids[6:4:-1], ids[4:2:-1], ids[2:0:-1], ids[:1]]

    graphs = [put(server, graph_named(name)) for name in "abcd"]
    first = server.stub.ListGraphs(catalog.ListGraphsRequest(page_size=2))
    last = server.stub.ListGraphs(
        catalog.ListGraphsRequest(page_size=2, page_token=first.next_page_token)
    )
    assert ([*first.graphs, *last.graphs], last.next_page_token) == (graphs[::-1], "")


def test_labels_find_a_plan_and_are_no_part_of_its_key(start_mocked, mock, store):
    server = start_mocked(store.flag)
    first = server.stub.Plan(numbered(1, labels={"team": "a", "job": "1"})).plan
    assert server.stub.Plan(numbered(1, labels={"job": "2"})).plan == first
    server.stub.Plan(numbered(2, labels={"team": "a", HOSTILE: HOSTILE}))
    other = numbered(3, labels={"team": "b"})
    other.graph.CopyFrom(graph_named("other"))
    server.stub.Plan(other)
    assert mock.budgets() == [1, 2, 3]
    assert listed(server, labels={"team": "a"}) == [2, 1]
    assert listed(server, labels={"team": "a", "job": "1"}) == listed(server, labels={"job": "2"})
    assert listed(server, labels={HOSTILE: HOSTILE}) == [2]
    assert listed(server, labels={"team": "%"}) == []
    assert listed(server, graph_fingerprint=first.graph_fingerprint) == [2, 1]
    assert listed(server, graph_fingerprint=first.graph_fingerprint, labels={"team": "b"}) == []
    labels = [(label.name, label.value) for label in info_of(server, first.id).labels]
    assert labels == [("job", "1"), ("team", "a"), ("job", "2")]


def test_a_report_counts_once_and_goes_with_its_plan(start_mocked, store):
    server = start_mocked(store.flag)
    id = server.stub.Plan(numbered(1, labels={"a": "b"})).plan.id

    def report(**run):
        return server.stub.ReportRun(catalog.ReportRunRequest(plan_id=id, run=run))

    runs = [
        {"run_id": HOSTILE, "step_seconds": 1.5, "peak_bytes": 7},
        {"run_id": "2", "out_of_memory": True},
    ]
    for run in runs * 2:
        report(**run)
    assert failure(report, run_id="2", step_seconds=1).code() == StatusCode.ALREADY_EXISTS
    [entry] = server.stub.ListPlans(catalog.ListPlansRequest()).plans
    assert entry.info == info_of(server, id)
    assert list(entry.info.runs) == [catalog.Run(**run) for run in runs]
    for number in range(3, 110):
        report(run_id=str(number), peak_bytes=number)
    assert [run.peak_bytes for run in info_of(server, id).runs] == list(range(10, 110))

    deletion = catalog.DeletePlanRequest(id=id)
    server.stub.DeletePlan(deletion)
    assert failure(server.stub.DeletePlan, deletion).code() == StatusCode.NOT_FOUND
    assert failure(report, **runs[0]).code() == StatusCode.NOT_FOUND
    assert not server.stub.Plan(numbered(1)).from_store
    assert not (info_of(server, id).runs or info_of(server, id).labels)


@pytest.mark.parametrize(
    ("method", "request_", "field"),
    [
        ("PutGraph", catalog.PutGraphRequest(), "graph"),
        ("PutGraph", catalog.PutGraphRequest(graph={"outputs": ["nil"]}), "graph"),
        ("GetGraph", catalog.GetGraphRequest(fingerprint="abc"), "fingerprint"),
        ("Plan", plan_request(graph_fingerprint="0" * 64), "graph"),
        ("Plan", plan_request(labels={"": "x"}), "labels"),
        ("Plan", plan_request(labels={"a": "x\0"}), "labels"),
        ("Plan", plan_request(labels={"a": "x" * 1025}), "labels"),
        ("Plan", plan_request(labels={str(n): "" for n in range(65)}), "labels"),
        ("ListPlans", catalog.ListPlansRequest(page_size=-1), "page_size"),
        ("ListPlans", catalog.ListPlansRequest(page_token="next"), "page_token"),
        ("DeletePlan", catalog.DeletePlanRequest(), "id"),
        ("ReportRun", catalog.ReportRunRequest(plan_id="a", run={"peak_bytes": 1}), "run.run_id"),
        ("ReportRun", catalog.ReportRunRequest(plan_id="a", run={"run_id": "1"}), "run"),
        (
            "ReportRun",
            catalog.ReportRunRequest(plan_id="a", run={"run_id": "1", "step_seconds": -1}),
            "run",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_names_its_field(server, method, request_, field):
    error = failure(getattr(server.stub, method), request_)
    assert error.code() == StatusCode.INVALID_ARGUMENT
    assert detail(error, error_details_pb2.BadRequest).field_violations[0].field == field
