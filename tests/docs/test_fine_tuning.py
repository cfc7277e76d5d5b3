"""The manual's examples that start from a model on the Hub."""

import os
import runpy
import subprocess
import sys

import datasets
import pytest
import torch
import transformers as hf
import trl

import meshplan
from meshplan._verify.ranks import on_gloo
from tests.docs.manual import examples, shrunk
from tests.examples import EXAMPLES
from tests.trainer import scripts

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run_trainer(folder):
    os.chdir(folder)
    [script] = examples("trainers.md", "python")
    dataset = datasets.Dataset.from_dict({"text": scripts.texts(8, 0)})
    script = shrunk(script, {NAME: "llama", '"out"': '"out", use_cpu=True'})
    exec(script, {"meshplan": meshplan, "trl": trl, "dataset": dataset})


def test_the_trainer_with_one_changed_line(tmp_path):
    scripts.save_models(tmp_path)
    on_gloo(1, run_trainer, tmp_path)
    before, after = (hf.LlamaForCausalLM.from_pretrained(tmp_path / x) for x in ("llama", "final"))
    assert 0 < (after.lm_head.weight - before.lm_head.weight).abs().max() < 1e-3


@pytest.mark.full
def test_a_chat_model_by_its_name(tmp_path):
    """It downloads 270 MB."""
    script, online = EXAMPLES / "finetune.py", os.environ | {"HF_HUB_OFFLINE": "0"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*torchrun, "--nproc-per-node=2", script, NAME, tmp_path]
    printed = subprocess.run(command, env=online, check=True, stdout=subprocess.PIPE, text=True)
    lines = [line.split(" ", 1) for line in printed.stdout.splitlines()]

    own, tokenizer = runpy.run_path(script), hf.AutoTokenizer.from_pretrained(tmp_path)
    model = hf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    chats = [own["chat"](*pair) for pair in own["CAPITALS"].items()]
    for first in [0, own["ROWS"]] * own["EPOCHS"]:
        loss = model(**own["collated"](tokenizer, chats[first:][: own["ROWS"]])).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert [float(x) for kind, x in lines if kind == "loss"] == pytest.approx(losses, abs=1e-3)

    prompt = tokenizer.apply_chat_template(
        [own["chat"]("Spain")], add_generation_prompt=True, return_tensors="pt"
    )
    exported = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    tokens = exported.generate(**prompt, max_new_tokens=8, do_sample=False)
    assert lines[-1] == ["sample", repr(tokenizer.decode(tokens[0, -8:]))]
