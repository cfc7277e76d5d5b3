"""Small instances of architectures from transformers, torchvision and timm, beyond the zoo."""

from functools import partial

import timm
import torch
import torchvision
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.utils import _pytree as pytree

from tests import zoo

_WIDTH = 128
_IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "vocab_size": zoo.VOCAB}
ENCODER = {
    "hidden_size": _WIDTH,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 32}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_SEQ2SEQ = {"d_model": _WIDTH, "decoder_start_token_id": 0} | {
    f"{side}_{field}": value
    for side in ("encoder", "decoder")
    for field, value in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 256))
}
_T5 = {"d_model": _WIDTH, "d_kv": 32, "d_ff": 256, "num_layers": 2, "num_heads": 4}
_T5 |= {"num_decoder_layers": 2, "decoder_start_token_id": 0}
_PATCHES = ENCODER | {"image_size": 64, "patch_size": 8}


def _tokens(seq=64):
    return torch.randint(3, zoo.VOCAB, (4, seq))


def _images(size=64):
    return torch.randn(4, 3, size, size)


def _hf(auto, inputs, kind, **config):
    """A stock model. Capture would turn its cache off, but the eager step would not."""
    config = hf.AutoConfig.for_model(kind, **config)
    config.use_cache = False
    return auto.from_config(config), (), inputs()


def _text(auto, kind, **config):
    inputs = lambda: {"input_ids": _tokens(), "labels": _tokens()}  # noqa: E731
    return partial(_hf, auto, inputs, kind, **_IDS | config)


def _picture(kind, **config):
    inputs = lambda: {"pixel_values": _images(), "labels": torch.randint(10, (4,))}  # noqa: E731
    return partial(_hf, hf.AutoModelForImageClassification, inputs, kind, num_labels=10, **config)


causal = partial(_text, hf.AutoModelForCausalLM)
masked = partial(_text, hf.AutoModelForMaskedLM)
_seq2seq = partial(_text, hf.AutoModelForSeq2SeqLM)


def _whisper():
    def inputs():
        return {"input_features": torch.randn(4, 80, 128), "labels": _tokens(32)}

    config = _SEQ2SEQ | _IDS | {"max_source_positions": 64}
    return _hf(hf.AutoModelForSpeechSeq2Seq, inputs, "whisper", **config)


def _clip():
    config = hf.CLIPConfig(text_config=ENCODER | _IDS, vision_config=_PATCHES, projection_dim=64)
    inputs = {"input_ids": _tokens(), "pixel_values": _images()}
    return zoo.HfLoss(hf.CLIPModel(config), return_loss=True), (), inputs


