"""Models with the shapes of published runs."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import meshplan


@dataclass(frozen=True)
class Workload:
    """All that decides a run's graph."""

    arch: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int
    seq: int
    tied: bool
    batch: int
    dropout: float
    float_loss: bool


class GptLayer(nn.Module):
    def __init__(self, shape: Workload) -> None:
        super().__init__()
        self.shape = shape
        self.attention_norm = nn.LayerNorm(shape.hidden)
        self.qkv = nn.Linear(shape.hidden, 3 * shape.hidden)
        self.out = nn.Linear(shape.hidden, shape.hidden)
        self.mlp_norm = nn.LayerNorm(shape.hidden)
        self.up = nn.Linear(shape.hidden, shape.ffn)
        self.down = nn.Linear(shape.ffn, shape.hidden)
        self.dropout = nn.Dropout(shape.dropout) if shape.dropout else nn.Identity()

    def forward(self, x):
        # Each head's query, key and value lie together, as in Megatron.
        heads = self.qkv(self.attention_norm(x)).view(*x.shape[:2], self.shape.heads, -1)
        query, key, value = heads.transpose(1, 2).chunk(3, dim=-1)
        mixed = F.scaled_dot_product_attention(
            query, key, value, dropout_p=self.shape.dropout, is_causal=True
        )
        x = x + self.dropout(self.out(mixed.transpose(1, 2).reshape(x.shape)))
        return x + self.dropout(self.down(F.gelu(self.up(self.mlp_norm(x)))))


class Gpt(nn.Module):
    def __init__(self, shape: Workload) -> None:
        super().__init__()
        self.shape = shape
        self.words = nn.Embedding(shape.vocab, shape.hidden)
        self.positions = nn.Parameter(torch.empty(shape.seq, shape.hidden))
        self.layers = nn.ModuleList(GptLayer(shape) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(shape.hidden)
        self.head = nn.Linear(shape.hidden, shape.vocab, bias=False)
        if shape.tied:
            self.head.weight = self.words.weight

    def forward(self, input_ids, labels):
        x = self.words(input_ids) + self.positions
        for layer in self.layers:
            x = layer(x)
        logits = self.head(self.norm(x)).flatten(0, 1)
        return F.cross_entropy(
            logits.float() if self.shape.float_loss else logits, labels.flatten()
        )


def llama(shape: Workload) -> nn.Module:
    config = hf.LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        intermediate_size=shape.ffn,
        vocab_size=shape.vocab,
        max_position_embeddings=shape.seq,
        tie_word_embeddings=shape.tied,
        attention_dropout=shape.dropout,
        use_cache=False,
    )
    return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


ARCHITECTURES = {"gpt": lambda shape: Gpt(shape).bfloat16(), "llama": llama}


def capture(shape: Workload) -> meshplan.Graph:
    with torch.device("meta"):
        model = ARCHITECTURES[shape.arch](shape).train()
        size = (shape.batch, shape.seq)
        tokens = {name: torch.zeros(size, dtype=torch.long) for name in ("input_ids", "labels")}
    return meshplan.capture(model, (), tokens, evaluation=False)
