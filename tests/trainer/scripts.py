"""Stock scripts for transformers' and TRL's trainers. `wrap` is the one changed line."""

import os
import random
from unittest import mock

import datasets
import peft
import tokenizers
import torch
import torch.distributed as dist
import transformers as hf
import trl

import meshplan
from meshplan._capture.tracer import Tracer
from meshplan._verify.ranks import on_gloo

WORDS = [f"w{index}" for index in range(61)]
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "pad_token_id": 1}


def save_models(folder):
    vocabulary = {word: index for index, word in enumerate(["<unk>", "<pad>", "<eos>", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", pad_token="<pad>", eos_token="<eos>"
    )
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    torch.manual_seed(0)
    llama = hf.LlamaConfig(**SIZES, eos_token_id=2, bos_token_id=None, initializer_range=0.2)
    bert = hf.BertConfig(**SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    for name, model in {"llama": hf.LlamaForCausalLM(llama), "bert": hf.BertModel(bert)}.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def texts(count, seed, longest=14):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(3, longest))) for _ in range(count)]


def tokenized(tokenizer, count, seed):
    return datasets.Dataset.from_dict(dict(tokenizer(texts(count, seed))))


def language_model(wrap, folder, arguments, kind=hf.Trainer):
    tokenizer = hf.AutoTokenizer.from_pretrained(folder / "llama")
    return wrap(kind)(
        model=hf.AutoModelForCausalLM.from_pretrained(folder / "llama"),
        args=hf.TrainingArguments(**arguments),
        train_dataset=tokenized(tokenizer, 22, 0),
        eval_dataset=tokenized(tokenizer, 9, 1),
        data_collator=hf.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )


class Scheduled(hf.Trainer):
    """Its loss is no sum over tokens, and changes with the step."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        result = model(**inputs, num_items_in_batch=num_items_in_batch)
        penalty = self.model.lm_head.weight.square().mean() * (self.state.global_step + 1)
        return (result.loss + penalty, result) if return_outputs else result.loss + penalty


def own_loss(wrap, folder, arguments):
    return language_model(wrap, folder, arguments, Scheduled)


def stream(wrap, folder, arguments):
    tokenizer = hf.AutoTokenizer.from_pretrained(folder / "llama")
    rows = tokenizer(texts(64, 0), padding="max_length", max_length=14)
    return wrap(hf.Trainer)(
        model=hf.AutoModelForCausalLM.from_pretrained(folder / "llama"),
        args=hf.TrainingArguments(**arguments | {"max_steps": 4, "eval_strategy": "no"}),
        train_dataset=datasets.Dataset.from_dict(dict(rows)).to_iterable_dataset(),
        data_collator=hf.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )


def classifier(wrap, folder, arguments):
    tokenizer = hf.AutoTokenizer.from_pretrained(folder / "bert")

    def labelled(count, seed):
        return tokenized(tokenizer, count, seed).add_column("label", [x % 3 for x in range(count)])

    def metrics(found):
        return {"first_logit": found.predictions[:, 0].mean(), "rows": len(found.label_ids)}

    return wrap(hf.Trainer)(
        model=hf.AutoModelForSequenceClassification.from_pretrained(folder / "bert", num_labels=3),
        args=hf.TrainingArguments(**arguments),
        train_dataset=labelled(22, 0),
        eval_dataset=labelled(9, 1),
        processing_class=tokenizer,
        compute_metrics=metrics,
    )


def sft(wrap, folder, arguments, **more):
    def data(count, seed):
        return datasets.Dataset.from_dict({"text": texts(count, seed)})

    return wrap(trl.SFTTrainer)(
        model=str(folder / "llama"),
        args=trl.SFTConfig(**arguments),
        train_dataset=data(22, 0),
        eval_dataset=data(9, 1),
        **more,
    )


def packed_sft(wrap, folder, arguments):
    return sft(wrap, folder, arguments | {"packing": True, "max_length": 20})


def lora_sft(wrap, folder, arguments):
    return sft(wrap, folder, arguments, peft_config=peft.LoraConfig(r=4, use_dora=True))


def dpo(wrap, folder, arguments, **more):
    def data(count, seed):
        columns = enumerate(("prompt", "chosen", "rejected"), seed)
        found = {name: [f" {x}" for x in texts(count, index, 7)] for index, name in columns}
        return datasets.Dataset.from_dict(found)

    return wrap(trl.DPOTrainer)(
        model=str(folder / "llama"),
        args=trl.DPOConfig(**arguments),
        train_dataset=data(22, 0),
        eval_dataset=data(9, 5),
        **more,
    )


def lora_dpo(wrap, folder, arguments):
    return dpo(wrap, folder, arguments, peft_config=peft.LoraConfig(r=4))


def build(script, folder, output, options, **arguments):
    """On a rank. `options` are those of `meshplan.trainer`, or None for the unchanged script."""
    if dist.is_initialized():  # What torchrun sets.
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    datasets.disable_progress_bars()
    torch.manual_seed(0)
    stock = {"output_dir": output, "use_cpu": True, "bf16": False, "disable_tqdm": True}
    stock |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    stock |= {"per_device_eval_batch_size": 3, "eval_strategy": "epoch", "logging_steps": 1}
    stock |= {"num_train_epochs": 1, "learning_rate": 3e-3, "weight_decay": 0.1}

    def wrap(kind):
        return kind if options is None else meshplan.trainer(kind, **options)

    return script(wrap, folder, stock | arguments)


def _train(script, folder, output, options, arguments, resume):
    trainer = build(script, folder, output, options, **arguments)
    with mock.patch.object(Tracer, "trace", autospec=True, side_effect=Tracer.trace) as trace:
        trainer.train(resume_from_checkpoint=resume)
    assert trace.call_count <= 8, "it is traced again for each step or each length"
    trainer.save_model(output / "final")
    return trainer.state.log_history, options is not None and trainer.planned.plan


def train(ranks, script, folder, output, options, resume=None, **arguments):
    """Rank 0's log and its plan."""
    return on_gloo(ranks, _train, script, folder, output, options, arguments, resume)[0]
