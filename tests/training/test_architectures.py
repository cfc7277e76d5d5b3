"""The zoo, and a part of the sweep, train on meshes as they do in one process."""

import functools

import pytest

from tests import zoo
from tests.marks import mostly_full
from tests.training import harness
from tests.training.models import MEGATRON, tensor_parallel
from tests.training.programs import ops, placement

SWEEP = [
    *("qwen3_moe", "deepseek_v3", "gpt_oss", "qwen3_next", "mamba2", "falcon", "deberta-v2"),
    *("modernbert", "fnet", "bart", "whisper", "clip", "segformer", "convnext_tiny", "swin_v2_t"),
    *("densenet121", "lraspp_mobilenet_v3_large", "r2plus1d_18", "poolformer_s12", "mixer_s32_224"),
]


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


@pytest.mark.parametrize("name", mostly_full([*zoo.RUNNABLE, *SWEEP], "unet"))
def test_a_model_trains_on_2x2_in_60_percent_of_its_peak(client, name):
    trains(client, name, (2, 2), 0.6)


@pytest.mark.parametrize("name", mostly_full(MEGATRON, "mixtral"))
def test_a_transformer_trains_with_tensor_parallelism(client, name):
    program = trains(client, name, (2, 2), check=harness.check, pins=tensor_parallel(name))
    row = placement(program, f".{MEGATRON[name][1].split()[0]}.weight")
    assert [axis.WhichOneof("kind") for axis in row] == [None, "split"]
    if name == "gpt2":  # Each device has its heads' queries, keys and values.
        assert placement(program, "c_attn.weight")[1].split.blocks == 3


@pytest.mark.parametrize(
    "name", mostly_full(["llama", "gpt2", "gemma3", "mixtral", "opt"], "llama")
)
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
@pytest.mark.parametrize("name", mostly_full(["mixtral", "unet", "lstm"]))
def test_lowered_and_fused_ops_can_be_recomputed(client, name, keep):
    trains(client, name, (2, 2), pins={"*": {"keep": keep}}, optimizer="sgd")


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("name", mostly_full(["whisper", "unet", "convnext_tiny"], "whisper"))
def test_the_peak_has_the_workspace_of_convolutions_without_measuring(client, name, budget):
    trains(client, name, (1,), budget, check=harness.check_peaks)
