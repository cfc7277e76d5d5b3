"""A compiled plan against the same model in a loop that is tuned by hand."""

import pytest
import torch
from torch.nn import functional as F

from tests.cuda import steps
from tests.cuda.jobs import FASTEST, JOBS, MIXED
from tests.cuda.processes import in_new_process

JOB = JOBS["llama-1b-compiled"]
CHUNKS = 8


def by_hand(micro_batches):
    """Autocast, compiled layers, a compiled loss in chunks, and fused AdamW."""
    with torch.device("cuda"):
        model, batch = JOB.case.build().float().model, JOB.case.example()
    for layer in model.model.layers:
        layer.compile()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    @torch.compile
    def chunk_loss(hidden, labels):
        return F.cross_entropy(model.lm_head(hidden).float(), labels, reduction="sum")

    def micro_batch(tokens, labels):
        with torch.autocast("cuda", torch.bfloat16):
            hidden = model.model(tokens, use_cache=False).last_hidden_state.flatten(0, 1)
        cut = hidden.detach().requires_grad_()
        for part, own in zip(cut.chunk(CHUNKS), labels.flatten().chunk(CHUNKS), strict=True):
            with torch.autocast("cuda", torch.bfloat16):
                loss = chunk_loss(part, own) / batch["labels"].numel()
            loss.backward()
        hidden.backward(cut.grad)

    for _ in range(steps.STEPS):
        torch.cuda.reset_peak_memory_stats()
        before = steps.null_gpu_count("launches")
        for part in zip(*(x.chunk(micro_batches) for x in batch.values()), strict=True):
            micro_batch(*part)
        optimizer.step()
        optimizer.zero_grad()
    return steps.null_gpu_count("launches") - before, torch.cuda.max_memory_allocated()


@pytest.mark.full
def test_a_compiled_plan_launches_no_more(client, null_gpu, tmp_path):
    plan = JOB.plan(client)
    plan.save(path := tmp_path / "plan.pb")
    found = in_new_process(steps.train_saved, JOB, path)
    launches, peak_bytes = in_new_process(by_hand, plan.proto.micro_batches)
    print(f"planned {found['launches']}, {found['peak_bytes']}; by hand {launches}, {peak_bytes}")
    assert found["launches"] <= launches


def test_it_is_predicted_no_slower(client):
    graph, layout = JOB.capture(), {"micro_batch": 8, "chunked_loss": True}
    plan = client.plan(graph, **JOB.request)
    loop = client.estimate(graph, JOB.request["cluster"], layout, advise=False, **FASTEST, **MIXED)
    print(plan.step_seconds, loop.step_seconds)
    assert plan.peak_bytes <= 44.6 * 2**30 and plan.step_seconds <= loop.step_seconds
