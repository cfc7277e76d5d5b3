"""Reported runs refine a tenant's predictions for a cluster, and bad ones do no harm."""

import threading

import pytest
import torch
from torch import nn

import meshplan
from meshplan._runtime import run_report
from meshplan.v1 import cluster_pb2
from tests.examples import plan_request
from tests.servers import wait_for

GRAPH = meshplan.Graph(plan_request().graph)
ANN, BOB = "ann-0123456789abcdef", "bob-0123456789abcdef"


@pytest.fixture
def client(start_server):
    with meshplan.Client(start_server().address) as connected:
        yield connected


def report(client, plan, *ratios, **more):
    for index, ratio in enumerate(ratios):
        client.report_run(
            plan.id, f"{ratio} {index}", step_seconds=ratio * plan.step_seconds, **more
        )


def test_runs_refine_other_plans_of_that_tenant_on_that_kind_of_node(start_server, store, tmp_path):
    (tmp_path / "tokens").write_text(f"ann {ANN}\nbob {BOB}\n")
    address = start_server(store.flag, f"--tokens={tmp_path / 'tokens'}").address
    ann, bob = (
        meshplan.Client(address, credentials=meshplan.Credentials(token=x)) for x in (ANN, BOB)
    )
    with ann, bob:
        ran, other = (ann.plan(GRAPH, x) for x in ("h100-80gb:1x2", "h100-80gb:2x4"))
        report(ann, ran, 1.95, 2, 2.05, peak_bytes=1)
        refined = ann.plan(GRAPH, "h100-80gb:2x4")
        assert refined.step_seconds == pytest.approx(2 * other.step_seconds, rel=0.03)
        assert (refined.peak_bytes, refined.proto.cluster) == (
            other.peak_bytes,
            other.proto.cluster,
        )
        assert "refined by 3 reported runs" in str(refined)
        assert ann.get_plan(other.id) == other
        assert not bob.plan(GRAPH, "h100-80gb:2x4").proto.HasField("refinement")
        assert not ann.plan(GRAPH, "a100-80gb:2x4").proto.HasField("refinement")

        report(ann, refined, 1, 1, 1, 1)  # Runs that bear the refinement out leave it as it is.
        again = ann.plan(GRAPH, refined.proto.cluster)
        assert again.step_seconds == pytest.approx(refined.step_seconds, rel=0.025)


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [((2, 2), 1), ((1e6, 1e6, 1e-6, 50), 1), ((0.2, 1, 5), 1), ((1.5, 9, 1.5, 0.2, 1.5), 1.5)],
)
def test_few_absurd_or_stray_runs_change_nothing(client, ratios, expected):
    plan = client.plan(GRAPH, "cpu:1x1")
    report(client, plan, *ratios)
    seconds = client.plan(GRAPH, "cpu:1x1").step_seconds
    assert seconds == pytest.approx(expected * plan.step_seconds, rel=0.011)


def test_slow_links_are_told_from_slow_devices(client):
    links = {"bytes_per_second": 2e9}
    clusters = [
        cluster_pb2.Cluster(preset="a100-80gb", nodes=n, devices_per_node=1, inter_node=links)
        for n in (1, 2, 4, 8)
    ]
    plans = [client.estimate(GRAPH, x, {"dp": x.nodes}, advise=False) for x in clusters]
    for plan in plans:
        kinds = plan.proto.step_by_kind
        traffic = (kinds.parameter_traffic_seconds + kinds.collective_seconds) / plan.step_seconds
        report(client, plan, *[1 + 0.5 * traffic] * 3)
    found = client.plan(GRAPH, clusters[1]).proto.refinement
    assert (found.device_scale, found.link_scale) == pytest.approx((1, 1.5), rel=0.07)


def test_a_job_reports_its_own_run_once(start_server, monkeypatch):
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x).square().mean()

    with pytest.raises(meshplan.InvalidRequest, match="MESHPLAN_SERVER"):
        meshplan.parallelize(Model(4, 4), (torch.ones(2, 4),), report_run=True)
    monkeypatch.setenv("MESHPLAN_SERVER", start_server().address)
    batch, threads = torch.ones(2, 4), set(threading.enumerate())
    planned = meshplan.parallelize(Model(4, 4), (batch,), report_run=True, plan_ahead=["cpu:2x1"])
    for _ in range(3 * (run_report.WARM_UP_STEPS + run_report.TIMED_STEPS)):
        planned.step(batch)
    for thread in set(threading.enumerate()) - threads:
        thread.join(0 if thread.daemon else 60)
    with meshplan.Client() as client:
        [run] = client.plan_info(planned.plan.id).runs
        assert run.step_seconds > 0
        wait_for(lambda: any(x.plan.cluster.nodes == 2 for x in client.list_plans()))
