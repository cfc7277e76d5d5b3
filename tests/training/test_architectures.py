"""The zoo, and a part of the sweep, train on meshes as they do in one process."""

import functools

import pytest

from tests import zoo
from tests.training import harness

SWEEP = [
    *("qwen3_moe", "deepseek_v3", "gpt_oss", "qwen3_next", "mamba2", "falcon", "deberta-v2"),
    *("modernbert", "fnet", "bart", "whisper", "clip", "segformer", "convnext_tiny", "swin_v2_t"),
    *("densenet121", "lraspp_mobilenet_v3_large", "r2plus1d_18", "poolformer_s12", "mixer_s32_224"),
]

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


def models(names, *quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.full) for name in names]


def example(name):
    model, args, kwargs = harness.without_dropout(name)
    # One input of a ReLU is 5e-8. In float32, rounding flips it, and a gradient moves by 0.7%.
    return model.double() if name == "opt" else model, args, kwargs


# Only a model with batch norm is allowed that much.
as_verify_does = functools.partial(harness.check_numbers, limit=5e-2)


def trains(client, name, mesh, budget=None, check=as_verify_does, **options):
    build = functools.partial(example, name)
    plan = harness.make_plan(client, build, mesh, budget, **options)
    assert plan.warnings == []
    check(build, plan)
    return plan.proto.program


def ops(program):
    return {node.op for graph in program.graphs for node in graph.nodes}


def placement(program, suffix):
    return next(p.placement for p in program.parameters if p.input.name.endswith(suffix))


@pytest.mark.parametrize("name", models([*zoo.RUNNABLE, *SWEEP], "unet"))
def test_a_model_trains_on_2x2_in_60_percent_of_its_peak(client, name):
    trains(client, name, (2, 2), 0.6)


@pytest.mark.parametrize("name", models(MEGATRON, "llama", "mixtral"))
def test_a_transformer_trains_with_tensor_parallelism(client, name):
    program = trains(client, name, (2, 2), check=harness.check, pins=tensor_parallel(name))
    row = placement(program, f".{MEGATRON[name][1].split()[0]}.weight")
    assert [axis.WhichOneof("kind") for axis in row] == [None, "split"]
    if name == "gpt2":  # Each device has its heads' queries, keys and values.
        assert placement(program, "c_attn.weight")[1].split.blocks == 3


@pytest.mark.parametrize("name", models(["llama", "gpt2", "gemma3", "mixtral", "opt"], "llama"))
def test_a_decoder_trains_with_a_split_sequence(client, name):
    hidden, queries = ("RS01R", "RRS01R") if name == "llama" else ("S0S1R", "S0RS1R")
    pins = {"*attn": {"input": hidden, "queries": queries}}
    program = trains(client, name, (2, 2), check=harness.check, pins=pins)
    # A window's mask is an operand, and is split like any other.
    assert ("meshplan.causal_attention" in ops(program)) == (name != "gemma3")


@pytest.mark.full
@pytest.mark.parametrize("mesh", [(3,), (2, 2, 2)], ids=str)
@pytest.mark.parametrize("name", ["llama", "mixtral", "bert", "vit", "unet"])
def test_a_model_trains_on_other_meshes(client, name, mesh):
    trains(client, name, mesh, "min", optimizer="sgd")


@pytest.mark.parametrize("keep", ["matmul", "input"])
@pytest.mark.parametrize("name", models(["mixtral", "unet", "lstm"]))
def test_lowered_and_fused_ops_can_be_recomputed(client, name, keep):
    trains(client, name, (2, 2), pins={"*": {"keep": keep}}, optimizer="sgd")
