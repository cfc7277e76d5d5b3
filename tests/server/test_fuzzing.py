"""Damaged input ends in an answer or in a named error."""

import collections
import gzip
import random
import re
import subprocess

import pytest
from grpc import StatusCode

import meshplan
from meshplan.v1 import graph_pb2, planner_pb2
from tests import zoo
from tests.examples import EXAMPLES, analyze_request, plan_request

EXTREMES = [0, 1, -1, 2, 3, -7, 2**31, 2**40, 2**63 - 1, -(2**63)]


def seeds(cluster):
    """For each of fuzz.cc's targets."""
    pins = [{"pattern": "up.*", "placement": "S01R"}, {"pattern": "*", "input": "S0R", "keep": 2}]
    rich = plan_request(mesh=[2, 2], pins=pins, labels={"a": "b"}, host_memory="1 GB", time_limit=2)
    rule = {
        "outputs": [{"dtype": "bfloat16", "shape": [4]}],
        "saved_operands": [0],
        "sharding": "a->a",
    }
    args = [{"value": "x"}, {"list": {"items": [{"integer": 1}, {"real": 0.5}]}}, {"text": "t"}]
    rich.graph.nodes.add(name="own", op="my.op", args=args, rule=rule, autocast="float16")
    custom = plan_request()
    custom.custom_cluster.CopyFrom(cluster)
    fit = planner_pb2.FitRequest(
        graph=custom.graph, device="cpu", devices_per_node=2, max_devices=6
    )
    problem = (EXAMPLES / "strategies.json").read_bytes()
    return [
        [request.SerializeToString() for request in (plan_request(), rich, custom)],
        [analyze_request().SerializeToString()],
        [b"72GiB", b" 1.5e3 MB"],
        [b"h100-80gb:8x8", b"cpu"],
        [b"# Teams\r\nann 0123456789abcdef\nbob\t0123456789abcdeg # Old"],
        [b"... k, n k -> ... n", b"a _ k, n k -> a _ n"],
        [
            b"12 3 1 2 3 4 2 4 6 0 4 1 1 1 1 4 0 6 6 6 3 0 1 0 4 1 1 1 1",
            b"9 0 1 .5e1 1 2 1 0 0 1 1",
        ],
        [fit.SerializeToString()],
        [problem, gzip.compress(problem, mtime=0), problem.decode().encode("utf-16")],
    ]


@pytest.mark.parametrize("runs", [50_000, pytest.param(1_000_000, marks=pytest.mark.full)])
def test_libfuzzer_finds_no_fault(client, tmp_path, runs):
    cluster = client.plan(meshplan.Graph(plan_request().graph), "h100-80gb:1x4").proto.cluster
    for target, inputs in enumerate(seeds(cluster)):
        for number, data in enumerate(inputs):
            (tmp_path / f"{target}-{number}").write_bytes(bytes([target]) + data)
    flags = ["-seed=1", f"-runs={runs}", "-keep_seed=1", "-timeout=20", "-rss_limit_mb=0"]
    command = ["meshplan-fuzz", *flags, f"-artifact_prefix={tmp_path}/", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-4000:]
    assert int(re.search(r"DONE.* ft: (\d+)", done.stderr)[1]) > 50


def leaves(args):
    for arg in args:
        yield from leaves(arg.list.items) if arg.HasField("list") else [arg]


def mutate(graph, generator):
    """One change that mostly passes the front end's validation."""
    index = generator.randrange(1, len(graph.nodes))
    node, other = graph.nodes[index], generator.choice(graph.nodes[:index])
    args, tensor = list(leaves(node.args)), generator.choice(graph.inputs).type
    numbers = [arg for each in graph.nodes for arg in leaves(each.args) if arg.HasField("integer")]
    match generator.randrange(8):
        case 0:
            node.op, node.overload = other.op, other.overload
        case 1 if args:
            generator.choice(args).value = generator.choice(other.outputs or [other.name])
        case 2 if args and other.args:
            arg = generator.choice(args)
            name = arg.name
            arg.CopyFrom(generator.choice(other.args))
            arg.name = name
        case 3 if tensor.shape:
            del tensor.strides[:]
            tensor.shape[generator.randrange(len(tensor.shape))] = abs(
                generator.choice(EXTREMES[:8])
            )
        case 4:
            tensor.dtype = generator.choice(["bool", "int64", "float16", "float64"])
        case 5:
            node.no_grad = True
        case _:
            generator.choice(numbers).integer = generator.choice(EXTREMES)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("unet", 60),
        *(
            pytest.param(name, 300, marks=pytest.mark.full)
            for name in ("llama", "mixtral", "resnet50", "swin_t", "lstm", "unet")
        ),
    ],
)
def test_a_mutated_model_gets_an_answer_or_a_named_error(start_server, name, count):
    server, generator = start_server(), random.Random(name)
    whole, codes = meshplan.capture(*zoo.build(name, "meta")).proto, collections.Counter()
    for number in range(count):
        graph = graph_pb2.Graph.FromString(whole.SerializeToString())
        mutate(graph, generator)
        if number % 4:
            request = planner_pb2.AnalyzeRequest(
                graph=graph, device=generator.choice(["cpu", "h100-80gb"])
            )
            call = server.stub.Analyze.future(request)
        else:
            request = planner_pb2.PlanRequest(graph=graph, cluster="h100-80gb:1x2", time_limit=5)
            call = server.stub.Plan.future(request)
        codes[call.code()] += 1
        named = {
            StatusCode.OK: "",
            StatusCode.INVALID_ARGUMENT: "node|input|output|loss|backward|overflow|bytes",
            StatusCode.FAILED_PRECONDITION: "no plan fits",
            StatusCode.DEADLINE_EXCEEDED: "time_limit|was stopped",
            StatusCode.RESOURCE_EXHAUSTED: "memory limit",
            StatusCode.INTERNAL: "SIG.* at node",
        }
        assert re.search(named[call.code()], call.details() or ""), (number, call.details())
    print(name, {code.name: times for code, times in codes.items()})
    assert codes[StatusCode.OK] and codes[StatusCode.INVALID_ARGUMENT]
    assert server.stop() == 0
