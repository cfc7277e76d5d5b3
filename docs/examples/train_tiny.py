"""Teaches a tiny Llama to count. docs/tutorial.md runs it under torchrun."""

from pathlib import Path

import torch
import torch.distributed as dist
import transformers as hf

import meshplan

ROWS, LENGTH, STEPS = 16, 32, 30


def collate(starts: list[int]) -> dict[str, torch.Tensor]:
    tokens = (torch.tensor(starts).unsqueeze(1) + torch.arange(LENGTH)) % 256
    return {"input_ids": tokens, "labels": tokens}


dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
config = hf.AutoConfig.from_pretrained(Path(__file__).with_name("tiny-llama.json"))
with torch.device("meta"):
    model = hf.AutoModelForCausalLM.from_config(config)

planned = meshplan.parallelize(model, kwargs=collate([0] * ROWS))
optimizer = torch.optim.AdamW(planned.parameters(), lr=1e-2)
for step, batch in enumerate(planned.loader(range(ROWS * STEPS), collate, seed=0), 1):
    loss = planned.step_local(**batch)
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0 and (step == 1 or step % 10 == 0):
        print(f"step {step}: loss {float(loss):.2f}")
planned.save_pretrained("counter")
dist.destroy_process_group()
