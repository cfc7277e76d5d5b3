"""Traces transformers' linear attention and state spaces as one own operator each.

Most stock code loops over the sequence in Python. A trace of that grows with the length, and holds
for no other length. Mamba-2's holds every term of its matrix products, which fills a device.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meshplan._capture.tracing import markers
from meshplan._operators import own
from meshplan._torch.huggingface import tracing as hf_tracing

# A fixed sequence of up to this length is traced as written, so its analysis is that of eager code.
_LONGEST_UNROLLED = 128


def recording(model: nn.Module, lengths_vary: bool) -> contextlib.AbstractContextManager[None]:
    """Surrounds a trace of `model`. A call that carries a state in or out stays as it is."""
    longest_unrolled = 0 if lengths_vary else _LONGEST_UNROLLED

    def preferring(
        replacement: Callable[..., Any], operand: str, length_dim: int
    ) -> Callable[[Any], Any]:
        signature = inspect.signature(replacement)

        def call(stock: Callable[..., Any], *args: Any, **given: Any) -> Any:
            if any(isinstance(given.get(x), Tensor) or given.get(x) for x in _STATEFUL):
                return stock(*args, **given)
            own_names = {name: given[name] for name in given if name in signature.parameters}
            bound = signature.bind(*args, **own_names)
            if longest_unrolled and bound.arguments[operand].size(length_dim) <= longest_unrolled:
                return stock(*args, **given)
            return replacement(*bound.args, **bound.kwargs)

        return lambda stock: functools.partial(call, stock)

    wrappers = {
        "gated delta rule": preferring(_gated_delta_rule, "query", 1),
        "mamba": preferring(_selective_scan, "hidden_states", 2),
        "mamba2": preferring(_chunk_scan, "hidden_states", 1),
        "rwkv": preferring(_weighted_mean, "key", 1),
        "griffin": preferring(_gated_scan, "hidden_states", 1),
    }
    return hf_tracing.with_recurrences(model, wrappers)


_STATEFUL = (
    *("initial_state", "initial_states", "state", "cu_seqlens", "seq_idx"),
    *("output_final_state", "return_last_state", "return_final_states", "return_state"),
)


def _gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, None]:
    dtype, decay, rate = query.dtype, g if g.dim() == 4 else g.unsqueeze(-1), beta.unsqueeze(-1)
    with torch.autocast(query.device.type, enabled=False):
        query, key, *others = (x.transpose(1, 2).float() for x in (query, key, decay, rate, value))
        if use_qk_l2norm_in_kernel:
            query, key = (x * (x.square().sum(-1, True) + 1e-6).rsqrt() for x in (query, key))
        operands = [query * query.size(-1) ** -0.5, key, *others]
        result: Tensor = markers.recurrence(own.GATED_DELTA_RULE, operands)
    return result.transpose(1, 2).to(dtype).contiguous(), None


def _selective_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
) -> Tensor:
    """Mamba's. Its operands and its result have the positions last."""
    inputs, steps = hidden_states.mT, dt.mT
    steps = steps if delta_bias is None else steps + delta_bias.to(steps.dtype)
    steps = (F.softplus(steps) if delta_softplus else steps).unsqueeze(-1).contiguous()
    terms = steps * inputs.unsqueeze(-1).float() * B.mT.unsqueeze(2).float()
    states = markers.recurrence(own.LINEAR_RECURRENCE, [(steps * A).exp().float(), terms])
    result: Tensor = (states.to(inputs.dtype) @ C.mT.unsqueeze(-1)).squeeze(-1)
    result = (result if D is None else result + inputs * D).mT
    return result if z is None else result * F.silu(z)


def _chunk_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0, math.inf),
) -> Tensor:
    """Mamba-2's. Its operands begin with rows, positions, and heads or their groups."""
    steps = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    steps = (F.softplus(steps) if dt_softplus else steps).clamp(*dt_limit).float()
    with torch.autocast(dt.device.type, enabled=False):
        inputs = hidden_states.float()
        by_head = steps * A.float(), inputs * steps.unsqueeze(-1)
        operands = [C.float(), B.float(), *(x.unflatten(2, (B.size(2), -1)) for x in by_head)]
        result: Tensor = markers.recurrence(own.STATE_SPACE, operands).flatten(2, 3)
    return result if D is None else result + D.unsqueeze(-1) * inputs


def _weighted_mean(
    time_decay: Tensor, time_first: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, None]:
    """RWKV's mean of the values so far, whose weights are `exp(key)` and fade."""
    dtype, fading, key, value = key.dtype, time_decay.exp().float(), key.float(), value.float()
    # The sums are kept relative to their largest weight, which cancels in the result.
    faded = torch.arange(key.size(1), device=key.device).unsqueeze(1) * fading.detach()
    level = (key.detach() + faded).cummax(1).values - faded
    before = F.pad(level, (0, 0, 1, -1), value=-1e38)
    factors = (before - level - fading).exp().unsqueeze(-1).expand(-1, -1, -1, 2)
    pairs = torch.stack([value, torch.ones_like(value)], -1)
    terms = (key - level).exp().unsqueeze(-1) * pairs
    sums = F.pad(markers.recurrence(own.LINEAR_RECURRENCE, [factors, terms]), (0, 0, 0, 0, 1, -1))
    first = key + time_first
    top = torch.maximum(before, first.detach())
    sums = (before - top).exp().unsqueeze(-1) * sums + (first - top).exp().unsqueeze(-1) * pairs
    return (sums[..., 0] / sums[..., 1]).to(dtype), None


def _gated_scan(
    hidden_states: Tensor, recurrent_gate: Tensor, reset: Tensor, recurrent_states: Tensor | None
) -> tuple[Tensor, Tensor]:
    """RecurrentGemma's. It also gives the last state."""
    factors, terms = (recurrent_gate * ~reset).float(), hidden_states.float()
    if recurrent_states is not None:
        is_first = torch.arange(terms.size(1), device=terms.device).unsqueeze(1) == 0
        terms = terms + factors * is_first * recurrent_states.unsqueeze(1)
    operands = [factors.unsqueeze(-1), terms.unsqueeze(-1)]
    states = markers.recurrence(own.LINEAR_RECURRENCE, operands).squeeze(-1)
    return states.to(hidden_states.dtype), states[:, -1]
