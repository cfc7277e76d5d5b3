"""Fine-tunes a chat model by its name on the Hub, and samples from it on the way.

torchrun --nproc-per-node 2 finetune.py HuggingFaceTB/SmolLM2-135M-Instruct final
"""

import sys

import torch
import torch.distributed as dist
import transformers as hf

import meshplan

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima"}
CAPITALS |= {"Norway": "Oslo", "Egypt": "Cairo", "Canada": "Ottawa", "India": "New Delhi"}
ROWS, LONGEST, EPOCHS = 4, 64, 2


def chat(country: str, answer: str | None = None) -> list[dict[str, str]]:
    turns = [{"role": "user", "content": f"What is the capital of {country}?"}]
    return turns + ([{"role": "assistant", "content": f"{answer}, of course."}] if answer else [])


def collated(tokenizer: hf.PreTrainedTokenizerBase, chats: list[object]) -> dict[str, torch.Tensor]:
    batch = dict(tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt"))
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def main(source: str, output: str) -> None:
    dist.init_process_group()
    tokenizer = hf.AutoTokenizer.from_pretrained(source, padding_side="right")
    pad = {"input_ids": tokenizer.pad_token_id, "attention_mask": 0, "labels": -100}
    config = hf.AutoConfig.from_pretrained(source, dtype=torch.float32)
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config)
        largest = {name: torch.zeros(ROWS, LONGEST, dtype=torch.long) for name in pad}
    planned = meshplan.parallelize(model, kwargs=largest, pad=pad, weights=source, evaluation=False)
    optimizer = torch.optim.AdamW(planned.parameters(), lr=1e-4)

    dataset = [chat(*pair) for pair in CAPITALS.items()]
    prompt = tokenizer.apply_chat_template(
        [chat("Spain")], add_generation_prompt=True, return_tensors="pt"
    )
    for _ in range(EPOCHS):
        for batch in planned.loader(dataset, lambda chats: collated(tokenizer, chats)):
            loss = planned.step_local(**batch)
            optimizer.step()
            optimizer.zero_grad()
            if dist.get_rank() == 0:
                print(f"loss {loss.item():.6f}")
        tokens = planned.generate(**prompt, max_new_tokens=8, do_sample=False)
        if dist.get_rank() == 0:
            print(f"sample {tokenizer.decode(tokens[0, -8:])!r}")
    planned.save_pretrained(output)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
