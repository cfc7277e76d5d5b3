"""Bad requests get an error that names the cause, and the server keeps serving."""

import random
import re
import signal

import grpc
import pytest
from google.protobuf import wrappers_pb2
from google.rpc import error_details_pb2

import meshplan
from meshplan.v1 import graph_pb2, planner_pb2
from tests.examples import analyze_request, plan_request
from tests.servers import detail, failure, resident_bytes, schedule, wait_for

INVALID = grpc.StatusCode.INVALID_ARGUMENT


def add_ones(graph, size):
    sizes = {"list": {"items": [{"integer": size}]}}
    graph.nodes.insert(0, graph_pb2.Node(name="filler", op="aten.ones", args=[sizes]))


# What is wrong, how to make it so, and what the message must say.
GRAPH_FAULTS = {
    "cycle": (lambda g: setattr(g.nodes[0].args[0], "value", "logits"), '"hidden"', "cycle"),
    "dangling": (lambda g: setattr(g.nodes[1].args[0], "value", "nil"), '"active"', '"nil"'),
    "order": (lambda g: g.nodes.reverse(), '"loss"', "comes later"),
    "unknown op": (lambda g: setattr(g.nodes[1], "op", "aten.nil"), '"active"', "aten.nil"),
    "negative input": (lambda g: g.inputs[0].type.shape.append(-3), '"x"', "-3"),
    "negative argument": (lambda g: add_ones(g, -3), '"filler"', "-3"),
    "overflow": (lambda g: g.inputs[0].type.shape.append(2**62), '"x"', "overflow"),
    "mismatch": (lambda g: g.inputs[0].type.shape.append(3), '"hidden"'),
    "dtype": (lambda g: setattr(g.inputs[0].type, "dtype", "fp32"), '"x"', '"fp32"'),
    "kind": (lambda g: setattr(g.inputs[0], "kind", 9), '"x"', "kind"),
    "autocast": (lambda g: setattr(g.nodes[1], "autocast", "on"), '"active"', "autocast"),
    "layout": (lambda g: g.nodes[1].args.add(layout="sparse_coo"), '"active"', "sparse_coo"),
    "format": (lambda g: g.nodes[1].args.add(memory_format="c"), '"active"', "memory_format"),
    "collective": (lambda g: g.nodes[1].collective.SetInParent(), '"active"', "collective"),
    "seeding": (lambda g: g.nodes[1].seeding.SetInParent(), '"active"', "seeding"),
    "version": (lambda g: setattr(g, "format_version", 5), "format_version is 5"),
    "old torch": (lambda g: setattr(g, "torch_version", "2.9.1"), '"2.9.1"', "2.10 to 2.16"),
    "new torch": (lambda g: setattr(g, "torch_version", "2.17.0a0"), "torch_version", "2.17.0a0"),
    "odd torch": (lambda g: setattr(g, "torch_version", "2.130"), "torch_version", "2.130"),
    "long name": (lambda g: setattr(g.nodes[3], "name", "é" * 9999), "19998", "1024"),
}


@pytest.mark.parametrize("fault", GRAPH_FAULTS)
def test_a_bad_graph_is_refused_by_name(server, fault):
    spoil, *words = GRAPH_FAULTS[fault]
    workers = server.workers()
    for call, request in (
        (server.stub.Analyze, analyze_request()),
        (server.stub.Plan, plan_request()),
    ):
        spoil(request.graph)
        error = failure(call, request)
        assert error.code() == INVALID
        assert all(word in error.details() for word in words), error.details()
    fresh = analyze_request()
    fresh.graph.nodes[0].module_path = fault
    assert not server.stub.Analyze(fresh).from_store
    assert server.workers() == workers


@pytest.mark.parametrize("version", ["2.10.0", "2.11.1+cu129", "2.12", "2.16.0a0+git0a1b2c3"])
def test_a_graph_from_a_supported_pytorch_is_accepted(server, version):
    request = analyze_request(graph={"torch_version": version})
    assert server.stub.Analyze(request).analysis == server.stub.Analyze(analyze_request()).analysis


