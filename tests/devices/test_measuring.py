"""Measuring on real workers: on the CPU, and on the toy accelerator over loopback."""

import contextlib
import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import meshplan
from meshplan.v1 import analysis_pb2
from tests import zoo
from tests.analysis import eager
from tests.marks import mostly_full
from tests.servers import Server, certify, wait_for

MEASURED = analysis_pb2.ORIGIN_MEASURED
GPU = "h100-80gb"  # What the toy passes for.
ROWS, WIDTH = 128, 64
SIZE = ROWS * WIDTH * 4
WORKSPACE = 1 << 20


class Stack(nn.Module):
    def __init__(self, activations):
        super().__init__()
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(WIDTH, WIDTH), each(), nn.SiLU()) for each in activations)
        )

    def forward(self, x):
        return self.blocks(x).sum()


def stack(activations=(nn.GELU, nn.Mish), rows=ROWS):
    with torch.device("meta"):
        return meshplan.capture(Stack(activations), (torch.empty(rows, WIDTH),))


def first(analysis, op):
    return next(node for node in analysis.nodes if node.op == f"aten.{op}")


@pytest.fixture
def start_toy():
    """Starts a worker whose accelerator has `planted`, as toy_accelerator.cc reads it."""
    program = Path(shutil.which("meshplan-worker"))
    with contextlib.ExitStack() as workers:

        def start(*flags, planted=""):
            toy = {"LD_PRELOAD": program.with_name("libtoy_accelerator.so"), "TOY_PLANTED": planted}
            worker = Server(f"--name={GPU}", *flags, program=program, env=os.environ | toy)
            return workers.enter_context(worker)

        yield start


@pytest.fixture
def connect(start_server):
    """Starts a server with the given flags, and returns a client of it."""
    with contextlib.ExitStack() as clients:
        yield lambda *flags: clients.enter_context(meshplan.Client(start_server(*flags).address))


@pytest.mark.parametrize("name", mostly_full(zoo.RUNNABLE, "llama", "unet"))
def test_the_cpu_measures_a_whole_model(connect, name):
    model, args, kwargs = zoo.build(name)
    analysis = connect().analyze(meshplan.capture(model, args, kwargs), "cpu", measure=True)
    assert not analysis.warnings
    assert all(node.origin == MEASURED and node.fwd_time > 0 for node in analysis.nodes)
    eager.assert_agrees(
        analysis.totals,
        eager.measure(model, args, kwargs, by_allocator=True),
        0.01 * (name == "mixtral"),
    )


def test_measured_workspace_completes_the_peak(connect):
    torch.manual_seed(0)
    model = zoo.CrossEntropy(nn.Sequential(nn.Conv2d(32, 32, 3), nn.Conv2d(32, 4, 3)))
    args = torch.randn(8, 32, 36, 36), torch.randint(4, (8, 32, 32))
    graph, client = meshplan.capture(model, args), connect()
    real = eager.measure(model, args, by_allocator=True).peak_bytes
    errors = [abs(client.analyze(graph, measure=m).totals.peak_bytes - real) for m in (False, True)]
    assert errors[1] <= min(errors[0], 0.02 * real)


def test_an_accelerators_events_and_statistics_reach_the_analysis(start_toy, connect):
    worker = start_toy(planted=f"aten::gelu {WORKSPACE} 2.5")
    client = connect("--remote_workers", worker.address)
    simulated, measured = (client.analyze(stack(), GPU, measure) for measure in (False, True))

    gelu = first(measured, "gelu")
    assert (gelu.origin, gelu.saved_size, gelu.fwd_workspace) == (MEASURED, SIZE, WORKSPACE)
    assert (gelu.fwd_time, gelu.bwd_time) == pytest.approx((2.5e-3, 1e-6))
    assert gelu.elementwise_cost.fwd.temp == WORKSPACE
    assert first(measured, "mish").fwd_workspace == 0
    assert measured.totals.saved_bytes == simulated.totals.saved_bytes
    assert measured.totals.peak_bytes > WORKSPACE > simulated.totals.peak_bytes
    assert "toy" in measured.proto.measured_on[0]
    assert not client.analyze(stack(), GPU).proto.measured_on


def recomputed_ops(plan):
    (stage,) = plan.proto.program.stages
    segments = (s for region in stage.regions for s in stage.segments[region.begin : region.end])
    return {node.op for s in segments for node in plan.proto.program.graphs[s.graph].nodes}


def test_a_planted_time_changes_the_plan_and_its_origin(start_toy, connect):
    graph = stack([nn.GELU, nn.Softplus, *[nn.Identity] * 4], rows=4096)

    def plan(client, **options):
        return client.plan(graph, f"{GPU}:1x1", optimizer="none", pins=pins, **options)

    pins = {f"blocks.{index}": {"keep": "all"} for index in (4, 5)}
    for slow, quick in (("gelu", "softplus"), ("softplus", "gelu")):
        client = connect("--remote_workers", start_toy(planted=f"aten::{slow} 0 50").address)
        unlimited = plan(client)
        assert unlimited.proto.step_by_origin.measured_seconds == 0
        assert "with no measurements" in str(unlimited)

        measured = plan(client, memory_budget=unlimited.peak_bytes - 1, measure=True)
        assert recomputed_ops(measured) & {"aten.gelu", "aten.softplus"} == {f"aten.{quick}"}
        assert measured.proto.step_by_origin.measured_seconds == pytest.approx(0.05, rel=0.01)
        assert "Measured on toy" in str(measured)


