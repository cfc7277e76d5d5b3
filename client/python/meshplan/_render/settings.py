"""Translates a plan's standard layout into the options of torchtitan, Megatron or DeepSpeed.

The server decides what a layout means and whether a stack can run it. This module only spells it in
each stack's terms, for the versions in `_STACKS`.
"""

import itertools
import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from meshplan._errors import InvalidRequest
from meshplan.v1 import graph_pb2, plan_pb2

Options = dict[str, Any]

_COMPILED = "The figures are for compiled layers, which these options do not turn on."
_OVERLAP = (
    "The figures are for collectives beside their products, which these options do not turn on."
)
# torchtitan's classes, by recomputation. Its default is the nearest to what older plans may have.
_REMAT = {"none": None, "full": "FullActivationRematConfig"}
_REMAT |= {"selective_op": "DefaultActivationRematConfig"}
_SHORT_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def stack_settings(plan: plan_pb2.Plan) -> dict[str, Any]:
    if plan.target not in _STACKS:
        raise InvalidRequest(f"only a plan with a target has settings: {', '.join(_STACKS)}")
    stack, job = _STACKS[plan.target], _Job(plan)
    options = stack.options(job)
    return {
        "target": plan.target,
        "version": stack.version,
        "options": options,
        "text": stack.text(options),
        "notes": [
            *stack.notes(job),
            *[_COMPILED] * plan.compile,
            *[_OVERLAP] * plan.layout.overlap,
        ],
    }


class _Job:
    """What the stacks ask about, as far as it is not in the layout."""

    def __init__(self, plan: plan_pb2.Plan) -> None:
        self.layout = plan.layout
        self.optimizer = plan.optimizer
        self.micro_batches = plan.micro_batches
        self.global_batch = (
            plan.layout.micro_batch * plan.micro_batches * plan.layout.dp * plan.layout.fsdp
        )
        self._plan = plan
        user_shapes = [
            each.type.shape
            for each in plan.program.inputs
            if each.kind == graph_pb2.INPUT_KIND_USER
        ]
        self.seq = next((shape[1] for shape in user_shapes if len(shape) > 1), None)
        stored = next((each.input.type.dtype for each in plan.program.parameters), "float32")
        self.compute_dtype = plan.precision.compute_dtype or stored
        self.master_dtype = plan.precision.master_dtype or stored
        self.reduce_dtype = plan.layout.reduce_dtype or plan.precision.reduce_dtype or stored

    def stage_layers(self) -> list[range]:
        """The numbers of each stage's layers."""
        names = (each.input.name for each in self._plan.program.parameters)
        count = 1 + max((_layer(name, -1) for name in names), default=-1)
        starts = [_layer(stage.first_module, count) for stage in self._plan.stages[1:]]
        return list(itertools.starmap(range, itertools.pairwise([0, *starts, count])))


def _layer(name: str, default: int) -> int:
    return next((int(part) for part in name.split(".") if part.isdecimal()), default)


def _torchtitan(job: _Job) -> Options:
    layout, seq = job.layout, job.seq or 1
    parallelism: Options = {
        "data_parallel_replicate_degree": layout.dp,
        "data_parallel_shard_degree": layout.fsdp,
        "tensor_parallel_degree": layout.tp,
        "context_parallel_degree": layout.cp,
        "pipeline_parallel_degree": layout.pp,
    }
    if layout.ep > 1:
        parallelism["expert_parallel_degree"] = layout.ep
    if layout.pp > 1:
        parts = [[f"layers.{layer}" for layer in layers] for layers in job.stage_layers()]
        parts[0].insert(0, "tok_embeddings")
        parts[-1] += ["norm", "lm_head"]
        parallelism |= {
            "pipeline_parallel_schedule": "Interleaved1F1B" if layout.interleave > 1 else "1F1B",
            "num_pp_microbatches": job.micro_batches,
            "pipeline_parallel_module_fqns_per_model_part": parts,
            "fsdp_reshard_after_forward": "always",  # In a pipeline, its default is never.
        }
    training = {
        "num_tokens_per_microbatch_per_dp_rank": layout.micro_batch * seq,
        "num_tokens_per_train_step": job.global_batch * seq,
        "max_context_length": seq,
        "dtype": job.master_dtype,
        "mixed_precision_param": job.compute_dtype,
    }
    remat = _REMAT[layout.recompute]
    return {"training": training, "parallelism": parallelism, "activation_remat": remat}


def _torchtitan_notes(job: _Job) -> list[str]:
    notes = [f"Build the recipe's model for a max_context_length of {job.seq}."]
    if job.layout.cp > 1:
        notes.append(
            "Apply a ContextParallelTransform, with the AllGatherKV form of its attention."
        )
    return notes


