"""Models with the shapes of published runs."""

import functools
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
    head_dim: int | None = None
    experts: int = 0
    top_k: int = 0
    expert_ffn: int = 0
    shared_expert_ffn: int = 0
    dense_layers: int = 0
    window: int = 128  # Of every other layer of gpt-oss.
    mla: tuple[tuple[str, int], ...] = ()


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


def decoder(kind: type, shape: Workload, **fields) -> nn.Module:
    common = {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "intermediate_size": shape.ffn,
        "vocab_size": shape.vocab,
        "max_position_embeddings": shape.seq,
        "tie_word_embeddings": shape.tied,
        "attention_dropout": shape.dropout,
        "use_cache": False,
    }
    common |= {"head_dim": shape.head_dim} if shape.head_dim else {}
    common |= {"num_experts_per_tok": shape.top_k} if shape.experts else {}
    return hf.AutoModelForCausalLM.from_config(kind(**common | fields), dtype=torch.bfloat16)


def qwen3_moe(shape: Workload) -> nn.Module:
    return decoder(
        hf.Qwen3MoeConfig,
        shape,
        num_experts=shape.experts,
        moe_intermediate_size=shape.expert_ffn,
        mlp_only_layers=[*range(shape.dense_layers)],
    )


def gpt_oss(shape: Workload) -> nn.Module:
    return decoder(
        hf.GptOssConfig,
        shape,
        num_local_experts=shape.experts,
        intermediate_size=shape.expert_ffn,
        sliding_window=shape.window,
        attn_implementation="flex_attention",
    )


def deepseek(shape: Workload) -> nn.Module:
    mla = dict(shape.mla)
    return decoder(
        hf.DeepseekV3Config,
        shape,
        n_routed_experts=shape.experts,
        moe_intermediate_size=shape.expert_ffn,
        n_shared_experts=shape.shared_expert_ffn // shape.expert_ffn,
        first_k_dense_replace=shape.dense_layers,
        q_lora_rank=mla["q_rank"] or None,
        kv_lora_rank=mla["kv_rank"],
        qk_nope_head_dim=mla["qk_nope_dim"],
        qk_rope_head_dim=mla["qk_rope_dim"],
        v_head_dim=mla["v_dim"],
    )


ARCHITECTURES = {
    "gpt": lambda shape: Gpt(shape).bfloat16(),
    "llama": functools.partial(decoder, hf.LlamaConfig),
    "qwen3_moe": qwen3_moe,
    "gpt_oss": gpt_oss,
    "deepseek": deepseek,
}


def capture(shape: Workload) -> meshplan.Graph:
    with torch.device("meta"):
        model = ARCHITECTURES[shape.arch](shape).train()
        size = (shape.batch, shape.seq)
        tokens = {name: torch.zeros(size, dtype=torch.long) for name in ("input_ids", "labels")}
    return meshplan.capture(model, (), tokens, evaluation=False)
