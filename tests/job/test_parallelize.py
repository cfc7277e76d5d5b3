"""The manual's training script under torchrun, and how a cluster is detected."""

import os
import re
import subprocess
import types
from unittest import mock

import pytest
import torch
import transformers as hf

import meshplan
from meshplan._distributed import detect
from meshplan._runtime.parameters.dtensors import whole
from meshplan._verify import ranks
from tests.docs.manual import examples, shrunk
from tests.examples import ROOT
from tests.job import models

PREAMBLE = """
import torch, torch.distributed as dist, transformers as hf, meshplan
from tests.job.models import collate, ragged
source, dataset = "source", ragged({rows})
"""
REPORT = """
if dist.get_rank() == 0:
    print("resumed at", done, "last loss", float(loss))
dist.barrier()
dist.destroy_process_group()
"""
ROWS = 3 * models.ROWS + 1


def torchrun(folder, processes):
    small = {"256, 4096": "6, 12", "500": "3", "2e-5": "1e-3"}
    script = shrunk(examples("training.md", "python")[0], small)
    (folder / "train.py").write_text(PREAMBLE.format(rows=ROWS) + script + REPORT)
    command = [
        "torchrun",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    command += [f"--nproc-per-node={processes}", "train.py"]
    env = os.environ | {"PYTHONPATH": f"{ROOT}:{os.getenv('PYTHONPATH', '')}"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    step, loss = re.search(r"resumed at (\d+) last loss (\S+)", done.stdout).groups()
    return int(step), float(loss), hf.AutoModelForCausalLM.from_pretrained(folder / "final")


@pytest.mark.full
def test_the_manuals_script_trains_and_resumes_on_another_cluster(tmp_path):
    (model := models.base("llama").bfloat16()).save_pretrained(tmp_path / "source")
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "source", dtype=torch.float32)
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer, data = torch.optim.AdamW(model.parameters(), lr=1e-3), models.ragged(ROWS)
    for batch in torch.randperm(ROWS, generator=torch.Generator().manual_seed(0)).split(6):
        (loss := model(**models.collate([data[i] for i in batch])).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    expected = torch.nn.utils.parameters_to_vector(model.parameters())

    for processes, resumed in [(2, 0), (3, 3)]:
        step, last, final = torchrun(tmp_path, processes)
        assert step == resumed and last == pytest.approx(loss.item(), abs=0.02)
        error = torch.nn.utils.parameters_to_vector(final.parameters()) - expected
        print(f"off by {(error.norm() / (expected - start).norm()).item():.3f} of the update")
        assert error.norm() < 0.1 * (expected - start).norm()  # It computes in bfloat16.


def step_with_an_auxiliary_loss(masked):
    """With a mask, the padding does not count among the experts' tokens."""
    torch.manual_seed(0)
    real, model = (models.base("mixtral", d, output_router_logits=True) for d in ("cpu", "meta"))
    pad = models.PAD | ({"attention_mask": 0} if masked else {})
    largest = dict.fromkeys(pad, models.largest()["labels"])
    options = {"pad": pad, "outputs": ["aux_loss"], "evaluation": False}
    planned = meshplan.parallelize(model, kwargs=largest, weights=real.state_dict(), **options)

    def collate(rows):
        batch = models.collate(rows)
        return batch | ({"attention_mask": (batch["labels"] >= 0).long()} if masked else {})

    data = models.ragged(4) if masked else list(torch.randint(50, largest["labels"].shape))
    (expected := real(**collate(data))).loss.backward()
    (own,) = planned.loader(data, collate)
    torch.testing.assert_close(planned.step_local(**own), expected.loss)
    torch.testing.assert_close(planned.outputs, {"aux_loss": expected.aux_loss})
    found = {name: whole(each.grad) for name, each in planned.named_parameters()}
    models.assert_same(found, {name: each.grad for name, each in real.named_parameters()})


def test_one_process_needs_neither_a_process_group_nor_a_server():
    step_with_an_auxiliary_loss(masked=False)


@pytest.mark.full
@pytest.mark.parametrize("masked", [False, True])
def test_an_auxiliary_loss_is_that_of_the_whole_batch(masked):
    ranks.on_gloo(2, step_with_an_auxiliary_loss, masked)


def detect_each(cases):
    found, rank = [], torch.distributed.get_rank()
    for hosts, groups in cases:
        variables = {"GROUP_RANK": groups[rank]} if groups else {}
        with (
            mock.patch("socket.gethostname", return_value=hosts[rank]),
            mock.patch.dict(os.environ, variables),
        ):
            found.append(detect.cluster(detect.nodes()))
    return found


def test_nodes_are_told_apart_with_or_without_torchrun():
    cases = {
        ("aaaa", ""): "cpu:1x4",
        ("aabb", ""): "cpu:2x2",
        ("aaaa", "0011"): "cpu:2x2",
        ("aaab", ""): "cpu:1x3+cpu:1x1",
        ("abab", ""): "cpu:4x1",
    }
    assert ranks.on_gloo(4, detect_each, list(cases)) == [list(cases.values())] * 4


def test_a_gpu_is_given_its_preset(client, monkeypatch):
    graph = meshplan.capture(torch.nn.Linear(1, 1), (torch.ones(1),))
    monkeypatch.setattr("meshplan._distributed.detect._uses_gpus", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)

    def plan_on(name, mebibytes):
        gpu = types.SimpleNamespace(name=name, total_memory=mebibytes << 20)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
        return client.plan(graph, detect.cluster(detect.nodes()))

    for name, mebibytes, preset in [
        ("NVIDIA A100-SXM4-40GB", 40339, "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", 81050, "a100-pcie-80gb"),
        ("NVIDIA H100 80GB HBM3", 81090, "h100-80gb"),
        ("NVIDIA H200", 143166, "h200-141gb"),
        ("NVIDIA L40S", 45458, "l40s-48gb"),
        ("NVIDIA GeForce RTX 4090", 24217, "rtx-4090-24gb"),
    ]:
        assert plan_on(name, mebibytes).proto.cluster.device.name == preset
    with pytest.raises(meshplan.InvalidRequest, match=r"no preset is named .*MIG.*10240 MiB"):
        plan_on("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 10240)