def _as_recipe(options: Options) -> str:
    """A function to call on the `Trainer.Config` of a recipe."""
    remat, lines = options["activation_remat"], ["def planned(config):"]
    for table in "training", "parallelism":
        lines += [f"    config.{table}.{key} = {x!r}" for key, x in options[table].items()]
    lines += [f"    config.activation_remat = {remat and f'{remat}()'}", "    return config"]
    imports = [f"from torchtitan.distributed.activation_remat import {remat}", "", ""]
    return "\n".join(imports * bool(remat) + lines)


def _megatron(job: _Job) -> Options:
    layout = job.layout
    options: Options = {
        "--tensor-model-parallel-size": layout.tp,
        "--context-parallel-size": layout.cp,
        "--pipeline-model-parallel-size": layout.pp,
        "--expert-model-parallel-size": layout.ep,
        "--moe-token-dispatcher-type": layout.ep and "alltoall",
        "--moe-grouped-gemm": layout.ep > 1 and job.compute_dtype == "bfloat16",
        "--micro-batch-size": layout.micro_batch,
        "--global-batch-size": job.global_batch,
        "--seq-length": job.seq,
        "--sequence-parallel": layout.sequence_parallel,
        "--use-distributed-optimizer": layout.zero > 0,
        "--overlap-grad-reduce": layout.dp > 1,
        "--overlap-param-gather": layout.zero > 0 and layout.dp > 1,
        "--bf16": job.compute_dtype == "bfloat16",
        "--fp16": job.compute_dtype == "float16",
        "--grad-reduce-in-bf16": job.reduce_dtype == "bfloat16",
    }
    if job.optimizer == "sgd":
        options |= {"--optimizer": "sgd", "--sgd-momentum": "0"}
    if layout.pp > 1:  # It interleaves if this has more stages than the pipeline has ranks.
        stages = "|".join(f"t*{len(layers)}" if layers else "" for layers in job.stage_layers())
        options["--pipeline-model-parallel-layout"] = f"E{stages}L"
    if layout.recompute == "selective_attention":
        options["--recompute-granularity"] = "selective"
    elif layout.recompute == "full":
        options["--recompute-granularity"] = "full"
        options |= {"--recompute-method": "uniform", "--recompute-num-layers": 1}
    return {flag: value for flag, value in options.items() if value}


def _megatron_notes(job: _Job) -> list[str]:
    """To overlap these collectives, it needs kernels to start in the order of their launch."""
    return ["export CUDA_DEVICE_MAX_CONNECTIONS=1"] * (job.layout.tp * job.layout.cp > 1)


def _deepspeed(job: _Job) -> Options:
    layout = job.layout
    options: Options = {
        "train_batch_size": job.global_batch,
        "train_micro_batch_size_per_gpu": layout.micro_batch,
        "gradient_accumulation_steps": job.micro_batches,
        "zero_optimization": {"stage": layout.zero},
        "communication_data_type": _SHORT_DTYPES.get(job.reduce_dtype, "fp32"),
    }
    if layout.zero > 0:
        options["zero_optimization"]["overlap_comm"] = True
    if layout.zero > 0 and job.optimizer not in ("adamw", "adamw-fused", "none"):
        options["zero_allow_untested_optimizer"] = True
    if job.compute_dtype in ("bfloat16", "float16"):
        options[_SHORT_DTYPES[job.compute_dtype]] = {"enabled": True}
    if layout.tp > 1:
        options["tensor_parallel"] = {"autotp_size": layout.tp}
        del options["train_batch_size"]  # It is first checked as if all ranks had other rows.
    return options


def _deepspeed_notes(job: _Job) -> list[str]:
    if job.layout.recompute != "full":
        return []
    return [
        "No option makes DeepSpeed recompute. Checkpoint each layer in the model, as "
        "Hugging Face's model.gradient_checkpointing_enable() does."
    ]


def _as_flags(options: Options) -> str:
    flags = ([flag] if value is True else [flag, str(value)] for flag, value in options.items())
    return " \\\n".join(map(shlex.join, flags))


@dataclass(frozen=True)
class _Stack:
    version: str
    options: Callable[[_Job], Options]
    text: Callable[[Options], str]  # As its users write them.
    notes: Callable[[_Job], list[str]]  # What no option can say.


_STACKS = {
    "torchtitan": _Stack("v0.4.0", _torchtitan, _as_recipe, _torchtitan_notes),
    "megatron": _Stack("core_v0.21.0", _megatron, _as_flags, _megatron_notes),
    "deepspeed": _Stack(
        "v0.20.4", _deepspeed, lambda options: json.dumps(options, indent=2), _deepspeed_notes
    ),
}
