"""Finds in a `mask_mod` the run of keys that each query sees, which `masked_attention` takes.

These parts have one, alone or joined by `&`. Those that start at key 0 may also be joined by `|`.

    key <= query, query - key < window, key < prefix[row]       a border of the run
    documents[row, query] == documents[row, key]                a group
    is_real[row, key]                                           single keys
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshplan._capture.intercept.flex.terms import HEAD, KEY, QUERY, Term

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


class Runs(NamedTuple):
    """Each is a term, and None where it hides nothing. A query sees the keys of its `group`."""

    first: Any = None
    end: Any = None
    keys: Any = None
    group: tuple[Term, Term] | None = None  # Of a key, and of a query.


def take_apart(mask: Any) -> tuple[Runs, list[Term]]:
    """The runs of those parts of the mask that have any, and the others, which must hold too."""
    if (runs := _runs_of(mask)) is not None:
        return runs, []
    if mask.name == "and":
        (a, of_a), (b, of_b) = map(take_apart, mask.args)
        both = _both(a, b)
        return (a, [*of_a, mask.args[1]]) if both is None else (both, of_a + of_b)
    return Runs(), [mask]


def _runs_of(mask: Any) -> Runs | None:
    """None if the mask is not made of such parts."""
    if not isinstance(mask, Term):
        return Runs() if mask else Runs(end=0)
    if HEAD in mask.dims or mask.kwargs:
        return None
    if mask.name == "to" and mask.args[0].dims and isinstance(mask.args[1], torch.device):
        return _runs_of(mask.args[0])
    if mask.name in ("and", "or") and {QUERY, KEY} <= mask.dims:
        a, b = map(_runs_of, mask.args)
        return None if a is None or b is None else (_both if mask.name == "and" else _either)(a, b)
    if mask.name in _MIRRORED and (found := _compared(mask.name, *mask.args)) is not None:
        return found
    if KEY not in mask.dims:
        return Runs(end=torch.where(mask.bool(), torch.iinfo(torch.int32).max, 0))
    if QUERY not in mask.dims:
        return Runs(keys=mask.bool())
    if mask.name == "eq" and all(isinstance(x, Term) for x in mask.args):
        of_key, of_query = sorted(mask.args, key=lambda x: QUERY in x.dims)
        if QUERY not in of_key.dims and KEY not in of_query.dims and _are_integers(*mask.args):
            return Runs(group=(of_key, of_query))
    return None


def _both(a: Runs, b: Runs) -> Runs | None:
    if a.group and b.group:
        return None
    borders = _joined(a.first, b.first, torch.gt), _joined(a.end, b.end, torch.lt)
    keys = b.keys if a.keys is None else a.keys if b.keys is None else a.keys & b.keys
    return Runs(*borders, keys, a.group or b.group)


def _either(a: Runs, b: Runs) -> Runs | None:
    if any(x is not None for each in (a, b) for x in each._replace(end=None)):
        return None
    return Runs() if a.end is None or b.end is None else Runs(end=_joined(a.end, b.end, torch.gt))


def _joined(a: Any, b: Any, wins: Callable[..., Any]) -> Any:
    if a is None or b is None:
        return b if a is None else a
    a, b = (x if isinstance(x, Term | Tensor) else torch.full((), x) for x in (a, b))
    return torch.where(wins(a, b), a, b)


def _compared(name: str, left: Any, right: Any) -> Runs | None:
    if isinstance(left, Term) and left.name == "abs" and name in ("lt", "le"):
        a, b = _compared(name, left.args[0], right), _compared(name, -left.args[0], right)
        return None if a is None or b is None else _both(a, b)
    factor, rest = _linear(left - right) or (0, 0)
    if abs(factor) != 1 or not _are_integers(rest):
        return None
    name, border = (name, -rest) if factor > 0 else (_MIRRORED[name], rest)
    border = border + (name in ("le", "gt"))
    return Runs(end=border) if name in ("lt", "le") else Runs(first=border)


def _linear(x: Any) -> tuple[int, Any] | None:
    """As a multiple of the key's index, and a rest that does not depend on that."""
    if not isinstance(x, Term) or KEY not in x.dims:
        return 0, x
    if x.name == "leaf":
        return 1, 0
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}.get(x.name, ())
    parts = [part for part in map(_linear, x.args) if part is not None] if signs else []
    if not signs or len(parts) != len(signs) or x.kwargs:
        return None
    factor, rest = (sum(s * part[i] for s, part in zip(signs, parts, strict=True)) for i in (0, 1))
    return factor, rest


def _are_integers(*numbers: Any) -> bool:
    values = (x.value if isinstance(x, Term) else x for x in numbers)
    return not any(
        x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, float | torch.SymFloat)
        for x in values
    )
