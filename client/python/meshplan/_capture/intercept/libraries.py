"""Patches transformers and PyTorch's layers while a model is traced.

Some of their code notices a trace and takes a slower path, and some cannot be traced or sharded.
Each replacement computes what the original does in eager training.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meshplan._capture.intercept.lazy_rows import LazyList
from meshplan._capture.tracing import folding, markers
from meshplan._torch.huggingface import tracing as hf_tracing
from meshplan._torch.huggingface import vision
from meshplan._torch.huggingface import weights as hf_weights
from meshplan._torch.modules import BatchNorm
from meshplan._torch.tracing import with_fake_kernel


@contextlib.contextmanager
def as_in_training(model: nn.Module) -> Iterator[None]:
    """Surrounds a trace of `model`, and undoes its patches afterwards."""
    # A batch norm without a momentum reads its count of batches in Python.
    forward = _with_cumulative_average(BatchNorm.forward)
    with (
        hf_tracing.patched_for_capture(model, _is_unknown, _routed_experts, _marked),
        vision.listing_features(model, LazyList),
        # PyTorch's check of a fake grouped product is stricter than its kernels are.
        with_fake_kernel(torch.ops.aten._grouped_mm.default, _fake_grouped_mm),
        mock.patch.object(BatchNorm, "forward", forward),
        contextlib.ExitStack() as stack,
    ):
        # A cache of keys and values serves only generation.
        for config in (vars(module).get("config") for module in model.modules()):
            if getattr(config, "use_cache", None) is True:
                stack.enter_context(mock.patch.object(config, "use_cache", False))
        yield


def keeps_float32(model: nn.Module) -> Callable[[str], bool]:
    """Whether transformers holds the module of this path in float32, whatever the model's dtype."""
    names = {x for each in model.modules() for x in hf_weights.float32_submodules(each)}
    return lambda path: any(f".{name}." in f".{path}." for name in names)


def _with_cumulative_average(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(stock)
    def forward(norm: Any, input: Tensor) -> Tensor:
        if not (norm.training and norm.track_running_stats and norm.momentum is None):
            return stock(norm, input)
        with torch.no_grad():
            others = [dim for dim in range(input.ndim) if dim != 1]
            variance, mean = torch.var_mean(input.to(norm.running_mean.dtype), others)
            count = norm.num_batches_tracked.add_(1)
            norm.running_mean.add_((mean - norm.running_mean) / count)
            norm.running_var.add_((variance - norm.running_var) / count)
        return F.batch_norm(input, None, None, norm.weight, norm.bias, True, 0.0, norm.eps)

    return forward


def _marked(balancing_loss: Callable[..., Any]) -> Callable[..., Any]:
    """Marks the nodes of a router's balancing loss, which the planner treats specially."""

    def marked(*args: Any, **kwargs: Any) -> Any:
        markers.balancing(True, torch.device("cpu"))
        # The size of a `bincount` depends on the values, but no token has an unknown expert.
        with mock.patch.object(torch, "bincount", _count_experts):
            loss = balancing_loss(*args, **kwargs)
        markers.balancing(False, torch.device("cpu"))
        return loss

    return marked


def _is_unknown(tensor: Tensor | None = None) -> bool:
    """Stands in for transformers' `is_tracing`, and says yes only where values really are unknown.

    When traced, transformers builds a dense attention mask even if it is only causal. That rules
    out flash attention, and repeats grouped keys and values.
    """
    return tensor is not None and not folding.is_known(tensor)


def _count_experts(chosen: Tensor, minlength: int) -> Tensor:
    return (chosen.unsqueeze(1) == torch.arange(minlength, device=chosen.device)).sum(0)


def _routed_experts(module: Any, hidden: Tensor, experts: Tensor, gates: Tensor) -> Tensor:
    """What transformers' `grouped_mm` experts compute, as two calls of `routed_linear`.

    The original sorts all tokens of the batch, which no sharding rule could split.
    """

    def project(x: Tensor, name: str, gates: Tensor | None = None) -> Tensor:
        weight = getattr(module, name)
        weight = weight if module.is_transposed else weight.transpose(-2, -1)
        linear: Callable[..., Tensor] = torch.ops.meshplan.routed_linear
        if not module.has_bias:
            return linear(x, weight, experts, gates)
        rows: Tensor = linear(x, weight, experts) + getattr(module, f"{name}_bias")[experts]
        return rows if gates is None else (rows * gates.unsqueeze(-1)).sum(1)

    if module.has_gate:
        inner = hf_tracing.gated(module, project(hidden, "gate_up_proj").flatten(0, 1))
    else:
        inner = module.act_fn(project(hidden, "up_proj").flatten(0, 1))
    inner = inner.unflatten(0, experts.shape)
    if (norm := hf_tracing.output_norm(module)) is None:
        return project(inner, "down_proj", gates).to(hidden.dtype)
    rows = norm(project(inner, "down_proj").flatten(0, 1), experts.flatten())
    return (torch.unflatten(rows, 0, experts.shape) * gates.unsqueeze(-1)).sum(1).to(hidden.dtype)


def _fake_grouped_mm(
    mode: Any, op: Any, left: Tensor, right: Tensor, *rest: Any, **named: Any
) -> Any:
    with mode:
        if left.dtype == right.dtype == torch.bfloat16:
            return NotImplemented
        result = op(left.to(torch.bfloat16), right.to(torch.bfloat16), *rest, **named)
        return result.to(left.dtype)
