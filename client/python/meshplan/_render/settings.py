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
        "notes": [*stack.notes(job), *[_COMPILED] * plan.compile],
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
    layout = job.layout
    parallelism: Options = {
        "data_parallel_replicate_degree": layout.dp,
        "data_parallel_shard_degree": layout.fsdp,
        "tensor_parallel_degree": layout.tp,
        "context_parallel_degree": layout.cp,
        "pipeline_parallel_degree": layout.pp,
    }
    if layout.pp > 1:
        parts = [[f"layers.{layer}" for layer in layers] for layers in job.stage_layers()]
        parts[0].insert(0, "tok_embeddings")
        parts[-1] += ["norm", "output"]
        parallelism |= {
            "pipeline_parallel_schedule": "Interleaved1F1B" if layout.interleave > 1 else "1F1B",
            "pipeline_parallel_microbatch_size": layout.micro_batch,
            "module_fqns_per_model_part": parts,
            "fsdp_reshard_after_forward": "always",  # In a pipeline, its default is never.
        }
    training = {
        # A pipeline cuts the local batch into micro-batches. Without one, it is the micro-batch.
        "local_batch_size": layout.micro_batch * (job.micro_batches if layout.pp > 1 else 1),
        "global_batch_size": job.global_batch,
        **({"seq_len": job.seq} if job.seq else {}),
        "dtype": job.master_dtype,
        "mixed_precision_param": job.compute_dtype,
    }
    checkpoint = {"mode": layout.recompute}
    if layout.recompute == "selective_op":
        checkpoint = {"mode": "selective", "selective_ac_option": "op"}
    return {"training": training, "parallelism": parallelism, "activation_checkpoint": checkpoint}


def _megatron(job: _Job) -> Options:
    layout = job.layout
    options: Options = {
        "--tensor-model-parallel-size": layout.tp,
        "--context-parallel-size": layout.cp,
        "--pipeline-model-parallel-size": layout.pp,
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
    if job.compute_dtype in ("bfloat16", "float16"):
        options[_SHORT_DTYPES[job.compute_dtype]] = {"enabled": True}
    if layout.tp > 1:
        options["tensor_parallel"] = {"autotp_size": layout.tp}
    return options


def _deepspeed_notes(job: _Job) -> list[str]:
    if job.layout.recompute != "full":
        return []
    return [
        "No option makes DeepSpeed recompute. Checkpoint each layer in the model, as "
        "Hugging Face's model.gradient_checkpointing_enable() does."
    ]


def _as_toml(options: Options) -> str:
    # JSON writes these numbers, strings and lists as TOML does.
    tables = (
        "\n".join([f"[{name}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())])
        for name, table in options.items()
    )
    return "\n\n".join(tables)


def _as_flags(options: Options) -> str:
    flags = ([flag] if value is True else [flag, str(value)] for flag, value in options.items())
    return " \\\n".join(map(shlex.join, flags))


@dataclass(frozen=True)
class _Stack:
    version: str
    options: Callable[[_Job], Options]
    text: Callable[[Options], str]  # As its users write them.
    notes: Callable[[_Job], list[str]] = lambda _: []  # What no option can say.


_STACKS = {
    "torchtitan": _Stack("v0.2.2", _torchtitan, _as_toml),
    "megatron": _Stack("core_v0.19.0", _megatron, _as_flags),
    "deepspeed": _Stack(
        "v0.19.5", _deepspeed, lambda options: json.dumps(options, indent=2), _deepspeed_notes
    ),
}