def resident(**fields):
    """Options for a job on four devices, with these changes to where it keeps one weight."""
    weight = {"name": "up.weight", "placement": [{}], "meshes": [0], "dtype": "float32"}
    return {"mesh": [4], "residence": {"parameters": [weight | fields]}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"cluster": "h100:1x4"}, ["cluster", "h100-80gb"]),
        ({"cluster": "cpu:2048x1024"}, ["2097152", "1048576"]),
        ({"custom_cluster": {"device": {"type": "tpu"}}}, ["cluster.device.type", "tpu"]),
        ({"cluster": "cpu:1x2", "mesh": [2, 2]}, ["mesh", "4", "2"]),
        ({"cluster": "cpu:1x16", "mesh": [2, 2, 2, 2]}, ["mesh", "4", "3"]),
        ({"cluster": "cpu:1x4", "mesh": [1, 1, 1, 1, 1, 1, 4]}, ["mesh", "7", "6"]),
        ({"memory_budget": "plenty"}, ["memory_budget", "plenty"]),
        ({"memory_budget_bytes": -1}, ["memory_budget"]),
        ({"optimizer": "lion"}, ["optimizer", "lion", "adamw"]),
        ({"micro_batches": -2}, ["micro_batches is -2"]),
        ({"precision": "fp4"}, ["precision", "fp4", "bf16-mixed"]),
        ({"custom_precision": {"compute_dtype": "int8"}}, ["precision.compute_dtype", "int8"]),
        ({"target": "jax"}, ["target", "jax", "torchtitan"]),
        ({"layout": {"zero": 4}}, ["layout.zero is 4"]),
        ({"layout": {"recompute": "some"}}, ["layout.recompute", "selective_op"]),
        ({"time_limit": float("nan")}, ["time_limit"]),
        ({"time_limit": 3601}, ["time_limit", "3600"]),
        ({"pins": [{"pattern": "*", "keep": 9}]}, ["keep"]),
        ({"pins": [{"pattern": "nil", "storage": "STORAGE_SHARDED"}]}, ["nil"]),
        ({"view": 9}, ["view"]),
        ({"residence": {}}, ["residence needs mesh"]),
        ({"mesh": [4], "residence": {"meshes": -1}}, ["residence", "-1 meshes"]),
        ({"mesh": [1], "residence": {"meshes": 4}}, ["residence", "too few layers"]),
        (resident(placement=[]), ["up.weight", "each mesh axis"]),
        (resident(placement=[{"split": {"dim": 2, "blocks": 1}}]), ["up.weight", "its shape"]),
        (resident(shard_axes=[1]), ["up.weight", "shard_axes"]),
        (resident(shard_axes=[0], replicate_axes=[0]), ["up.weight", "axis 0 is used twice"]),
        (resident(meshes=[1]), ["up.weight", "meshes"]),
        (resident(dtype="float7"), ["up.weight", "float7"]),
        (resident(stored_bytes=-1), ["up.weight", "stored_bytes"]),
    ],
)
def test_a_bad_option_is_refused_by_name(server, fields, words):
    error = failure(server.stub.Plan, plan_request(**fields))
    assert error.code() == INVALID
    assert all(word in error.details() for word in words), error.details()


@pytest.mark.parametrize("dim", [0, 1])
def test_a_resident_parameter_stays_where_it_is(server, dim):
    request = plan_request(
        view="PLAN_VIEW_FULL", **resident(placement=[{"split": {"dim": dim, "blocks": 1}}])
    )
    placements = {
        x.input.name: x.placement for x in server.stub.Plan(request).plan.program.parameters
    }
    assert placements["up.weight"] == request.residence.parameters[0].placement


def test_a_resident_parameter_counts_with_its_optimizer_state_though_the_graph_lacks_it(server):
    def peak(**fields):
        request = plan_request(memory_budget="8GiB", **resident(name="idle", **fields))
        return server.stub.Plan(request).plan.peak_bytes

    assert peak(stored_bytes=1 << 20) == peak() + (1 << 20)
    assert peak(stored_bytes=1 << 20, was_trained=True) == peak() + (3 << 20)


def test_missing_fields_are_named(server):
    assert "graph is missing" in failure(server.stub.Plan, planner_pb2.PlanRequest()).details()
    request = planner_pb2.PlanRequest(graph=plan_request().graph)
    assert "cluster is missing" in failure(server.stub.Plan, request).details()
    assert "id is missing" in failure(server.stub.GetPlan, planner_pb2.GetPlanRequest()).details()


def test_damaged_bytes_get_an_answer_or_a_refusal(server):
    call = server.channel.unary_unary("/meshplan.v1.Planner/Analyze")
    generator, whole = random.Random(0), analyze_request().SerializeToString()
    codes = set()
    for _ in range(300):
        data = bytearray(whole)
        data[generator.randrange(len(data))] = generator.randrange(256)
        codes.add(call.future(bytes(data[: generator.choice([None, None, 99])])).code())
    assert codes == {grpc.StatusCode.OK, INVALID}


def test_an_impossible_budget_gets_the_smallest_that_fits(server):
    def smallest(budget):
        error = failure(server.stub.Plan, plan_request(memory_budget_bytes=budget))
        assert error.code() == grpc.StatusCode.FAILED_PRECONDITION
        least = detail(error, planner_pb2.Infeasible).min_memory_budget
        assert str(least) in error.details()
        return least

    budget = smallest(1000)
    assert smallest(budget - 1) == budget
    assert server.stub.Plan(plan_request(memory_budget_bytes=budget)).plan.peak_bytes <= budget


