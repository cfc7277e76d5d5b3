"""Derives a plan's options from a trainer's arguments, and refuses those that it cannot honour."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from meshplan._errors import InvalidRequest, require
from meshplan._model.optimizers import name_of

_PLANS_JOB = "the plan decides how the model is split and stored"
# Why an argument must be left unset.
_REFUSED = {
    "fp16": "a plan has no scale for the loss. Use bf16",
    "deepspeed": _PLANS_JOB,
    "fsdp": _PLANS_JOB,
    "parallelism_config": _PLANS_JOB,
    "auto_find_batch_size": "the plan fits the batch by accumulating and recomputing",
    "use_liger_kernel": "its kernels cannot be captured. Use torch_compile",
    "activation_offloading": "give `trainer` a host_memory, and the plan chooses what to offload",
    "precompute_ref_log_probs": "it needs the whole model on one device",
    "bf16_full_eval": "it would round the weights that are trained",
    "fp16_full_eval": "it would round the weights that are trained",
    "save_on_each_node": "all ranks must share the folder",
    "enable_jit_checkpoint": "one rank cannot save alone",
}
_SET_BY_TRAINER = ("args", "loss", "outputs", "evaluation", "accumulate", "batch", "seq")


def check_options(options: Mapping[str, Any]) -> None:
    for name in _SET_BY_TRAINER:
        require(name not in options, f"{name} follows from the trainer, and cannot be given")


def check_arguments(args: Any, model: Any) -> None:
    """`args` are its `TrainingArguments`."""
    for name, why in _REFUSED.items():
        require(not getattr(args, name, None), f"{name} cannot be used under a plan: {why}")
    require(model is not None, "model_init cannot be used under a plan: give a model")
    require(
        not getattr(model, "is_quantized", False),
        "a model with a quantization_config cannot be planned: load it in bfloat16",
    )
    require(
        args.n_gpu <= 1,
        "the trainer would run DataParallel: start a process for each GPU, as torchrun does",
    )
    require(
        args.average_tokens_across_devices or args.world_size == 1,
        "average_tokens_across_devices must be True, since the ranks compute one loss",
    )
    require(
        getattr(args, "train_sampling_strategy", None) != "batch_rebalance",
        "train_sampling_strategy cannot be 'batch_rebalance', whose batches have no largest one",
    )


def options_of(trainer: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `parallelize` that do not depend on the batch."""
    args = trainer.args
    options = {"seed": args.seed, "compile": args.torch_compile, **given}
    if "optimizer" not in given:
        options["optimizer"] = _kind_of(unwrapped(trainer.optimizer))
    if args.bf16 and all(x.dtype == torch.float32 for x in trainer.model.parameters()):
        options.setdefault("precision", "bf16-mixed")
    if "weights" in given and not isinstance(given["weights"], Mapping):
        options["weights"] = {"model": given["weights"]}
    return options


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """Without the accelerator's wrappers."""
    inner = getattr(optimizer, "optimizer", None)
    return unwrapped(inner) if isinstance(inner, Optimizer) else optimizer


def _kind_of(optimizer: Optimizer) -> str:
    if name := name_of(optimizer):
        return name
    kind = type(optimizer)
    raise InvalidRequest(
        f"optim: a plan does not know the memory of {kind.__module__}.{kind.__name__}. Use AdamW, "
        "or if it runs on DTensors give `trainer` the nearest optimizer="
    )
