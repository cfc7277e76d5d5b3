"""Small models of the families with routed experts."""

import torch
import transformers as hf

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
LATENT = {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8, "kv_lora_rank": 8}
LATENT |= {"q_lora_rank": 8, "num_key_value_heads": 4, "n_group": 1, "topk_group": 1}
CONFIGS = {
    "mixtral": (hf.MixtralConfig, {"num_local_experts": 8}),
    "qwen3": (hf.Qwen3MoeConfig, {"num_experts": 8, "moe_intermediate_size": 16}),
    "gpt_oss": (hf.GptOssConfig, {"num_local_experts": 8, "head_dim": 8, "sliding_window": 6}),
    "deepseek": (
        hf.DeepseekV3Config,
        LATENT | {"n_routed_experts": 8, "moe_intermediate_size": 16, "first_k_dense_replace": 0},
    ),
}


def build(name, is_skewed=False, rows=8, length=16, **changes):
    """With `is_skewed` all tokens are alike, so all choose the same experts."""
    torch.manual_seed(0)
    kind, own = CONFIGS[name]
    model = hf.AutoModelForCausalLM.from_config(kind(**SIZES | own | changes))
    for key, parameter in model.named_parameters():
        if key.endswith(("proj_bias", "gate.weight", "router.weight")):
            parameter.data.normal_(std=0.1)
    tokens = torch.randint(3, 64, (rows, length))
    inputs = torch.full_like(tokens, 7) if is_skewed else tokens
    return model, (), {"input_ids": inputs, "labels": tokens}
