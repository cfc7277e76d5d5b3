"""Tiny models whose batches come in any size up to 12 rows of 24 tokens or pixels."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from torch import nn

import meshplan

ROWS, LENGTH, VOCABULARY = 12, 24, 48
PAD = {"input_ids": 0, "attention_mask": 0, "position_ids": 0, "labels": -100, "pixel_values": 0}

_WIDTHS = {"hidden_size": 24, "intermediate_size": 48, "num_attention_heads": 6}
_LAYERS = _WIDTHS | {"num_hidden_layers": 2}
_IDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = _LAYERS | _IDS | {"num_key_value_heads": 6, "initializer_range": 0.2, "use_cache": False}


@dataclass(frozen=True)
class Family:
    """`data` gives the keyword arguments for a number of rows and a length."""

    make: Callable[[], nn.Module]
    data: Callable[[int, int], dict]
    least: int = 2  # Of its lengths.

    def model(self):
        torch.manual_seed(0)
        return self.make()

    def batch(self, rows=ROWS, length=LENGTH):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(rows * 1000 + length)
            return self.data(rows, length)

    def capture(self, rows=ROWS, length=LENGTH, evaluation=False, **options):
        largest = self.batch(rows, length)
        pad = {name: PAD.get(name, 0) for name in largest}
        return meshplan.capture(
            self.model(), kwargs=largest, pad=pad, evaluation=evaluation, **options
        )


def tokens(rows, length):
    ids = torch.randint(3, VOCABULARY, (rows, length))
    return {"input_ids": ids, "labels": ids.clone()}


def padded(rows, length):
    """Rows of several lengths, of which the first is the longest."""
    lengths = torch.randint(2, length + 1, (rows, 1)).index_fill(0, torch.tensor(0), length)
    mask = torch.arange(length) < lengths
    ids = tokens(rows, length)["input_ids"] * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def left_padded(rows, length):
    return {name: x.flip(1) for name, x in padded(rows, length).items()}


def packed(rows, length, rate=0.2):
    starts = (torch.rand(rows, length) < rate).index_fill(1, torch.tensor(0), True)
    positions = torch.arange(length).expand(rows, -1)
    batch = tokens(rows, length)
    batch["labels"].masked_fill_(starts, -100)
    return batch | {"position_ids": positions - (positions * starts).cummax(1).values}


def translations(rows, length):
    return padded(rows, length) | {"labels": padded(rows, (length + 4) // 2)["labels"]}


def masked_tokens(rows, length):
    batch = padded(rows, length)
    is_hidden = (torch.rand(rows, length) < 0.3).index_fill(1, torch.tensor(0), True)
    batch["labels"].masked_fill_(~is_hidden, -100)
    return batch


def images(rows, length):
    return {"x": torch.randn(rows, 3, 2 * length, length + 24), "y": torch.randint(6, (rows,))}


def captions(rows, length):
    batch = padded(rows, length)
    del batch["labels"]
    return batch | {"pixel_values": torch.randn(rows, 3, 8, 8)}


def causal(kind, **changes):
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **DECODER | changes))


def t5():
    sizes = {"d_model": 24, "d_kv": 4, "d_ff": 48, "num_layers": 2, "num_heads": 6}
    config = hf.T5Config(**sizes, **_IDS, dropout_rate=0, decoder_start_token_id=0, use_cache=False)
    return hf.T5ForConditionalGeneration(config)


class SelectingBert(nn.Module):
    """Its head sees only the positions that have a label."""

    def __init__(self):
        super().__init__()
        rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        self.model = hf.BertForMaskedLM(hf.BertConfig(**_LAYERS, **_IDS, **rates))

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.model.bert(input_ids, attention_mask).last_hidden_state
        return F.cross_entropy(self.model.cls(hidden[labels != -100]), labels[labels != -100])


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        block = torchvision.models.resnet.BasicBlock
        self.net = torchvision.models.ResNet(block, [1, 1, 1, 1], num_classes=6)
        self.net.layer3 = self.net.layer4 = nn.Identity()
        self.net.fc = nn.Linear(128, 6)

    def forward(self, x, y):
        return F.cross_entropy(self.net(x), y)


class Clip(nn.Module):
    def __init__(self):
        super().__init__()
        vision = _LAYERS | {"image_size": 8, "patch_size": 4}
        config = hf.CLIPConfig(text_config=_LAYERS | _IDS, vision_config=vision, projection_dim=12)
        self.model = hf.CLIPModel(config)

    def forward(self, **batch):
        return self.model(**batch, return_loss=True).loss


llama = functools.partial(causal, "llama")
gemma3 = functools.partial(
    causal,
    "gemma3_text",
    head_dim=4,
    sliding_window=5,
    layer_types=["sliding_attention", "full_attention"],
)
FAMILIES = {
    "llama": Family(llama, padded),
    "gemma3": Family(gemma3, padded),
    "t5": Family(t5, translations),
    "bert": Family(SelectingBert, masked_tokens),
    "resnet": Family(ResNet, images, least=12),
    "clip": Family(Clip, captions),
    "unmasked": Family(llama, tokens),
    "left": Family(llama, left_padded),
    "packed": Family(llama, packed),
    "mixtral": Family(functools.partial(causal, "mixtral", num_local_experts=6), padded),
    "gpt2": Family(
        functools.partial(causal, "gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0), padded
    ),
}
