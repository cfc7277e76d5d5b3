"""Models at their real sizes, each built from a configuration with random weights."""

from collections.abc import Callable
from dataclasses import dataclass

import peft
import torch
import torchvision
import transformers as hf
from torch import nn

from tests import language_models
from tests.bench import flagships
from tests.training.models import Attention
from tests.zoo import CrossEntropy, HfLoss, Lstm, UNet, decoder


@dataclass(frozen=True)
class Case:
    """`model` makes the module and `inputs` its arguments, on the current default device."""

    model: Callable
    inputs: Callable
    batch: int
    size: int  # The tokens in a row, or an image's side.
    dtype: torch.dtype = torch.bfloat16
    device: str = "meta"  # On which a job builds it.

    def build(self):
        return self.model(self.dtype).train()

    def example(self):
        return self.inputs(self)

    def tokens(self, vocabulary, size=None):
        return torch.randint(3, vocabulary, (self.batch, size or self.size))

    def images(self):
        return torch.randn(self.batch, 3, self.size, self.size, dtype=self.dtype)

    def mask(self):
        lengths = torch.linspace(self.size // 4, self.size, self.batch).long()
        return (torch.arange(self.size) < lengths[:, None]).long()


def text(vocabulary, masked=False, label_share=1):
    def inputs(case):
        labels = case.tokens(vocabulary, case.size // label_share)
        mask = {"attention_mask": case.mask()} if masked else {}
        return {"input_ids": case.tokens(vocabulary), "labels": labels} | mask

    return inputs


def causal(kind, lora=False, masked=False, **options):
    def config():
        return hf.AutoConfig.for_model(kind, pad_token_id=None, **options)

    def model(dtype):
        made = hf.AutoModelForCausalLM.from_config(config(), dtype=dtype)
        if lora:
            made = peft.get_peft_model(made, peft.LoraConfig(r=16, target_modules="all-linear"))
        return HfLoss(made, use_cache=False)

    return model, text(options.get("vocab_size", 50257), masked)


def bert(**options):
    def model(dtype):
        return HfLoss(hf.AutoModelForMaskedLM.from_config(hf.BertConfig(**options), dtype=dtype))

    return model, text(30522, masked=True)


def t5(**options):
    def model(dtype):
        made = hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, **options))
        return HfLoss(made.to(dtype), use_cache=False)

    return model, text(32128, label_share=4)


def clip(**vision):
    def model(dtype):
        return HfLoss(hf.CLIPModel(hf.CLIPConfig(vision_config=vision)).to(dtype), return_loss=True)

    return model, lambda case: {"input_ids": case.tokens(49408, 77), "pixel_values": case.images()}


def classifier(name, batch):
    """Their constructors set the initial weights, so they cannot start on the meta device."""

    def model(dtype):
        return CrossEntropy(torchvision.models.get_model(name, weights=None).to(dtype))

    def inputs(case):
        return {"x": case.images(), "target": torch.randint(1000, (case.batch,))}

    return Case(model, inputs, batch, 224, device="cuda")


def configured(name):
    """A language model of docs/examples."""

    def inputs(case):
        _, _, batch = language_models.example(name, 1, 1, 1)
        return {k: case.tokens(4) if torch.is_tensor(x) else x for k, x in batch.items()}

    return lambda _: language_models.example(name, 1, 1)[0], inputs


def attention(dtype, **sizes):
    """Hardly more than one attention, whose workspace is thus much of the peak."""
    return Case(
        lambda dtype: Attention(**sizes).to(dtype),
        lambda case: {"x": torch.randn(case.batch, case.size, 16, dtype=dtype)},
        2,
        32768,
        dtype,
    )


def unet(*widths):
    def inputs(case):
        return {"x": case.images(), "target": torch.randint(10, (case.batch, case.size, case.size))}

    return lambda dtype: CrossEntropy(UNet(widths).to(dtype)), inputs


