"""What a plan says about its speed: throughput, the host's time, and what was not measured."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import meshplan
from meshplan.v1.cluster_pb2 import Cluster
from tests import language_models
from tests.zoo import CrossEntropy

ROWS, TOKENS = 16, 2048


@pytest.fixture(scope="module")
def llama():
    return language_models.capture("llama3-8b", ROWS, TOKENS, 4)


def h100s(count, **device):
    return Cluster(preset="h100-80gb", nodes=1, devices_per_node=count, device=device)


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_throughput_is_the_models_own_work_over_the_step(client, llama, recompute):
    layout = {"fsdp": 8, "micro_batch": 1, "recompute": recompute}
    plan = client.estimate(llama, "h100-80gb:1x8", layout, advise=False)
    assert plan.tokens_per_second == pytest.approx(ROWS * TOKENS / plan.step_seconds)
    # Six operations for a weight and a token. A token attends to half of its sequence.
    weights = 4 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) + 4096 * 128256
    per_token = 6 * weights + 4 * 12 * 4096 * TOKENS / 2
    assert plan.mfu == pytest.approx(per_token * plan.tokens_per_second / (8 * 989e12), rel=1e-3)
    assert f"{plan.mfu:.1%} MFU" in str(plan) and "tokens/s" in str(plan)


def test_a_model_of_images_has_an_mfu_and_no_tokens(client):
    with torch.device("meta"):
        layers = nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 10, 30), nn.Flatten()
        model = CrossEntropy(nn.Sequential(*layers)).bfloat16()
        batch = torch.empty(64, 3, 32, 32).bfloat16(), torch.zeros(64, dtype=torch.long)
    plan = client.plan(meshplan.capture(model, batch, evaluation=False), "l4-24gb:1x1")
    with FlopCounterMode(display=False) as counter:
        model(*batch).backward()
    assert plan.mfu == pytest.approx(counter.get_total_flops() / plan.step_seconds / 121e12)
    assert plan.tokens_per_second is None and "tokens/s" not in str(plan)


def test_the_device_waits_for_a_slow_host_only(client, llama):
    def estimate(seconds):
        cluster = h100s(8, host_call_seconds=seconds)
        return client.estimate(llama, cluster, {"fsdp": 8}, advise=False)

    fast, slow = estimate(1e-9), estimate(1e-3)
    assert fast.proto.step_by_kind.launch_seconds < 1e-4 * fast.step_seconds
    assert slow.proto.host_seconds == pytest.approx(1e6 * fast.proto.host_seconds)
    assert (
        slow.proto.host_seconds <= slow.step_seconds < slow.proto.host_seconds + fast.step_seconds
    )
    assert slow.proto.host_seconds > 5 * fast.step_seconds and "waits for the host" in str(slow)


class Residual(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024))

    def forward(self, x):
        return x + super().forward(x)


def test_a_slow_host_gets_a_plan_with_fewer_launches(client):
    """A fast host accumulates to save memory. For a slow one, it is better to recompute."""
    with torch.device("meta"):
        layers = [Residual() for _ in range(12)]
        model = CrossEntropy(nn.Sequential(*layers)).bfloat16()
        batch = torch.empty(2**17, 1024).bfloat16(), torch.zeros(2**17, dtype=torch.long)
    graph, options = meshplan.capture(model, batch, evaluation=False), {"memory_budget": "9GiB"}
    fast = client.plan(graph, h100s(1, host_call_seconds=1e-9), **options).proto
    slow = client.plan(graph, h100s(1, host_call_seconds=1e-3), **options).proto
    assert slow.launches < fast.launches
    assert slow.step_seconds < 1e6 * fast.host_seconds  # The other plan's time on this host.


def test_a_plan_says_how_much_is_outside_what_was_measured(client, llama):
    def share(preset):
        plan = client.estimate(llama, f"{preset}:1x8", {"fsdp": 8}, advise=False).proto
        outside = plan.step_by_origin.extrapolated_seconds
        assert f"Unmeasured   {outside / plan.step_seconds:.0%}" in str(meshplan.Plan(plan))
        return outside / plan.step_by_kind.compute_seconds

    assert 0 < share("h100-80gb") < 0.35
    assert share("mi300x-192gb") == pytest.approx(1, abs=0.01)


def test_a_cluster_file_sets_the_time_models_figures(client, llama, tmp_path):
    (path := tmp_path / "cluster.yaml").write_text(
        "nodes: 1\ndevices_per_node: 1\ndevice: {preset: a100-80gb, host_call: 30 us, "
        "tf32_flops: 100 TFLOP/s, tf32_matmul: yes, efficiency_table: h100-80gb}\n"
    )
    device = client.estimate(llama, path, {}, advise=False).proto.cluster.device
    assert device.host_call_seconds == pytest.approx(30e-6)
    assert (device.tf32_flop_per_second, device.tf32_matmul) == (100e12, True)
    assert device.efficiency_table == "h100-80gb"