def test_limits_are_flags(start_server):
    server = start_server("--max_nodes=4", "--max_request_size=4kB", "--max_response_size=100")
    request = analyze_request()
    too_large = grpc.StatusCode.RESOURCE_EXHAUSTED
    assert failure(server.stub.Analyze, request).code() == too_large
    request.graph.nodes.add()
    error = failure(server.stub.Analyze, request)
    assert error.details() == "the size of graph.nodes is 5, but the limit is 4"
    request.graph.torch_version = "2" * 4000
    assert failure(server.stub.Analyze, request).code() == too_large


@pytest.mark.full
def test_both_clients_take_responses_of_up_to_256_mib(start_mocked, mock):
    server, limit = start_mocked("--max_response_size=1GiB"), 256 << 20
    with meshplan.Client(server.address) as client:
        graph = client.put_graph(meshplan.Graph(plan_request().graph))
        mock.set("warning", str(limit))
        with pytest.raises(RuntimeError, match=f"RESOURCE_EXHAUSTED.*{limit}"):
            client.plan(graph, "cpu:1x1")
        scheduler = schedule("example_scheduler", graph, ["cpu:1x1"], server=server.address)
        assert re.search(f"RESOURCE_EXHAUSTED.*{limit}", scheduler.communicate()[0])

        mock.set("warning", str(limit - (1 << 20)))
        assert client.plan(graph, "cpu:1x2").warnings
        scheduler = schedule("example_scheduler", graph, ["cpu:1x2"], server=server.address)
        assert "run plan" in scheduler.communicate()[0]


def test_a_backlog_of_large_requests_is_bounded_and_delays_no_small_one(start_mocked, postgres):
    server = start_mocked(postgres.new_store().flag, "--max_backlog_size=1MB")
    large = plan_request()
    for index in range(300):
        large.graph.nodes.add(name=f"{index:01000}", op="aten.relu", args=[{"value": "x"}])
    postgres.send(signal.SIGSTOP)  # So that the requests which have been read hold their threads.
    try:
        calls = [server.stub.Plan.future(large) for _ in range(16)]
        refused = wait_for(lambda: [call for call in calls if call.done()])
        small = failure(server.stub.Plan, planner_pb2.PlanRequest())
    finally:
        postgres.send(signal.SIGCONT)
    for call in refused:
        assert call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert "wait to be read" in call.details() and detail(call, error_details_pb2.RetryInfo)
    assert small.code() == INVALID
    assert [call.code() for call in calls].count(grpc.StatusCode.OK) >= 4
    assert server.stub.Plan(large).from_store


def nested(depth):
    return {"list": {"items": [nested(depth - 1)]}} if depth else {"integer": 1}


# How to pass each default limit, and what the message must say.
PAST_LIMITS = {
    "nodes": (
        lambda g: g.MergeFromString(field(g, "nodes") * 500_000),
        "graph.nodes is 500004",
        "500000",
    ),
    "inputs": (
        lambda g: g.MergeFromString(field(g, "inputs") * 100_000),
        "inputs is 100004",
        "100000",
    ),
    "nesting": (lambda g: g.nodes[1].args.add(**nested(5)), "5", "limit is 4"),
    "list": (lambda g: g.nodes[1].args.add(list={"items": [{}] * 65_537}), "65537", "65536"),
    "rank": (lambda g: g.inputs[0].type.shape.extend([1] * 15), "17", "16"),
}


def field(message, name, inner=b""):
    """The bytes of a field that holds a message."""
    tag = message.DESCRIPTOR.fields_by_name[name].number << 3 | 2
    return (
        bytes([tag])
        + wrappers_pb2.UInt64Value(value=len(inner)).SerializeToString()[1:].ljust(1, b"\0")
        + inner
    )


@pytest.mark.parametrize("limit", PAST_LIMITS)
def test_a_graph_past_a_limit_is_refused_with_value_and_limit(server, limit):
    spoil, *words = PAST_LIMITS[limit]
    spoil((request := analyze_request()).graph)
    error = failure(server.stub.Analyze, request)
    assert error.code() == INVALID
    assert all(word in error.details() for word in words), error.details()


@pytest.mark.unsanitized
def test_millions_of_empty_parts_are_refused_before_they_take_memory(start_mocked):
    server = start_mocked()
    graph, request = graph_pb2.Graph, planner_pb2.AnalyzeRequest
    data = field(
        request, "graph", field(graph, "nodes", field(graph_pb2.Node, "args") * 17_000_000)
    )
    before = resident_bytes(server.process.pid, "VmHWM")
    error = failure(server.channel.unary_unary("/meshplan.v1.Planner/Analyze"), data)
    assert "number of fields in the request is 17000002" in error.details()
    assert resident_bytes(server.process.pid, "VmHWM") - before < 25 * len(data)