def test_a_planted_workspace_raises_the_promise(start_toy, connect):
    client = connect("--remote_workers", start_toy(planted=f"aten::gelu {WORKSPACE} 1").address)
    plan = functools.partial(client.plan, stack(), f"{GPU}:1x1", micro_batches=1)
    before = plan()
    client.analyze(stack(), GPU, measure=True)
    after = plan()
    assert after.id != before.id
    of_cublas = 2 * after.proto.cluster.device.blas_workspace_bytes
    assert after.proto.peak_by_kind.workspace_bytes == of_cublas + WORKSPACE
    with pytest.raises(meshplan.Infeasible) as raised:
        plan(memory_budget=before.peak_bytes)
    assert raised.value.min_memory_budget > WORKSPACE


def test_measurements_outlive_worker_and_server(start_toy, start_server, connect, tmp_path):
    worker = start_toy(planted="aten::gelu 0 2.5")
    server = start_server("--store", tmp_path / "db", "--remote_workers", worker.address)
    with meshplan.Client(server.address) as client:
        client.analyze(stack(), GPU, measure=True)
    worker.stop()
    server.stop()

    client = connect("--store", tmp_path / "db")
    another_model = stack([nn.GELU, nn.GELU, nn.Mish])
    assert first(client.analyze(another_model, GPU, measure=True), "gelu").fwd_time == 2.5e-3
    origins = client.plan(stack(rows=2 * ROWS), f"{GPU}:1x1").proto.step_by_origin
    assert origins.measured_seconds == 0 and origins.scaled_seconds > 2.5e-3
    assert not client.plan(stack(), "a100-80gb:1x1").proto.measured_on


def test_a_node_that_does_not_fit_stays_simulated_and_says_so(start_toy, connect):
    client = connect("--remote_workers", start_toy(planted=f"aten::gelu {2 << 30} 1").address)
    analysis = client.analyze(stack(), GPU, measure=True)
    (warning,) = analysis.warnings
    assert "aten.gelu is simulated" in warning and "out of memory" in warning
    assert [node.op for node in analysis.nodes if node.origin != MEASURED] == ["aten.gelu"]


def test_measuring_without_the_device_is_refused(client):
    with pytest.raises(RuntimeError, match=f"FAILED_PRECONDITION.*{GPU}.*one has .cpu"):
        client.analyze(stack(), GPU, measure=True)
    with pytest.raises(RuntimeError, match="FAILED_PRECONDITION"):
        client.plan(stack(), f"{GPU}:1x1", measure=True)


def can_measure(client, rows=ROWS):
    with contextlib.suppress(RuntimeError):
        return client.analyze(stack(rows=rows), GPU, measure=True)


def test_a_worker_may_come_and_go(start_toy, connect, tmp_path):
    address = f"unix:{tmp_path}/worker"
    (tmp_path / "stays").touch()  # A worker removes its socket's folder if that is then empty.
    client = connect("--remote_workers", address)
    for rows in (8, 16):
        assert not can_measure(client, rows)
        worker = start_toy(f"--listen={address}")
        wait_for(functools.partial(can_measure, client, rows))
        worker.stop()


def test_the_device_flag_overrides_the_accelerator(start_toy, connect):
    client = connect("--remote_workers", start_toy("--device=cpu").address)
    assert "toy" not in client.analyze(stack(), GPU, measure=True).proto.measured_on[0]


@pytest.mark.parametrize(
    ("flag", "words"),
    [("--device=cuda", "cuda"), ("--device=abacus", "abacus"), ("--tls_cert=x", "TLS")],
)
def test_a_worker_that_cannot_start_says_why(flag, words):
    command = ["meshplan-worker", "--listen=127.0.0.1:0", flag]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert words in done.stderr


def test_with_tls_a_worker_answers_only_a_certified_front_end(start_toy, connect, tmp_path):
    worker, front, stranger = (certify(tmp_path, name) for name in ("worker", "front", "stranger"))

    def flags(prefix, own, trusted):
        files = {"cert": own[0], "key": own[1], "ca": trusted[0]}
        return [f"--{prefix}tls_{role}={path}" for role, path in files.items()]

    remote = f"--remote_workers={start_toy(*flags('', worker, front)).address}"
    assert can_measure(connect(remote, *flags("worker_", front, worker)))
    assert not can_measure(connect(remote, *flags("worker_", stranger, worker)))
    assert not can_measure(connect(remote, *flags("worker_", front, stranger)))
    assert not can_measure(connect(remote))