class EveryHead(nn.Module):
    """The sum of the cross entropies of a model's outputs, auxiliary ones included."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, target):
        return sum(F.cross_entropy(y, target) for y in pytree.tree_leaves(self.model(x)))


def _classifier(build, name, size=64, **options):
    model = build(name, num_classes=10, **options)
    return EveryHead(model), (_images(size), torch.randint(10, (4,))), {}


def _segmenter(name):
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=10)
    return EveryHead(model), (_images(), torch.randint(10, (4, 64, 64))), {}


def _video(name):
    model = torchvision.models.get_model(name, num_classes=10)
    return EveryHead(model), (torch.randn(2, 3, 8, 32, 32), torch.randint(10, (2,))), {}


_torchvision = partial(partial, _classifier, torchvision.models.get_model)
_timm = partial(partial, _classifier, timm.create_model)

ARCHITECTURES = {
    "transformers": {
        **{
            kind: causal(kind, **_DECODER)
            for kind in (
                *("cohere", "gemma", "gemma2", "glm4", "granite", "mistral", "olmo2", "phi"),
                *("phi3", "qwen2", "qwen3", "smollm3", "stablelm", "starcoder2"),
            )
        },
        "bloom": causal("bloom", hidden_size=_WIDTH, n_layer=2, n_head=4),
        "codegen": causal("codegen", n_embd=_WIDTH, n_layer=2, n_head=4, rotary_dim=16),
        "deepseek_v3": causal(
            "deepseek_v3",
            **ENCODER,
            num_key_value_heads=4,
            first_k_dense_replace=1,
            moe_intermediate_size=64,
            n_routed_experts=8,
            num_experts_per_tok=2,
            n_group=2,
            topk_group=1,
            kv_lora_rank=32,
            q_lora_rank=64,
        ),
        "falcon": causal("falcon", **ENCODER),
        "gpt_bigcode": causal("gpt_bigcode", n_embd=_WIDTH, n_layer=2, n_head=4),
        "gpt_neox": causal("gpt_neox", **ENCODER),
        "gpt_oss": causal("gpt_oss", **_DECODER, num_local_experts=4, num_experts_per_tok=2),
        "gptj": causal("gptj", n_embd=_WIDTH, n_layer=2, n_head=4, rotary_dim=16),
        "mamba": causal("mamba", hidden_size=64, num_hidden_layers=2),
        "mamba2": causal(
            "mamba2",
            hidden_size=64,
            num_hidden_layers=2,
            num_heads=4,
            head_dim=32,
            n_groups=1,
            state_size=16,
            chunk_size=32,
        ),
        "mpt": causal("mpt", d_model=_WIDTH, n_layers=2, n_heads=4),
        "olmoe": causal("olmoe", **ENCODER, num_experts=4, num_experts_per_tok=2),
        "qwen3_moe": causal("qwen3_moe", **_DECODER, **_EXPERTS),
        "qwen3_next": causal(
            "qwen3_next",
            **_DECODER,
            **_EXPERTS,
            layer_types=["linear_attention", "full_attention"],
            linear_key_head_dim=16,
            linear_value_head_dim=16,
            linear_num_key_heads=2,
            linear_num_value_heads=4,
        ),
        **{
            kind: masked(kind, **ENCODER)
            for kind in ("albert", "deberta-v2", "electra", "mpnet", "roberta", "roformer")
        },
        "distilbert": masked("distilbert", dim=_WIDTH, hidden_dim=256, n_layers=2, n_heads=4),
        "fnet": masked("fnet", **ENCODER),
        "modernbert": masked(
            "modernbert", **ENCODER, local_attention=32, cls_token_id=1, sep_token_id=2
        ),
        **{kind: _seq2seq(kind, **_SEQ2SEQ) for kind in ("bart", "marian", "pegasus")},
        "mt5": _seq2seq("mt5", **_T5),
        "whisper": _whisper,
        "clip": _clip,
        "beit": _picture("beit", **_PATCHES, use_relative_position_bias=True),
        "dinov2": _picture("dinov2", **_PATCHES),
        "convnextv2": _picture("convnextv2", hidden_sizes=[16, 32, 64, 128], depths=[1, 1, 2, 1]),
        "segformer": _picture("segformer"),
    },
    "torchvision": {
        **{
            name: _torchvision(name)
            for name in (
                *("alexnet", "convnext_tiny", "densenet121", "efficientnet_v2_s", "mnasnet0_5"),
                *("mobilenet_v2", "regnet_y_400mf", "resnext50_32x4d", "shufflenet_v2_x0_5"),
                *("squeezenet1_1", "swin_v2_t", "vgg11_bn"),
            )
        },
        "googlenet": _torchvision("googlenet", init_weights=False),
        "inception_v3": _torchvision("inception_v3", 299, init_weights=False),
        "maxvit_t": _torchvision("maxvit_t", 224),
        "deeplabv3_mobilenet_v3_large": partial(_segmenter, "deeplabv3_mobilenet_v3_large"),
        "lraspp_mobilenet_v3_large": partial(_segmenter, "lraspp_mobilenet_v3_large"),
        "r2plus1d_18": partial(_video, "r2plus1d_18"),
    },
    "timm": {
        **{
            name: _timm(name)
            for name in (
                *("dla34", "edgenext_xx_small", "ghostnet_100", "hrnet_w18_small", "mobilevit_xxs"),
                *("nf_resnet26", "poolformer_s12", "pvt_v2_b0", "repvgg_a0", "resnest14d"),
                *("resnetblur18", "tf_efficientnet_lite0", "xcit_nano_12_p16_224"),
            )
        },
        **{
            name: _timm(name, img_size=64)
            for name in (
                *("cait_xxs24_224", "deit_tiny_patch16_224", "gmlp_ti16_224", "mixer_s32_224"),
            )
        },
        "eva02_tiny_patch14_224": _timm("eva02_tiny_patch14_224", 56, img_size=56),
        "levit_128s": _timm("levit_128s", 224),
    },
}
BUILDERS = {name: make for group in ARCHITECTURES.values() for name, make in group.items()}


def build(name):
    """As `zoo.build` does, which it falls back on."""
    if name not in BUILDERS:
        return zoo.build(name)
    torch.manual_seed(0)
    model, args, kwargs = BUILDERS[name]()
    return model.train(), args, kwargs


class Autocast(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *args, **kwargs):
        with torch.autocast("cpu", torch.bfloat16):
            return self.model(*args, **kwargs)


def in_precision(example, precision):
    """A model and its batch in "fp32", in "bf16" or under "autocast"."""
    model, args, kwargs = example
    if precision == "bf16":
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, lambda x: x.bfloat16() if x.is_floating_point() else x, (args, kwargs)
        )
        return model.bfloat16(), args, kwargs
    return Autocast(model) if precision == "autocast" else model, args, kwargs
