import contextlib
import sqlite3
import subprocess

import grpc
import pytest

from meshplan.v1 import graph_pb2, planner_pb2
from tests.examples import WIDTH, analyze_request, plan_request
from tests.servers import failure

FULL = planner_pb2.PLAN_VIEW_FULL


@pytest.fixture
def store(tmp_path):
    return tmp_path / "plans ' é.db"


def execute(store, sql):
    with contextlib.closing(sqlite3.connect(store)) as database, database:
        database.execute(sql)


def get(server, id, **fields):
    return server.stub.GetPlan(planner_pb2.GetPlanRequest(id=id, **fields)).plan


def test_results_come_from_the_store_also_after_a_restart(start_server, store):
    def ask(server):
        plan = server.stub.Plan(plan_request(view=FULL))
        analysis = server.stub.Analyze(analyze_request())
        return (plan.plan, analysis.analysis), {plan.from_store, analysis.from_store}

    server = start_server("--store", store)
    first, from_store = ask(server)
    assert from_store == {False}
    assert ask(server) == (first, {True})
    server.process.kill()
    server = start_server("--store", store)
    assert ask(server) == (first, {True})
    assert get(server, first[0].id, view=FULL) == first[0]


def test_a_summary_is_the_plan_without_its_program(server):
    summary = server.stub.Plan(plan_request(memory_budget="901MiB")).plan
    full = get(server, summary.id, view=FULL)
    assert full.program.graphs and full.nodes
    full.ClearField("program")
    full.ClearField("nodes")
    assert full == summary == get(server, summary.id)


def test_an_unknown_id_is_not_found(server):
    assert failure(get, server, "' OR 1=1 --").code() == grpc.StatusCode.NOT_FOUND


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
        micro_batches=1,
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
    old = start_server("--store", store, program=mock.program).stub.Plan(plan_request()).plan
    mock.set("build", "second")
    server = start_server("--store", store, program=mock.program)
    assert not server.stub.Plan(plan_request()).from_store
    assert get(server, old.id) == old


@pytest.mark.parametrize("column", ["summary", "detail"])
def test_a_corrupt_row_is_computed_again(start_server, store, column):
    server = start_server("--store", store)
    plan = server.stub.Plan(plan_request(view=FULL)).plan
    execute(store, f"UPDATE results SET {column} = x'0801'")  # It is a valid message.
    assert server.stub.Plan(plan_request()).from_store == (column == "detail")
    assert server.stub.Plan(plan_request(view=FULL)).plan == plan
    assert get(server, plan.id, view=FULL) == plan


def test_a_full_store_still_answers_with_a_warning(start_server, store):
    with start_server("--store", store) as server:
        kept = server.stub.Plan(plan_request()).plan
    server = start_server("--store", store, "--max_store_size=1")
    request = plan_request(view=FULL)
    request.graph.fixed_arguments.add(argument="note", value="n" * 100_000)
    plan = server.stub.Plan(request).plan
    assert plan.program.graphs
    assert "could not store" in plan.warnings[-1]
    assert get(server, kept.id) == kept


def test_a_store_that_it_cannot_use_stops_the_server(start_server, store):
    def refusal(path=store):
        command = ["meshplan-server", "--listen=127.0.0.1:0", f"--store={path}"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert (done.returncode, done.stdout) == (1, "")
        return done.stderr

    start_server("--store", store).stop()
    execute(store, "PRAGMA user_version = 2")
    assert "newer meshplan" in refusal()
    execute(store, "PRAGMA application_id = 0")
    assert "another program's" in refusal()
    store.write_text("Dear diary\n" * 100)
    assert "not a database" in refusal()
    assert "unable to open" in refusal(store / "below")
