"""The parts of transformers' models that capture replaces."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention


def gated(experts: Any, projected: Tensor) -> Tensor:
    """What a module of experts does between its two matrix products."""
    result: Tensor = experts._apply_gate(projected)
    return result


def output_norm(experts: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    """What some experts apply to their results before the gates, given each row's expert."""
    has_norm = getattr(experts, "has_post_expert_norm", False)
    return experts._apply_post_expert_norm if has_norm else None


@contextlib.contextmanager
def patched_for_capture(
    model: nn.Module,
    is_tracing: Callable[..., bool],
    experts: Callable[..., Tensor],
    wrap_balancing_loss: Callable[[Any], Any],
) -> Iterator[None]:
    """Replaces the functions of transformers that behave differently under a trace.

    Args:
        is_tracing: Tells the code for attention masks whether a tensor's values cannot be read.
        experts: Runs in place of the `grouped_mm` implementation of experts.
        wrap_balancing_loss: Is given a router's balancing loss, and returns its replacement.
    """
    with contextlib.ExitStack() as stack:

        def replace(module: object, name: str, value: Any) -> None:
            if hasattr(module, name):
                stack.enter_context(mock.patch.object(module, name, value))

        masking = sys.modules.get("transformers.masking_utils")
        replace(masking, "is_tracing", is_tracing)
        replace(
            masking, "fast_all", lambda mask: not is_tracing(mask) and mask.sum() == mask.numel()
        )
        replace(masking, "is_torchdynamo_exporting", lambda: False)
        if masking is not None:
            makers = masking.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping
            stack.enter_context(mock.patch.dict(makers, sdpa=_without_vmap(makers["sdpa"])))
            replace(masking, "sdpa_mask", _without_vmap(masking.sdpa_mask))
        if (modeling := sys.modules.get("transformers.modeling_utils")) is not None:
            attentions = modeling.ALL_ATTENTION_FUNCTIONS._global_mapping
            flex = functools.partial(_with_sinks, attentions["flex_attention"])
            stack.enter_context(mock.patch.dict(attentions, flex_attention=flex))
        moe = sys.modules.get("transformers.integrations.moe")
        known = getattr(getattr(moe, "ExpertsInterface", None), "_global_mapping", {})
        # With gradients, "auto" chooses "grouped_mm".
        replaced = dict.fromkeys(known.keys() & {"grouped_mm", "auto"}, experts)
        stack.enter_context(mock.patch.dict(known, replaced))
        for module in {sys.modules.get(type(each).__module__) for each in model.modules()}:
            if balance := getattr(module, "load_balancing_loss_func", None):
                replace(module, "load_balancing_loss_func", wrap_balancing_loss(balance))
            # It turns autocast off only if that is on, and a precision is chosen after capture.
            replace(module, "maybe_autocast", torch.autocast)
            # Some models keep a second algorithm for exporters.
            if hasattr(module, "is_torchdynamo_exporting"):
                replace(module, "is_torchdynamo_exporting", lambda: False)
                replace(module, "is_torchdynamo_compiling", lambda: False)
        yield


@contextlib.contextmanager
def with_recurrences(
    model: nn.Module, wrappers: Mapping[str, Callable[[Any], Any]]
) -> Iterator[None]:
    """A wrapper takes a function that carries a state along a sequence, and returns another."""
    kinds = {
        "torch_chunk_gated_delta_rule": "gated delta rule",
        "chunk_gated_delta_rule": "gated delta rule",  # Older layers hold it themselves.
        "chunk_kimi_delta_attention": "gated delta rule",
        "mamba_selective_scan": "mamba",
        "mamba2_chunk_scan": "mamba2",
        "rwkv_linear_attention": "rwkv",
        "_rnn_scan": "griffin",
    }
    layers = [x for x in model.modules() if type(x).__module__.startswith("transformers.models.")]
    with contextlib.ExitStack() as stack:
        for holder in (*layers, *{sys.modules[type(x).__module__] for x in layers}):
            for name, kind in kinds.items():
                if stock := getattr(holder, name, None):
                    stack.enter_context(mock.patch.object(holder, name, wrappers[kind](stock)))
        yield


def _with_sinks(
    stock: Callable[..., Any], module: Any, query: Tensor, *rest: Any, **given: Any
) -> Any:
    """transformers refuses attention sinks on the CPU, and every trace is on the CPU."""
    is_special = any(given.get(name) for name in ("dropout", "softcap")) or len(rest) != 3
    if given.get("s_aux") is None or is_special or not isinstance(rest[2], BlockMask):
        return stock(module, query, *rest, **given)
    key, value, mask = rest
    result, lse = flex_attention(
        query, key, value, None, mask, given.get("scaling"), enable_gqa=True, return_lse=True
    )
    # A sink is one more key, with the head's own score and no value.
    share = torch.sigmoid(lse - given["s_aux"].view(1, -1, 1)).to(result.dtype)
    return (result * share.unsqueeze(-1)).transpose(1, 2).contiguous(), None


def _without_vmap(make_mask: Callable[..., Any]) -> Callable[..., Any]:
    """A trace cannot hold `vmap`. transformers' own functions of positions also broadcast."""

    def is_own(function: Any) -> bool:
        return getattr(function, "__module__", "").startswith("transformers.") and all(
            map(is_own, inspect.getclosurevars(function).nonlocals.get("mask_functions", ()))
        )

    @functools.wraps(make_mask)
    def make(*args: Any, **given: Any) -> Any:
        if given.get("use_vmap") and is_own(given.get("mask_function")):
            given["use_vmap"] = False
        return make_mask(*args, **given)

    return make
