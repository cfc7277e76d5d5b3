"""What is stored, and for how long. Tests with a `store` run on SQLite and on PostgreSQL."""

import re
import resource
import signal

import grpc
import pytest
from google.rpc import error_details_pb2

from meshplan.v1 import catalog_pb2, graph_pb2, planner_pb2
from tests.examples import WIDTH, analyze_request, numbered, plan_request
from tests.servers import detail, failure, refusal, wait_for
from tests.stores import SqliteStore

FULL = planner_pb2.PLAN_VIEW_FULL
PLAN_BYTES = 40_000  # Of the mock's.


def stored(server):
    plans = server.stub.ListPlans(catalog_pb2.ListPlansRequest(page_size=1000)).plans
    return {each.plan.memory_budget for each in plans}


def get(server, id, **fields):
    return server.stub.GetPlan(planner_pb2.GetPlanRequest(id=id, **fields)).plan


def test_results_come_from_the_store_also_after_a_restart(start_server, store):
    def ask(server):
        plan = server.stub.Plan(plan_request(view=FULL))
        analysis = server.stub.Analyze(analyze_request())
        return (plan.plan, analysis.analysis), {plan.from_store, analysis.from_store}

    server = start_server(store.flag)
    first, from_store = ask(server)
    assert from_store == {False}
    assert ask(server) == (first, {True})
    server.process.kill()
    server = start_server(store.flag)
    assert ask(server) == (first, {True})
    assert get(server, first[0].id, view=FULL) == first[0]


def test_a_summary_is_the_plan_without_its_program(server):
    summary = server.stub.Plan(plan_request(memory_budget="901MiB")).plan
    full = get(server, summary.id, view=FULL)
    assert full.program.graphs and full.nodes
    for field in "program", "graph", "nodes", "timeline", "activities":
        full.ClearField(field)
    assert full == summary == get(server, summary.id)


def test_an_unknown_id_is_not_found(start_mocked, store):
    server = start_mocked(store.flag)
    server.stub.Plan(plan_request())
    for id in ("' OR 1=1 --", "a\0b", "é" * 5000):
        error = failure(get, server, id)
        assert error.code() == grpc.StatusCode.NOT_FOUND
        assert detail(error, error_details_pb2.ResourceInfo).resource_type == "plan"


def test_equal_requests_share_a_key_however_they_are_spelt(server):
    plan = server.stub.Plan(plan_request()).plan
    graph = plan_request().graph
    graph.format_version, graph.torch_version = 1, "2.13"
    graph.inputs[0].kind = graph_pb2.INPUT_KIND_USER
    graph.inputs[0].type.strides[:] = WIDTH, 1
    graph.inputs[2].requires_grad = True
    graph.nodes[0].overload = "default"
    graph.nodes[0].outputs.append("hidden")
    request = planner_pb2.PlanRequest(
        graph=graph,
        custom_cluster=plan.cluster,
        memory_budget_bytes=2**30,
        time_limit=99,
        view=FULL,
    )
    response = server.stub.Plan(request)
    assert (response.plan.id, response.from_store) == (plan.id, True)


def test_each_part_of_a_request_is_part_of_its_key(start_server, mock):
    server = start_server(program=mock.program)
    changes = [
        {},
        {"graph": {"outputs": ["logits"]}},
        {"cluster": "h100-80gb:2x2"},
        {"mesh": [4]},
        {"mesh": [1, 4]},
        {"memory_budget": "1GB"},
        {"optimizer": "sgd"},
        {"micro_batches": 1},
        {"precision": "bf16-mixed"},
        {"target": "megatron"},
        {"layout": {"dp": 4}},
        {"layout": {"dp": 4}, "skip_advice": True},
        {"layout": {"dp": 4, "fused": True}},
        {"pins": [{"pattern": "up", "keep": "KEEP_MODE_ALL"}]},
        {"pins": [{"pattern": "up", "keep": "KEEP_MODE_INPUT"}]},
        {"pins": [{"pattern": "up", "storage": "STORAGE_SHARDED"}]},
        {"pins": [{"pattern": "up", "storage": "STORAGE_REPLICATED"}]},
    ]
    plans = [server.stub.Plan(plan_request(**change)).plan for change in changes]
    assert len({plan.id for plan in plans}) == len(changes)
    assert len({plan.graph_fingerprint for plan in plans}) == 2


def test_a_plan_that_was_cut_short_answers_only_its_own_time_limit(start_server, mock):
    server = start_server(program=mock.program)
    mock.set("cut_short")
    short = server.stub.Plan(plan_request(time_limit=1)).plan
    assert server.stub.Plan(plan_request(time_limit=1)).from_store
    mock.clear("cut_short")
    longer = server.stub.Plan(plan_request(time_limit=2))
    assert not longer.from_store
    assert longer.plan.id != short.id
    assert server.stub.Plan(plan_request(time_limit=1)).plan == longer.plan
    assert get(server, short.id) == short


def test_another_build_computes_again_but_opens_old_plans(start_server, mock, store):
    old = start_server(store.flag, program=mock.program).stub.Plan(plan_request()).plan
    mock.set("build", "second")
    server = start_server(store.flag, program=mock.program)
    assert not server.stub.Plan(plan_request()).from_store
    assert get(server, old.id) == old


