"""A job from a Hugging Face folder, over a change of cluster, to another folder."""

import pytest
import torch
import transformers as hf
from safetensors import safe_open
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import meshplan
from meshplan._verify import ranks
from tests.job import models
from tests.marks import mostly_full

DATA = models.ragged(4 * models.ROWS + 1)  # The last batch has one row.
MAX_NORM = 0.05


def optimizer_for(model, **options):
    groups = [
        {"params": [x for x in model.parameters() if x.ndim > 1]},
        {"params": [x for x in model.parameters() if x.ndim == 1], "weight_decay": 0},
    ]
    # With its default `eps`, AdamW turns rounding in a gradient that is 0 into a full step.
    optimizer = torch.optim.AdamW(groups, lr=1e-2, eps=1e-5, **options)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def train(name, plan, folder, stop, options):
    planned = meshplan.apply(models.build(name), plan, weights=folder / "source")
    start = planned.full_state_dict()
    optimizer, scheduler = optimizer_for(planned, **options)
    done = planned.load(folder / "checkpoint", optimizer, missing_ok=True, scheduler=scheduler)
    log = []
    for step, batch in enumerate(planned.loader(DATA, models.collate, start=done), done + 1):
        log += [float(planned.step_local(**batch)), float(planned.clip_grad_norm_(MAX_NORM))]
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        planned.save(folder / "checkpoint", optimizer, step, scheduler=scheduler)
        if step == stop:
            break
    planned.save_pretrained(folder / "final")
    return start, log, planned.full_state_dict()


def train_plainly(model):
    optimizer, scheduler = optimizer_for(model.train())
    log = []
    for first in range(0, len(DATA), models.ROWS):
        loss = model(**models.collate(DATA[first : first + models.ROWS])).loss
        loss.backward()
        log += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item()]
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return log


def keys(folder):
    return set(safe_open(folder / "model.safetensors", "pt").keys())


def check_job(name, plans, folder, **options):
    """`plans` are two pairs of a world size and a plan. The second takes over after three steps."""
    source = models.base(name)
    source.save_pretrained(folder / "source")
    (first, early), (second, late) = plans
    start, log, _ = ranks.on_gloo(first, train, name, early, folder, 3, options)[-1]
    ends = ranks.on_gloo(second, train, name, late, folder, None, options)

    plain = models.adapted(name, source)
    plain.load_state_dict({key: x for key, x in start.items() if "lora_" in key}, strict=False)
    models.assert_same(start, plain.state_dict(), 0)
    expected = train_plainly(plain)
    assert min(expected[1::2]) > MAX_NORM
    for _, rest, state in ends:
        assert log + rest == pytest.approx(expected, abs=1e-4, rel=1e-4)
        models.assert_same(state, plain.state_dict(), 1e-4)

    if name == "lora":
        import peft

        loaded = hf.AutoModelForCausalLM.from_pretrained(folder / "source")
        loaded = peft.PeftModel.from_pretrained(loaded, folder / "final")
    else:
        loaded = hf.AutoModelForCausalLM.from_pretrained(folder / "final")
        assert keys(folder / "final") == keys(folder / "source")
    models.assert_same(loaded.state_dict(), state, 0)

    # PyTorch's own tools read the checkpoint, and only the last one is left.
    dcp_to_torch_save(folder / "checkpoint", folder / "whole.pt")
    whole = torch.load(folder / "whole.pt", weights_only=False)
    assert all(
        torch.equal(whole[f"model.{key}"], state[key]) for key, _ in plain.named_parameters()
    )
    assert len(list((folder / "checkpoint").iterdir())) == second + 1


@pytest.mark.parametrize("name", mostly_full(models.CONFIGS, "lora"))
def test_a_job_moves_from_2_split_ranks_to_3_sharded_ones(client, tmp_path, name):
    graph = models.capture(models.build(name))
    early = models.split(client, graph, name, 2)
    blocks = {each.placement[0].split.blocks for each in early.proto.program.parameters}
    assert max(blocks) == {"gpt2": 3, "mixtral": 2}.get(name, 1)
    check_job(name, [(2, early), (3, models.sharded(client, graph, 3))], tmp_path)


@pytest.mark.parametrize("name", mostly_full(models.CONFIGS))
def test_a_job_moves_from_2_sharded_ranks_to_3_split_ones(client, tmp_path, name):
    graph = models.capture(models.build(name))
    plans = [(2, models.sharded(client, graph, 2)), (3, models.split(client, graph, name, 3))]
    check_job(name, plans, tmp_path, foreach=True)


@pytest.mark.full
@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}])
def test_a_job_moves_from_one_device_to_two_axes(client, tmp_path, options):
    graph = models.capture(models.build("gpt2"))
    pins = {"*.c_attn.weight": {"placement": "RS1"}, "*.c_proj.weight": {"placement": "S1R"}}
    pins |= {"*.h": {"input": "S0RR"}, "*.mlp": {"storage": "sharded"}}
    late = client.plan(graph, "cpu:1x4", mesh=(2, 2), pins=pins, micro_batches=1)
    check_job("gpt2", [(1, models.sharded(client, graph, 1)), (4, late)], tmp_path, **options)


@pytest.mark.full
@pytest.mark.parametrize("order", [1, -1])
def test_a_job_moves_between_experts_on_two_axes_and_sharded_ones(client, tmp_path, order):
    graph = models.capture(models.build("twelve_experts"))
    layout = {"fsdp": 2, "cp": 2, "tp": 2, "ep": 4, "expert_tp": 1}
    dealt = client.estimate(graph, "cpu:1x8", layout, advise=False)
    for each in dealt.proto.program.parameters:
        if "experts" in each.input.name:
            assert [x.split.blocks for x in each.placement] == [1, 0, 2]
    plans = [(8, dealt), (3, models.sharded(client, graph, 3))]
    check_job("twelve_experts", plans[::order], tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("name", models.CONFIGS)
def test_a_job_moves_between_pipelines(client, tmp_path, name):
    """In the last batch, all micro-batches but one are only padding."""
    graph = models.capture(models.build(name))
    early = client.estimate(graph, "cpu:1x2", {"pp": 2, "micro_batch": 2}, advise=False)
    late = client.estimate(graph, "cpu:1x4", {"pp": 2, "fsdp": 2, "micro_batch": 1}, advise=False)
    check_job(name, [(2, early), (4, late)], tmp_path)


def stage_parameters(plan):
    planned = meshplan.apply(model := models.build("gpt2", "cpu"), plan)
    with pytest.raises(meshplan.InvalidRequest, match="apply a plan once"):
        meshplan.apply(model, plan)
    real = {name for name, each in model.named_parameters() if not each.is_meta}
    assert real == {name for name, _ in planned.named_parameters()}
    return real


def test_a_rank_holds_only_its_own_stages_parameters(client):
    graph = models.capture(model := models.build("gpt2"))
    plan = client.estimate(graph, "cpu:1x2", {"pp": 2, "micro_batch": 2}, advise=False)
    first, last = ranks.on_gloo(2, stage_parameters, plan)
    assert first & last == {"transformer.wte.weight"}
    assert first | last == {name for name, _ in model.named_parameters()}
