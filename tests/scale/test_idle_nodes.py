"""A plan that leaves nodes idle trains on its own ranks, and also on all of its cluster's."""

import pytest
import torch

import meshplan
from meshplan._verify.ranks import on_gloo
from tests import language_models
from tests.job.tagger import Tagger, capture, collate, rows
from tests.marks import mostly_full

LAYOUTS = {"one": {}, "sharded": {"fsdp": 2}, "pipeline": {"pp": 2, "micro_batch": 4}}
LAYOUTS |= {"two_axes": {"fsdp": 2, "cp": 2}}


def train(plan, folder):
    plain, planned = Tagger(), meshplan.apply(Tagger(), plan)
    optimizers = [torch.optim.AdamW(each.parameters(), 0.1) for each in (plain, planned)]
    data = rows(13)
    for start, batch in zip((0, 8), planned.loader(data, collate), strict=True):
        expected = plain(**collate(data[start : start + 8]))
        expected["loss"].backward()
        torch.testing.assert_close(planned.step_local(**batch), expected["loss"])
        torch.testing.assert_close(planned.outputs["first"], expected["first"])
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        torch.testing.assert_close(planned.clip_grad_norm_(0.1), norm)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        planned.save(folder, optimizers[1])
        planned.load(folder, optimizers[1])
    torch.testing.assert_close(
        planned.full_state_dict(), dict(plain.state_dict()), atol=1e-4, rtol=0
    )
    return sum(x.numel() for x in planned.parameters())


@pytest.mark.parametrize("name", mostly_full(LAYOUTS, "sharded"))
def test_idle_ranks_follow_the_job(client, tmp_path, name):
    layout = LAYOUTS[name]
    used = layout.get("fsdp", 1) * layout.get("pp", 1) * layout.get("cp", 1)
    graph = capture(Tagger(), outputs=["first"], evaluation=False)
    plan = client.estimate(graph, f"cpu:{used}x1", layout, advise=False)
    plan.proto.cluster.nodes += 1
    held = on_gloo(used + 1, train, plan, tmp_path)
    assert all(held[:-1]) and held[-1] == 0


def test_a_prime_number_of_nodes_is_no_slower_than_fewer(client):
    graph = client.put_graph(language_models.capture("llama3-8b", 64, 4096, 2))
    plans = [client.plan(graph, f"h100-80gb:{nodes}x8") for nodes in (64, 67)]
    assert plans[1].step_seconds <= 1.02 * plans[0].step_seconds
    assert any("of the 536 devices" in warning for warning in plans[1].warnings)


@pytest.mark.parametrize("options", [{}, {"precision": "fp8", "compile": True}])
def test_no_layout_is_faster_than_the_bound_over_all(client, options):
    graph, cluster = language_models.capture("llama3-8b", 64, 4096, 4), "h100-80gb:2x8"
    plan = client.plan(graph, cluster, **options)
    bound = plan.proto.least_step_seconds
    assert 0.7 * plan.step_seconds < bound < plan.step_seconds
    for layout in {"dp": 16}, {"fsdp": 2, "tp": 8}, {"cp": 8, "pp": 2, "micro_batch": 1}:
        assert bound < client.estimate(graph, cluster, layout, advise=False, **options).step_seconds
