"""Small models that several tests train, and pins for them."""

import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from tests import zoo


def tiny(kind="llama", batch=4, seq=32, **changes):
    """A small Hugging Face model without dropout, whose rows have ever more labels of -100."""
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(
        kind,
        **{
            "hidden_size": 96,
            "intermediate_size": 192,
            "num_hidden_layers": 2,
            "num_attention_heads": 12,
            "num_key_value_heads": 4 if kind not in ("gpt_neox", "opt", "bert", "gpt2") else 12,
            "vocab_size": 384,
            "max_position_embeddings": seq,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "pad_token_id": 0,
        }
        | changes,
    )
    config.update({key: 0.0 for key in config.to_dict() if "dropout" in key or "pdrop" in key})
    family = hf.AutoModelForMaskedLM if kind == "bert" else hf.AutoModelForCausalLM
    model = zoo.HfLoss(family.from_config(config), use_cache=False)
    tokens, labels = torch.randint(3, config.vocab_size, (2, batch, seq))
    ignored = torch.arange(seq) >= torch.linspace(seq, 0, batch)[:, None]
    return model, (), {"input_ids": tokens.clone(), "labels": labels.masked_fill(ignored, -100)}


# For `tiny`: each kind of transformer, with what its configuration needs.
TRANSFORMERS = {
    "llama": {},
    "gpt2": {"vocab_size": 383},
    "qwen2": {},
    "mistral": {"sliding_window": 16},
    "gemma": {"head_dim": 16},
    "gpt_neox": {},
    "opt": {"ffn_dim": 192, "word_embed_proj_dim": 96},
    "phi": {},
    "bert": {},
}


def deep_llama(layers=32):
    sizes = {"hidden_size": 48, "intermediate_size": 96, "vocab_size": 64}
    return tiny(batch=8, seq=64, num_hidden_layers=layers, **sizes)


class Stack(nn.Module):
    """Residual blocks, between two narrow layers."""

    def __init__(self, block, depth=6):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 32), nn.Linear(32, 4)
        self.blocks = nn.ModuleList(block() for _ in range(depth))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x).square().mean()


def stack(block, depth=6):
    torch.manual_seed(0)
    return Stack(block, depth), (torch.randn(1024, 4),), {}


def selu():
    return nn.Sequential(nn.Linear(32, 64), nn.SELU(inplace=True), nn.Linear(64, 32))


class Attention(nn.Module):
    def __init__(self, key_heads, width, value_width):
        super().__init__()
        self.widths = [(4, width), (key_heads, width), (key_heads, value_width)]
        self.projections = nn.ModuleList(nn.Linear(16, a * b, bias=False) for a, b in self.widths)

    def forward(self, x):
        operands = (
            layer(x).unflatten(-1, shape).transpose(1, 2)
            for layer, shape in zip(self.projections, self.widths, strict=True)
        )
        result = F.scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True)
        return result.float().square().mean()


class Gru(nn.Module):
    """Its kernels change the results of its products in place."""

    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.GRUCell(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return self.out(self.cell(x, x))


_LLAMA = "q_proj k_proj v_proj gate_proj up_proj", "o_proj down_proj"
# The weights that Megatron splits by columns, and those that it splits by rows.
MEGATRON = {
    "llama": _LLAMA,
    "gemma3": _LLAMA,
    "gpt2": ("c_attn c_fc", "c_proj"),
    "mixtral": ("q_proj k_proj v_proj", "o_proj"),
    "opt": ("q_proj k_proj v_proj fc1", "out_proj fc2"),
    "bert": ("query key value intermediate.dense", "output.dense"),
    "t5": ("q k v wi", "o wo"),
    "vit": ("q_proj k_proj v_proj fc1", "o_proj fc2"),
    "vit_b_16": ("mlp.0", "out_proj mlp.3"),
    "swin_t": ("mlp.0", "mlp.3"),
    "transformer": ("linear1", "out_proj linear2"),
}
_PACKED = {"*.in_proj_weight": "S1R"}
MORE = {
    "llama": {"*.embed_tokens.weight": "S1R", "*.lm_head.weight": "S1R"},
    "gemma3": {"*.embed_tokens.weight": "S1R"},
    "mixtral": {"*.gate_up_proj": "RS1R", "*.experts.down_proj": "RRS1"},
    "vit_b_16": _PACKED,
    "transformer": _PACKED,
}


def tensor_parallel(name):
    """On axis 1. GPT-2 stores its weights transposed."""
    specs = ("RS1", "S1R") if name == "gpt2" else ("S1R", "RS1")
    placements = {
        f"*.{weight}.weight": spec
        for weights, spec in zip(MEGATRON[name], specs, strict=True)
        for weight in weights.split()
    }
    return {key: {"placement": spec} for key, spec in (placements | MORE.get(name, {})).items()}