@pytest.mark.parametrize("column", ["summary", "detail"])
def test_a_corrupt_row_is_computed_again(start_server, store, column):
    server = start_server(store.flag)
    plan = server.stub.Plan(plan_request(view=FULL, labels={"a": "b"})).plan
    store.execute(f"UPDATE contents SET {column} = 'x1'")  # It is a valid message.
    assert server.stub.Plan(plan_request()).from_store == (column == "detail")
    assert server.stub.Plan(plan_request(view=FULL)).plan == plan
    assert get(server, plan.id, view=FULL) == plan
    assert server.stub.GetPlan(planner_pb2.GetPlanRequest(id=plan.id)).info.labels


def test_a_full_store_still_answers_with_a_warning(start_server, store):
    with start_server(store.flag) as server:
        kept = server.stub.Plan(plan_request()).plan
    server = start_server(store.flag, "--max_store_size=1")
    request = plan_request(view=FULL)
    request.graph.fixed_arguments.add(argument="note", value="n" * 100_000)
    plan = server.stub.Plan(request).plan
    assert plan.program.graphs
    assert "could not store" in plan.warnings[-1]
    assert get(server, kept.id) == kept


def test_the_least_recently_used_go_first_and_labels_keep_a_plan(start_mocked, store):
    server = start_mocked(store.flag, f"--max_store_size={16 * PLAN_BYTES}")
    server.stub.Plan(numbered(1, labels={"keep": "yes"}))
    used = server.stub.Plan(numbered(2)).plan
    for number in range(3, 50):
        assert server.stub.Plan(numbered(number)).plan.warnings == []
        get(server, used.id)
    kept = stored(server)
    assert 6 <= len(kept) <= 16
    assert kept == {1, 2, *range(52 - len(kept), 50)}
    assert server.metric("meshplan_evictions_total") == 49 - len(kept)


def test_a_store_full_of_labelled_plans_refuses_operations_and_still_reads(start_mocked, store):
    server = start_mocked(store.flag, f"--max_store_size={8 * PLAN_BYTES}")
    plans = [server.stub.Plan(numbered(n, labels={"keep": ""})).plan for n in range(1, 10)]
    assert "the store is full" in plans[-1].warnings[-1]
    request = numbered(99)
    request.graph.fixed_arguments.add(argument="note", value="n" * 2 * PLAN_BYTES)
    error = failure(server.stub.StartPlan, request)
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert get(server, plans[0].id) == plans[0]
    for plan in plans[:3]:
        server.stub.DeletePlan(catalog_pb2.DeletePlanRequest(id=plan.id))
    assert server.plan_of(server.stub.StartPlan(request).name).warnings == []


def test_a_write_that_the_system_refuses_costs_no_answer(start_mocked, tmp_path):
    store = SqliteStore(tmp_path / "db")
    ignore = lambda: signal.signal(signal.SIGXFSZ, signal.SIG_IGN)  # noqa: E731
    server = start_mocked(store.flag, preexec_fn=ignore)
    kept = server.stub.Plan(numbered(1)).plan
    limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, -1))
    assert "could not store" in server.stub.Plan(numbered(2)).plan.warnings[-1]
    failure(server.stub.StartPlan, numbered(3))
    assert get(server, kept.id) == kept
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
    assert server.stub.Plan(numbered(2)).plan.warnings == []


def test_operations_are_forgotten_after_their_retention(start_mocked, store):
    server = start_mocked(store.flag)
    old, recent = (server.stub.StartPlan(numbered(number)).name for number in (1, 2))
    for name, days in ((old, 31), (recent, 29)):
        server.wait(name)
        store.execute(
            f"UPDATE operations SET ended = ended - {days * 86_400_000} WHERE name = '{name}'"
        )
    wait_for(lambda: store.execute("SELECT name FROM operations") == [recent])
    assert failure(server.get, old).code() == grpc.StatusCode.NOT_FOUND


def test_a_store_from_a_newer_version_stops_the_server(start_mocked, store):
    start_mocked(store.flag).stop()
    store.set_version(99)
    assert re.search("newer meshplan.*99", refusal(store.flag))


def test_a_file_that_is_no_store_stops_the_server(tmp_path):
    store = SqliteStore(tmp_path / "db")
    store.execute("CREATE TABLE recipes (name)")
    assert "another program's" in refusal(store.flag)
    store.location.write_text("Dear diary\n" * 100)
    assert "not a database" in refusal(store.flag)
    assert "unable to open" in refusal(f"{store.flag}/below")


def test_a_bad_url_is_refused_without_its_password(postgres):
    for url in (
        f"postgresql://meshplan:secret@127.0.0.1:{postgres.port}/absent",
        f"postgresql://meshplan:secret%zz@127.0.0.1:{postgres.port}/postgres",
        f"postgresql://meshplan:a@127.0.0.1:{postgres.port}/secret@127.0.0.1/postgres",
        f"postgresql://127.0.0.1:secret/a@127.0.0.1:{postgres.port}/postgres",
        f"mysql://meshplan:secret@127.0.0.1:{postgres.port}/postgres",
    ):
        message = refusal(f"--store={url}")
        assert "secret" not in message
        assert "absent" in message or "postgresql://USER" in message
