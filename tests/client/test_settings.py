"""The expected options are written from the stacks' sources, at the versions that settings name."""

import json
import shlex
import tomllib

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
    plan = plan_for("torchtitan", cuts, dp=2, fsdp=4, tp=2, pp=2, recompute="selective_op")
    settings = plan.settings()
    assert tomllib.loads(settings["text"]) == settings["options"]
    assert settings["options"] == {
        "training": {
            "local_batch_size": 8,
            "global_batch_size": 64,
            "seq_len": 512,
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
            "pipeline_parallel_microbatch_size": 2,
            "module_fqns_per_model_part": [
                ["tok_embeddings", "layers.0", "layers.1", "layers.2", "layers.3", "layers.4"],
                ["layers.5", "layers.6", "layers.7", "norm", "output"],
            ],
            "fsdp_reshard_after_forward": "always",
        },
        "activation_checkpoint": {"mode": "selective", "selective_ac_option": "op"},
    }
    assert "Settings for torchtitan v0.2.2" in str(plan)


def test_without_a_pipeline_torchtitans_local_batch_is_the_micro_batch():
    training = plan_for("torchtitan", fsdp=8).settings()["options"]["training"]
    assert (training["local_batch_size"], training["global_batch_size"]) == (2, 64)


def test_megatron():
    cuts = ["model.embed_tokens", "model.layers.2", "model.layers.5.self_attn", "lm_head"]
    layout = {"dp": 8, "zero": 1, "tp": 2, "pp": 2, "interleave": 2, "sequence_parallel": True}
    text = plan_for("megatron", cuts, recompute="full", **layout).settings()["text"]
    assert shlex.split(text.replace("\\\n", "")) == shlex.split("""
        --tensor-model-parallel-size 2 --context-parallel-size 1 --pipeline-model-parallel-size 2
        --micro-batch-size 2 --global-batch-size 64 --seq-length 512 --sequence-parallel
        --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --bf16
        --pipeline-model-parallel-layout Et*2|t*3|t*3|L
        --recompute-granularity full --recompute-method uniform --recompute-num-layers 1""")


def test_deepspeed():
    settings = plan_for("deepspeed", dp=8, zero=2, tp=2, recompute="full").settings()
    assert json.loads(settings["text"]) == {
        "train_batch_size": 64,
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
