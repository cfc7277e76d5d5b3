"""`Choose`: kinds and numbers of nodes, by price and deadline."""

import functools
import json
import random
import resource
import signal

import grpc
import pytest

import meshplan
from meshplan._cli.main import main
from meshplan.v1 import planner_pb2
from tests import language_models
from tests.examples import plan_request
from tests.marks import mostly_full
from tests.servers import METRICS, SEARCHES, failure
from tests.stores import SqliteStore

GRAPH = meshplan.Graph(plan_request().graph)
OFFERS = [{"cluster": "h100-80gb:3x2", "price": 2.5}, {"cluster": "a100-40gb:3x2", "price": 0.7}]


def one_by_one(client, graph, offers, steps, **options):
    """(cost, seconds, cluster) of every size that fits."""
    for offer in offers:
        device, counts = offer["cluster"].split(":")
        most, each = map(int, counts.split("x"))
        for cluster, nodes in ((f"{device}:{n}x{each}", n) for n in range(1, most + 1)):
            try:
                seconds = steps * client.plan(graph, cluster, **options).step_seconds
            except meshplan.Infeasible:
                continue
            yield seconds / 3600 * nodes * each * offer["price"], seconds, cluster


def unbeaten(sizes, deadline):
    def is_beaten(one):
        return any(x[0] <= one[0] and x[1] <= one[1] and x[:2] != one[:2] for x in sizes)

    return sorted(x for x in sizes if x[1] <= deadline and not is_beaten(x))


@pytest.mark.parametrize("seed", mostly_full(range(8), 0, 1))
def test_it_agrees_with_planning_every_size(client, seed):
    draw = random.Random(seed)
    kinds = draw.sample(["h100-80gb", "a100-80gb", "a100-40gb"], 2)
    offers = [
        {"cluster": f"{kind}:{draw.randint(3, 8)}x2", "price": draw.uniform(1, 3)} for kind in kinds
    ]
    graph = client.put_graph(language_models.capture("llama3-8b", 48, 1024, 3) if seed else GRAPH)
    sizes = [*one_by_one(client, graph, offers, 1000)]
    for deadline in (None, 1.001 * draw.choice(sizes)[1]):
        rows = client.choose(graph, offers, 1000, deadline)
        expected = unbeaten(sizes, deadline or float("inf"))
        assert [row.cluster for row in rows] == [cluster for _, _, cluster in expected]
        assert [row.cost for row in rows] == pytest.approx([cost for cost, _, _ in expected])


def test_each_row_is_a_stored_plan_that_fits_and_no_work_is_done_twice(start_server):
    server = start_server(METRICS)
    with meshplan.Client(server.address) as client:
        rows = client.choose(GRAPH, OFFERS, 10, memory_budget="1GiB", labels={"job": "7"})
        searches = server.metric(SEARCHES)
        for row in rows:
            plan = client.get_plan(row.plan_id)
            assert plan.peak_bytes <= 1 << 30 and row.seconds == 10 * plan.step_seconds
            assert client.plan(GRAPH, row.cluster, memory_budget="1GiB") == plan
        labelled = {each.plan.id for each in client.list_plans(labels={"job": "7"})}
        assert labelled == {row.plan_id for row in rows}
        dearer = [offer | {"price": 2 * offer["price"]} for offer in OFFERS]
        again = client.choose(GRAPH, dearer, 10, memory_budget="1GiB", progress=lambda _: None)
        assert [row.cost for row in again] == pytest.approx([2 * row.cost for row in rows])
    assert server.metric(SEARCHES) == searches


def test_it_says_as_fit_does_which_plans_the_store_could_not_take(start_server):
    server = start_server("--max_store_size=1")
    request = choose_request(plan={"graph": GRAPH.proto, "labels": {"job": "7"}})
    choice = server.stub.Choose(request)
    fit = server.stub.Fit(
        planner_pb2.FitRequest(graph=GRAPH.proto, device="cpu", devices_per_node=1, max_devices=1)
    )
    sizes = [*(row.cluster for row in choice.rows), "1 device"]
    assert len(sizes) > 1
    for size, warning in zip(sizes, [*choice.warnings, *fit.warnings], strict=True):
        assert warning.startswith(f"on {size}: The server could not store this plan")


def test_it_says_so_if_the_store_could_not_take_the_labels(start_server, tmp_path):
    ignore = functools.partial(signal.signal, signal.SIGXFSZ, signal.SIG_IGN)
    server = start_server(SqliteStore(tmp_path / "db").flag, preexec_fn=ignore)
    rows = server.stub.Choose(choose_request()).rows
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, -1))
    choice = server.stub.Choose(choose_request(plan={"graph": GRAPH.proto, "labels": {"a": "b"}}))
    assert choice.rows == rows
    for row, warning in zip(rows, choice.warnings, strict=True):
        assert warning.startswith(f"on {row.cluster}: The server could not store the labels")


def test_a_caller_learns_how_far_the_deadline_or_the_memory_is_from_enough(client):
    with pytest.warns(UserWarning, match="no offer meets the deadline of 1 s: the fastest found"):
        assert client.choose(GRAPH, [{"cluster": "h100-80gb:6x2", "price": 1}], 10**6, 1) == []
    with pytest.raises(meshplan.Infeasible) as refusal:
        client.choose(GRAPH, OFFERS, 1, memory_budget=1)
    assert client.choose(GRAPH, OFFERS, 1, memory_budget=refusal.value.min_memory_budget)


def choose_request(**fields):
    defaults = {"plan": {"graph": GRAPH.proto}, "offers": OFFERS, "steps": 10}
    return planner_pb2.ChooseRequest(**defaults | fields)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"steps": 0}, "steps is 0"),
        ({"deadline": float("nan")}, "deadline is nan"),
        ({"offers": []}, "offers is empty"),
        ({"offers": OFFERS * 9}, "the size of offers is 18"),
        ({"offers": [OFFERS[0], {"cluster": "cpu:1x1"}]}, "offers[1]: price is 0"),
        ({"offers": [{"cluster": "cpu:2000x1", "price": 1}]}, "the number of nodes is 2000"),
        ({"offers": [{"cluster": "cpu:1x1+cpu:1x2", "price": 1}]}, "an offer of each kind"),
        ({"plan": {"graph": GRAPH.proto, "mesh": [2]}}, "no cluster, mesh"),
        ({"plan": {}}, "graph is missing"),
    ],
)
def test_bad_input_is_named(server, fields, words):
    error = failure(server.stub.Choose, choose_request(**fields))
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT and words in error.details()


def test_its_operation_outlasts_the_server(start_server, store):
    first = start_server(store.flag, "--lease=1s")
    name = first.stub.StartChoose(choose_request()).name
    first.process.kill()
    second, response = start_server(store.flag, "--lease=1s"), planner_pb2.ChooseResponse()
    assert second.wait(name).response.Unpack(response)
    assert response.rows and response == second.stub.Choose(choose_request())


def test_the_command_prints_a_table_and_draws_a_plot(server, tmp_path, capsys):
    GRAPH.save(graph := tmp_path / "graph.pb")
    line = ["choose", str(graph), "--steps=100", "--offer=h100-80gb:2x2=2.5"]
    line += ["--server", server.address]
    assert main([*line, "--json"]) == 0
    cheapest = json.loads(capsys.readouterr().out)[0]
    assert main([*line, "--plot", str(tmp_path / "cost.html")]) == 0
    for shown in (capsys.readouterr().out, (tmp_path / "cost.html").read_text()):
        assert cheapest["cluster"] in shown and cheapest["plan_id"][:12] in shown
