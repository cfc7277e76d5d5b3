"""Traces transformers' linear attention and state spaces as one own operator each.

Their stock code loops over the sequence in Python. A trace of that grows with the length, and holds
for no other length.
"""

import contextlib
import functools
import inspect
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

    def preferring(replacement: Callable[..., Any], length_dim: int) -> Callable[[Any], Any]:
        def call(stock: Callable[..., Any], *args: Any, **given: Any) -> Any:
            is_long = not longest_unrolled or args[0].size(length_dim) > longest_unrolled
            has_state = any(
                isinstance(given.get(name), Tensor) or given.get(name) for name in _STATEFUL
            )
            if has_state or not is_long:
                return stock(*args, **given)
            names = inspect.signature(replacement).parameters
            return replacement(*args, **{name: given[name] for name in given if name in names})

        return lambda stock: functools.partial(call, stock)

    return hf_tracing.with_recurrences(
        model, preferring(_gated_delta_rule, 1), preferring(_selective_scan, 2)
    )


_STATEFUL = "initial_state", "output_final_state", "return_last_state", "cu_seqlens"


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
