"""Writes what a `score_mod` does as a `ScoreFormula`, which attention's kernel applies itself.

A part that does not depend on both the query and the key is small, so the graph computes it as a
term. Only the rest becomes calls of the formula.
"""

import json
from typing import Any

import torch
from torch import Tensor

from meshplan._capture.intercept.flex.terms import KEY, QUERY, Term
from meshplan._capture.tracing.diagnose import Uncapturable
from meshplan._model.tensor_types import name_of
from meshplan._operators import score_formula
from meshplan._torch import pytree
from meshplan._torch.operators import OpOverload, TorchDispatchMode
from meshplan._torch.tracing import outside_trace

_SYMBOLS = torch.SymInt, torch.SymFloat
_ONE: tuple[int, ...] = (1, 1, 1, 1)


def formula_of(
    changed: Any, score: Term, dtype: torch.dtype
) -> tuple[str, list[Tensor], list[Tensor]]:
    """The formula from `score`, of this dtype, to `changed`, with its terms and its tables."""
    steps: dict[int, Term] = {}  # Each after those that it reads.
    terms: dict[int, Tensor] = {}
    tables: dict[int, Tensor] = {}

    def visit(x: Any) -> None:
        if x is score or id(x) in steps or id(x) in terms:
            return
        if isinstance(x, Term) and {QUERY, KEY} <= x.dims:
            if x.name == "getitem":
                tables[id(x.args[0])] = x.args[0]
            for each in (
                x.args[1] if x.name == "getitem" else pytree.tree_leaves((x.args, x.kwargs))
            ):
                visit(each)
            steps[id(x)] = x
        elif isinstance(x, (Term, Tensor, *_SYMBOLS)):
            value: Any = x.value if isinstance(x, Term) else x
            value = (
                value if isinstance(value, Tensor) else torch.full((), value, device=score.device)
            )
            terms[id(x)] = value if value.ndim else value.view(_ONE)

    visit(changed)
    kinds = [(id(score), _ONE, dtype), *((k, _ONE, x.dtype) for k, x in terms.items())]
    kinds += [(k, (1,) * x.ndim, x.dtype) for k, x in tables.items()]
    with outside_trace():
        values = {k: torch.empty(shape, dtype=each, device="meta") for k, shape, each in kinds}
        with _Recorder(list(values.values())) as recorder:
            for key, step in steps.items():
                values[key] = _run(step, values)
            if values[id(changed)] is not recorder.values[-1 if recorder.calls else 0]:
                values[id(changed)].clone()
    return json.dumps(recorder.calls), list(terms.values()), list(tables.values())


def _run(step: Term, values: dict[int, Tensor]) -> Tensor:
    args, kwargs = pytree.tree_map(lambda x: values.get(id(x), x), (step.args, step.kwargs))
    if step.name == "getitem":  # Numbers among the indices would select, which gives views.
        indices = [
            torch.scalar_tensor(x, dtype=torch.long) if isinstance(x, int) else x for x in args[1]
        ]
        element: Tensor = torch.ops.aten.index(args[0], indices)
        return element
    args, kwargs = pytree.tree_map_only(torch.device, lambda _: "meta", (args, kwargs))
    result: Tensor = step.function(*args, **kwargs)
    return result


class _Recorder(TorchDispatchMode):
    def __init__(self, values: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.values = values
        self.calls: list[Any] = []

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not score_formula.is_allowed(func):
            with self:
                if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
                    return result
            raise Uncapturable(f"a mask_mod or a score_mod calls {func}, which is not elementwise")
        stated = {
            k: self._encode(x) for k, x in (kwargs or {}).items() if k not in ("device", "layout")
        }
        self.calls.append([str(func), self._encode(args), stated])
        self.values.append(func(*args, **kwargs or {}))
        return self.values[-1]

    def _encode(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return {"value": next(i for i, each in enumerate(self.values) if each is x)}
        if isinstance(x, torch.dtype):
            return {"dtype": name_of(x)}
        return [self._encode(item) for item in x] if isinstance(x, list | tuple) else x