def lstm(width):
    def model(dtype):
        made = Lstm()
        made.embed, made.head = nn.Embedding(width, width), nn.Linear(width, width)
        made.lstm = nn.LSTM(width, width, 2, batch_first=True)
        return CrossEntropy(made.to(dtype))

    return model, lambda case: {"x": case.tokens(width), "target": case.tokens(width)}


LONG = {"max_position_embeddings": 131072}
TIED = LONG | {"tie_word_embeddings": True}
LLAMA_1B = decoder(2048, 8192, 16, 32, 8, 128256) | TIED
LLAMA_8B = decoder(4096, 14336, 32, 32, 8, 128256) | LONG
GEMMA_1B = decoder(1152, 6912, 26, 4, 1, 262144) | {"head_dim": 256, "sliding_window": 512}
QWEN_2B = decoder(2048, 6144, 28, 16, 8, 151936) | TIED | {"head_dim": 128}
QWEN_SMALL = decoder(1024, 3072, 28, 16, 8, 151936) | TIED | {"head_dim": 128}
BERT_LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}

CASES = {
    "llama-small": Case(*causal("llama", **decoder(1024, 2816, 4, 16, 4, 32000)), 8, 1024),
    "llama-1b": Case(*causal("llama", **LLAMA_1B), 4, 2048),
    "llama-1b-masked": Case(*causal("llama", masked=True, **LLAMA_1B), 4, 2048),
    "llama-3b": Case(*causal("llama", **decoder(3072, 8192, 28, 24, 8, 128256), **TIED), 2, 4096),
    "llama-8b": Case(*causal("llama", **LLAMA_8B), 64, 4096),
    "llama-8b-lora": Case(*causal("llama", lora=True, **LLAMA_8B), 1, 2048),
    "llama-70b": Case(
        *causal("llama", **decoder(8192, 28672, 80, 64, 8, 128256), **LONG), 64, 4096
    ),
    "qwen3-1.7b": Case(*causal("qwen3", **QWEN_2B), 2, 4096),
    "qwen3-0.6b": Case(*causal("qwen3", **QWEN_SMALL), 1, 32768),
    "gpt2": Case(*causal("gpt2"), 16, 1024),
    "gpt2-xl": Case(*causal("gpt2", n_embd=1600, n_layer=48, n_head=25), 4, 1024),
    "gemma3-1b": Case(*causal("gemma3_text", **GEMMA_1B), 2, 2048),
    "mixtral-2-layers": Case(*causal("mixtral", **decoder(4096, 14336, 2, 32, 8, 32000)), 2, 4096),
    "mixtral-8x7b": Case(*causal("mixtral", **decoder(4096, 14336, 32, 32, 8, 32000)), 64, 4096),
    "many-choices": Case(*causal("qwen3_moe", **decoder(2048, 768, 1, 16, 4, 1024)), 64, 4096),
    "bert-base": Case(*bert(), 8, 128),
    "bert-large": Case(*bert(num_hidden_layers=24, **BERT_LARGE), 32, 512),
    "t5": Case(*t5(d_model=1024, d_ff=4096, num_layers=12, num_heads=16), 16, 512),
    "clip-b16": Case(*clip(patch_size=16), 256, 224, device="cuda"),
    "vit-l": classifier("vit_l_16", 64),
    "swin-t": classifier("swin_t", 128),
    "resnet50": classifier("resnet50", 256),
    "densenet121": classifier("densenet121", 256),
    "efficientnet-b0": classifier("efficientnet_b0", 256),
    "unet": Case(*unet(64, 128, 256, 512, 1024), 16, 512),
    "attention-float32": attention(torch.float32, key_heads=2, width=128, value_width=128),
    "attention-latent": attention(torch.bfloat16, key_heads=4, width=192, value_width=128),
    "attention-wide": attention(torch.bfloat16, key_heads=4, width=320, value_width=320),
    "lstm": Case(*lstm(1024), 128, 256, torch.float32),
} | {name: Case(*configured(name), 1, 4096) for (name, _, _), *_ in flagships.JOBS}
