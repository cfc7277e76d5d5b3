"""The expected options are written from the stacks' sources, at the versions that settings name."""

import json
import shlex
from argparse import Namespace

import pytest

import meshplan
from meshplan.v1 import plan_pb2

ONES = {"dp": 1, "fsdp": 1, "cp": 1, "tp": 1, "pp": 1, "interleave": 1, "recompute": "none"}


def plan_for(target, first_modules=(), **layout):
    """Of a model with 8 layers, in 4 micro-batches of 2 rows."""
    names = ["model.embed_tokens.weight", *(f"model.layers.{i}.mlp.0.weight" for i in range(8))]
    program = {
        "inputs": [{"kind": "INPUT_KIND_USER", "type": {"shape": [64, 512]}}],
        "parameters": [{"input": {"name": name, "type": {"dtype": "float32"}}} for name in names],
    }
    proto = plan_pb2.Plan(
        target=target,
        layout=ONES | {"micro_batch": 2} | layout,
        micro_batches=4,
        optimizer="adamw",
        precision={
            "compute_dtype": "bfloat16",
            "master_dtype": "float32",
            "reduce_dtype": "float32",
        },
        stages=[{"first_module": name} for name in first_modules],
        program=program,
    )
    return meshplan.Plan(proto)


def test_torchtitan():
    cuts = ["model.embed_tokens", "model.layers.5.self_attn"]
    plan = plan_for("torchtitan", cuts, dp=2, fsdp=4, tp=2, pp=2)
    settings, scope = plan.settings(), {}
    exec(settings["text"], scope)
    config = scope["planned"](Namespace(training=Namespace(), parallelism=Namespace()))
    assert {k: x and vars(x) for k, x in vars(config).items()} == settings["options"]
    assert settings["options"] == {
        "training": {
            "num_tokens_per_microbatch_per_dp_rank": 2 * 512,
            "num_tokens_per_train_step": 64 * 512,
            "max_context_length": 512,
            "dtype": "float32",
            "mixed_precision_param": "bfloat16",
        },
        "parallelism": {
            "data_parallel_replicate_degree": 2,
            "data_parallel_shard_degree": 4,
            "tensor_parallel_degree": 2,
            "context_parallel_degree": 1,
            "pipeline_parallel_degree": 2,
            "pipeline_parallel_schedule": "1F1B",
            "num_pp_microbatches": 4,
            "pipeline_parallel_module_fqns_per_model_part": [
                ["tok_embeddings", "layers.0", "layers.1", "layers.2", "layers.3", "layers.4"],
                ["layers.5", "layers.6", "layers.7", "norm", "lm_head"],
            ],
            "fsdp_reshard_after_forward": "always",
        },
        "activation_remat": None,
    }
    assert "Settings for torchtitan v0.4.0" in str(plan)


def test_megatron():
    cuts = ["model.embed_tokens", "model.layers.2", "model.layers.5.self_attn", "lm_head"]
    layout = {"dp": 8, "zero": 1, "tp": 2, "pp": 2, "interleave": 2, "sequence_parallel": True}
    plan = plan_for("megatron", cuts, recompute="full", **layout)
    text = plan.settings()["text"]
    assert "export CUDA_DEVICE_MAX_CONNECTIONS=1" in str(plan)
    assert shlex.split(text.replace("\\\n", "")) == shlex.split("""
        --tensor-model-parallel-size 2 --context-parallel-size 1 --pipeline-model-parallel-size 2
        --micro-batch-size 2 --global-batch-size 64 --seq-length 512 --sequence-parallel
        --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --bf16
        --pipeline-model-parallel-layout Et*2|t*3|t*3|L
        --recompute-granularity full --recompute-method uniform --recompute-num-layers 1""")


def test_deepspeed():
    settings = plan_for("deepspeed", dp=8, zero=2, tp=2, recompute="full").settings()
    assert json.loads(settings["text"]) == {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 4,
        "zero_optimization": {"stage": 2, "overlap_comm": True},
        "communication_data_type": "fp32",
        "bf16": {"enabled": True},
        "tensor_parallel": {"autotp_size": 2},
    }
    assert "gradient_checkpointing_enable" in settings["notes"][0]


def test_a_plan_without_a_target_has_none():
    with pytest.raises(meshplan.InvalidRequest, match="target"):
        plan_for("").settings()
