"""The operators `torch.ops.meshplan`, which graphs and programs may hold beside ATen's.

The server has each again in own_operators.cc. A plan's peak holds only while the two allocate and
free alike, so change them together.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from meshplan._operators.cuda_attention import attention_from_last

NAMESPACE = "meshplan"
# These are no registered operators: the node says what each does.
COLLECTIVE, WITH_BACKWARD = "meshplan.collective", "meshplan.with_backward"
OPAQUE_CALL = "opaque.call"  # Its arguments are the call's number, and a list of tensors.


def routed_linear(
    input: Tensor, weight: Tensor, experts: Tensor, gates: Tensor | None = None
) -> Tensor:
    """Multiplies each token by the matrices of the experts that it chose.

    Tokens are sorted by expert only inside, so to a plan they are as independent as a linear
    layer's rows.

    Args:
        input: (tokens, in), or (tokens, choices, in) with a row for each choice.
        weight: (experts, in, out).
        experts: (tokens, choices), indices into `weight`.
        gates: (tokens, choices). With them the result is the weighted sum (tokens, out), and
            without it is (tokens, choices, out).
    """
    chosen, order = experts.flatten().sort()
    ends = torch.searchsorted(
        chosen, torch.arange(len(weight), device=chosen.device), out_int32=True, right=True
    )
    sources = order // experts.size(1) if input.dim() == 2 else order
    rows = input.flatten(0, -2).index_select(0, sources).to(weight.dtype)
    rows = torch._grouped_mm(rows, weight, ends)
    rows = torch.unflatten(rows.index_select(0, order.argsort()), 0, experts.shape)
    return rows if gates is None else (rows * gates.unsqueeze(-1)).sum(1).to(weight.dtype)


def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    part: int,
    dropout_p: float,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """Causal attention from one of the equal parts of a sequence to the whole of it."""
    rows, keys = query.size(-2), key.size(-2)
    end = (part + 1) * rows
    if query.is_cuda:
        past = key.narrow(-2, 0, end), value.narrow(-2, 0, end)
        return attention_from_last(query, *past, dropout_p, scale, enable_gqa)
    # In reverse order, query i sees key j if i + j < end. So all rows of the mask are one line.
    line = query.new_zeros(rows + keys)
    line[end:].fill_(-math.inf)
    mask = line.as_strided((rows, keys), (1, 1))
    return F.scaled_dot_product_attention(
        query.flip(-2), key, value, mask, dropout_p, scale=scale, enable_gqa=enable_gqa
    ).flip(-2)


_library = torch.library.Library(NAMESPACE, "DEF")
for _function in (routed_linear, causal_attention):
    _library.define(
        torch.library.infer_schema(_function, mutates_args=(), op_name=_function.__name__)
    )
    _library.impl(_function.__name__, _function, "CompositeImplicitAutograd")
