"""`meshplan::masked_attention.scored`: masked attention with a `ScoreFormula`.

It takes `masked_attention`'s arguments, and then the formula with its terms and tables. The values
may be of another width than the keys. The second result is the natural logarithm of the sum of each
query's exponentials, and has a gradient.

CUDA compiles the formula into FlexAttention's kernels. The CPU computes the scores of some queries
at a time, and again in backward. The server's workspace for that follows this file.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from meshplan._operators import score_formula
from meshplan._operators.masked_attention import ARGUMENTS, empty_results, query_runs, scale_of
from meshplan._torch import flex

_RUN = 64  # The queries that the CPU takes at a time.
_LOG_2 = math.log(2)  # FlexAttention's logarithms are to base 2.


def register(library: torch.library.Library) -> None:
    more = "str formula, Tensor[] terms, Tensor[] tables"
    library.define(f"masked_attention.scored({ARGUMENTS}, {more}) -> (Tensor, Tensor)")
    library.impl("masked_attention.scored", _forward, "CompositeExplicitAutograd")
    name = f"{library.ns}::masked_attention.scored"
    torch.library.register_fake(name, empty_results, lib=library)
    torch.library.register_autograd(name, _backward, setup_context=_save, lib=library)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    query, key, value, *runs = arguments[:7]
    operands = [query, key, value, *arguments[-2], *arguments[-1]]
    kernel = _kernel(arguments)
    if query.is_cuda and query.numel():
        out, logsumexp = flex.forward(kernel, *operands[:3], *runs, *operands[3:])
        return out, logsumexp.mul_(_LOG_2)
    out, logsumexp = empty_results(query, key, value)
    for places, mask in _parts(kernel, operands, runs):
        parts = [x[place] for x, place in zip(operands, places, strict=True)]
        out[places[0]], logsumexp[places[0]] = _attend(kernel, parts, mask)
    return out, logsumexp


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    read = [*inputs[-2], *inputs[-1]]
    ctx.save_for_backward(*output, *inputs[:7], *read)
    ctx.kernel = _kernel(inputs)._replace(trained=tuple(x.requires_grad for x in read))


def _backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
    tensors: list[Any] = [x if x is None else x.detach() for x in ctx.saved_tensors]
    kernel, (out, logsumexp, *saved) = ctx.kernel, tensors
    if out.is_cuda and out.numel():
        results = gradients[0], gradients[1] * _LOG_2, out, logsumexp / _LOG_2
        found: Sequence[Tensor | None] = flex.backward(kernel, *results, *saved)
    else:
        found = _summed_over_parts(kernel, saved[:3] + saved[7:], saved[3:7], gradients)
    tables = 3 + kernel.terms
    return *found[:3], *[None] * 9, list(found[3:tables]), list(found[tables:])


def _summed_over_parts(
    kernel: flex.Kernel,
    operands: Sequence[Tensor],
    runs: Sequence[Any],
    of_results: Sequence[Tensor],
) -> list[Tensor | None]:
    trained = [i for i, is_trained in enumerate([True] * 3 + [*kernel.trained]) if is_trained]
    sums = {i: torch.zeros_like(operands[i], dtype=_wide(operands[i])) for i in trained}
    for places, mask in _parts(kernel, operands, runs):
        parts = [x[place] for x, place in zip(operands, places, strict=True)]
        with torch.enable_grad():
            sources = [parts[i].requires_grad_() for i in trained]
            results = _attend(kernel, parts, mask)
        own = [x[places[0]].to(results[0].dtype) for x in of_results]
        found = torch.autograd.grad(results, sources, own, materialize_grads=True)
        for i, gradient in zip(trained, found, strict=True):
            sums[i][places[i]].add_(gradient)
        del results, found, gradient
    return [sums[i].to(x.dtype) if i in sums else None for i, x in enumerate(operands)]


def _kernel(arguments: Sequence[Any]) -> flex.Kernel:
    formula, terms, _ = arguments[-3:]
    return flex.Kernel(
        scale_of(arguments[0], arguments[7]), score_formula.parse(formula), len(terms)
    )


def _parts(
    kernel: flex.Kernel, operands: Sequence[Tensor], runs: Sequence[Any]
) -> Iterator[tuple[list[Any], Tensor]]:
    """For each run of queries, the index of its part of each operand, and its mask."""
    first, end, keys, groups = runs
    terms, tables = operands[3:][: kernel.terms], operands[3 + kernel.terms :]
    for own, seen, mask in query_runs(operands[0], first, end, keys, groups, _RUN):
        of_terms = [
            (
                ...,
                own[2] if x.size(2) != 1 else slice(None),
                seen[2] if x.size(3) != 1 else slice(None),
            )
            for x in terms
        ]
        yield [own, seen, seen, *of_terms, *[...] * len(tables)], mask


def _attend(kernel: flex.Kernel, parts: Sequence[Tensor], mask: Tensor) -> tuple[Tensor, Tensor]:
    query, key, value = (x.to(_wide(x)) for x in parts[:3])
    by_key_head = len(key), key.size(1), -1
    with torch.autocast(query.device.type, enabled=False):
        scores = (query * kernel.scale).reshape(*by_key_head, key.size(3)) @ key.mT
        scores = scores.view(*query.shape[:3], -1)
        assert kernel.formula is not None
        changed = kernel.formula([scores, *parts[3:]], torch.ops.aten.index).expand_as(scores)
        scores = changed.masked_fill(mask != 0, -math.inf)
        # A query that sees no key gives zeros, and passes no gradient on.
        sees_none = (scores == -math.inf).all(3, keepdim=True)
        scores = scores.masked_fill(sees_none, 0)
        out = scores.softmax(3).reshape(*by_key_head, key.size(2)) @ value
    out = out.view(*query.shape[:3], -1).masked_fill(sees_none, 0)
    return out, scores.logsumexp(3).masked_fill(sees_none[..., 0], -math.inf)


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
