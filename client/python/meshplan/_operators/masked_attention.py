"""`meshplan::masked_attention`: attention in which each query sees one run of the keys.

Causal masks, sliding windows and packed documents are all such runs, and padding takes single keys
out of them. So the operator needs two integers for each query and a flag for each key, where a
dense mask has one for each pair. A query that sees no key gives zeros, as in PyTorch.

    query, key, value   (rows, heads, positions, width). Heads may share keys and values.
    first, end          (rows or 1, queries), int32. A query sees keys `first` to `end` - 1.
    keys                (rows or 1, keys), bool, or None. No query sees one that is false.
    groups              (rows or 1, queries), int64, or None. With it, `keys` is int64 too, and a
                        query sees only those that are equal to its group.
    is_causal, window, document_length
                        They describe those runs to the planner's time model, and change no result.

Forward and backward are each one kernel: FlexAttention on CUDA, and on the CPU PyTorch's fused
attention for some queries at a time. The server's workspace for them follows this file.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from meshplan._torch import flex

_aten = torch.ops.aten
_RUN = 256  # The queries that the CPU takes at a time.
ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor first, Tensor end, Tensor? keys, "
    "Tensor? groups, float? scale, bool is_causal, int window, int document_length"
)


def define(
    library: torch.library.Library,
    overload: str,
    arguments: str,
    forward: Callable[..., Any],
    backward: Callable[..., Any],
) -> None:
    """Defines the operator with these kernels. `overload` is empty, or like ".checked"."""
    name, of_backward = (f"masked_attention{x}{overload}" for x in ("", "_backward"))
    library.define(f"{name}({arguments}) -> (Tensor, Tensor)")
    library.define(
        f"{of_backward}(Tensor grad_out, Tensor out, Tensor logsumexp, {arguments})"
        " -> (Tensor, Tensor, Tensor)"
    )
    library.impl(name, forward, "CompositeExplicitAutograd")
    library.impl(of_backward, backward, "CompositeExplicitAutograd")
    kernel = getattr(torch.ops.meshplan.masked_attention_backward, overload[1:] or "default")

    def gradients(ctx: Any, gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:
        return *kernel(gradient, *ctx.saved_tensors, *ctx.numbers), *[None] * (4 + len(ctx.numbers))

    name = f"{library.ns}::{name}"
    torch.library.register_fake(name, empty_results, lib=library)
    torch.library.register_autograd(name, gradients, setup_context=_save, lib=library)


def register(library: torch.library.Library) -> None:
    define(library, "", ARGUMENTS, forward, backward)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:7])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.numbers = inputs[7:]


def empty_results(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows, heads, queries = query.shape[:3]
    wide = torch.promote_types(query.dtype, torch.float32)
    out = query.new_empty((rows, queries, heads, value.size(3))).transpose(1, 2)
    return out, query.new_empty((rows, heads, queries), dtype=wide)


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first: Tensor,
    end: Tensor,
    keys: Tensor | None,
    groups: Tensor | None,
    scale: float | None,
    *_: Any,
) -> tuple[Tensor, Tensor]:
    if query.is_cuda and query.numel():
        return flex.forward(
            flex.Kernel(scale_of(query, scale)), query, key, value, first, end, keys, groups
        )
    out, logsumexp = empty_results(query, key, value)
    for own, seen, mask in query_runs(query, first, end, keys, groups, _RUN):
        out[own], logsumexp[own] = _aten._scaled_dot_product_flash_attention_for_cpu(
            query[own], key[seen], value[seen], attn_mask=mask, scale=scale
        )
        del mask
    return out, logsumexp


def backward(
    gradient: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first: Tensor,
    end: Tensor,
    keys: Tensor | None,
    groups: Tensor | None,
    scale: float | None,
    *_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    if query.is_cuda and query.numel():
        operands = gradient, None, out, logsumexp, query, key, value, first, end, keys, groups
        of_query, of_key, of_value = flex.backward(flex.Kernel(scale_of(query, scale)), *operands)
        return of_query, of_key, of_value
    of_query = torch.empty_like(query)
    of_key, of_value = (torch.zeros_like(x, dtype=logsumexp.dtype) for x in (key, value))
    for own, seen, mask in query_runs(query, first, end, keys, groups, _RUN):
        parts = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(gradient[own], query[own], key[seen], value[seen], out[own], logsumexp[own]),
            dropout_p=0.0,
            is_causal=False,
            attn_mask=mask,
            scale=scale,
        )
        of_query[own] = parts[0]
        of_key[seen].add_(parts[1])
        of_value[seen].add_(parts[2])
        del mask, parts
    return of_query, of_key.to(key.dtype), of_value.to(value.dtype)


def scale_of(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.size(3)) if scale is None else scale


def query_runs(
    query: Tensor, first: Tensor, end: Tensor, keys: Tensor | None, groups: Tensor | None, run: int
) -> Iterator[tuple[Any, Any, Tensor]]:
    """Yields an index for `run` queries, one for the keys that any sees, and their mask."""
    everything = slice(None)
    rows = max(len(x) for x in (first, end, keys, groups) if x is not None)
    for start in range(0, query.size(2) if query.numel() else 0, run):
        own = slice(start, start + run)
        stop = max(int(end[:, own].max()), 1)
        seen = slice(min(int(first[:, own].min()), stop - 1), stop)
        positions = torch.arange(seen.start, seen.stop, dtype=first.dtype, device=first.device)
        mask = query.new_zeros((rows, 1, first[:, own].size(1), len(positions)))
        mask.masked_fill_(positions < first[:, None, own, None], -math.inf)
        mask.masked_fill_(positions >= end[:, None, own, None], -math.inf)
        if keys is not None:
            wanted = True if groups is None else groups[:, None, own, None]
            mask.masked_fill_(keys[:, None, None, seen] != wanted, -math.inf)
        yield (everything, everything, own), (everything, everything, seen), mask
        del mask
