"""A stock `Trainer` script with the one changed line, on the GPUs that it finds."""

import os

import pytest
import torch
import torch.distributed as dist
import transformers as hf

import meshplan
from tests.cuda.nccl import on_ranks
from tests.cuda.processes import in_new_process
from tests.cuda.steps import null_gpu_count
from tests.marks import mostly_full

pytestmark = pytest.mark.usefixtures("null_gpu")

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4}
SHARDED = {"mesh": (2,), "pins": {"*": {"storage": "sharded"}}}
TENSORS = {"mesh": (2,), "pins": {"*.up_proj.weight": {"placement": "S0R"}}}
CASES = {
    "alone": (1, {}, {"bf16": True}),
    "float32": (1, {}, {}),
    "sharded": (2, SHARDED, {"bf16": True}),
    "tensors": (2, TENSORS, {"bf16": True}),
}


def samples(count):
    return [torch.arange(3 + index % 7) for index in range(count)]


def collate(rows):
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def build(folder, options, arguments):
    stock = {"output_dir": folder, "disable_tqdm": True, "max_steps": 3, "logging_steps": 1}
    stock |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    stock |= {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    return meshplan.trainer(hf.Trainer, **options)(
        model=hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)),
        args=hf.TrainingArguments(**stock | arguments),
        train_dataset=samples(24),
        eval_dataset=samples(9),
        data_collator=collate,
    )


def train_and_resume(folder, options, arguments):
    if dist.is_initialized():  # What torchrun sets.
        size = str(dist.get_world_size())
        os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    for resume in None, str(folder / "checkpoint-2"):
        trainer, launches = build(folder, options, arguments), null_gpu_count("launches")
        trainer.train(resume_from_checkpoint=resume)
        log = trainer.state.log_history
        assert [x["step"] for x in log if "loss" in x] == [1, 2, 3]
        assert 2 in [x["step"] for x in log if "eval_loss" in x]
        assert null_gpu_count("launches") > launches
        state = trainer.optimizer.state
        tensors = [x for own in trainer.planned.parameters() for x in (own, state[own]["exp_avg"])]
        assert {x.device for x in tensors} == {trainer.args.device}
    trainer.save_model(folder / "final")
    return trainer.args.device, trainer.planned.plan


@pytest.mark.parametrize("case", mostly_full(CASES, "sharded"))
def test_it_trains_evaluates_saves_and_resumes(tmp_path, case):
    size, options, arguments = CASES[case]
    job = train_and_resume, tmp_path, options, arguments
    found = on_ranks(size, *job) if size > 1 else [in_new_process(*job)]
    devices, (plan, *_) = zip(*found, strict=True)
    assert list(devices) == [torch.device("cuda", index) for index in range(size)]
    assert plan.proto.cluster.device.type == "cuda"
    assert (plan.proto.precision.compute_dtype == "bfloat16") == ("bf16" in arguments)
    _, report = hf.LlamaForCausalLM.from_pretrained(tmp_path / "final", output_loading_info=True)
    assert not any(report.values())
