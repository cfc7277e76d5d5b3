"""Adds inputs to a graph that are neither the model's tensors nor its arguments.

Each step creates them. One holds a Python number that changes between steps, such as a temperature,
or receives a tensor that forward stores on a module.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshplan._capture.python_state.numbers import Formula, Number, formula_of, specialized
from meshplan._capture.tracing import markers
from meshplan._capture.tracing.function_mode import FunctionMode
from meshplan._torch import pytree

EXTRA_INPUT_PREFIX = "given "  # With a number, the name of such an input.

# The calls that take a tensor without dimensions wherever they take a number.
_ARITHMETIC = {
    *("add", "sub", "rsub", "mul", "div", "truediv", "true_divide", "pow", "lerp"),
    *("radd", "rmul", "rdiv", "rtruediv", "rpow", "iadd", "isub", "imul", "idiv", "itruediv"),
    *("clamp", "clip", "clamp_min", "clamp_max", "where", "masked_fill", "fill"),
    *("lt", "le", "gt", "ge", "eq", "ne"),
}
_FACTORIES = {"tensor", "as_tensor", "scalar_tensor", "new_tensor", "full", "full_like", "new_full"}


@dataclass(frozen=True)
class ExtraInput:
    """One such input. A step fills it with what `formula` returns, or with 0 if there is none."""

    name: str
    shape: Sequence[Formula]
    dtype: torch.dtype
    formula: Formula | None


class ExtraInputs(FunctionMode):
    """Collects those of one trace. While it is active, it passes a `Number` to operators as one."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.all: list[ExtraInput] = []
        self.device = device

    def add(
        self, shape: Sequence[int], dtype: torch.dtype, formula: Formula | None = None
    ) -> Tensor:
        index = len(self.all)
        sizes = [formula_of(size) for size in shape]
        self.all.append(ExtraInput(f"{EXTRA_INPUT_PREFIX}{index}", sizes, dtype, formula))
        tensor: Tensor = markers.extra_input(index, shape, dtype, self.device)
        return tensor

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        numbers = [x for x in pytree.tree_leaves((args, kwargs)) if type(x) is Number]
        if not numbers:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "").strip("_")
        if name in ("add", "sub") and "alpha" in kwargs and len(args) == 2:
            with self:
                return func(args[0], args[1] * kwargs.pop("alpha"), **kwargs)
        if name in _ARITHMETIC:
            return self._arithmetic(func, args, kwargs)
        if name in _FACTORIES and len(numbers) == 1 and args and args[-1] is numbers[0]:
            like = func(*args[:-1], numbers[0].value, **kwargs)
            return self.add((), like.dtype, numbers[0].formula).expand(like.shape).clone()
        args, kwargs = pytree.tree_map(specialized, (args, kwargs))
        return func(*args, **kwargs)

    def _arithmetic(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        def is_scalar(x: Any) -> bool:
            return isinstance(x, int | float) or type(x) is Number

        operands = [*args, *kwargs.values()]
        values = [x.value if type(x) is Number else x for x in operands if is_scalar(x)]
        tensors = [x for x in operands if isinstance(x, Tensor)]
        dtype = torch.result_type(
            tensors[-1] if tensors else 0, max(values, key=lambda x: isinstance(x, float))
        )
        # PyTorch computes with a number in float32, even beside a narrower tensor.
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype

        def as_tensor(x: Any) -> Any:
            if type(x) is Number:
                return self.add((), wide, x.formula)
            return torch.full((), x, dtype=wide, device=self.device) if is_scalar(x) else x

        result = func(*map(as_tensor, args), **{key: as_tensor(x) for key, x in kwargs.items()})
        is_widened = (
            wide != dtype and result.dtype == wide and all(x.dtype != wide for x in tensors)
        )
        return result.to(dtype) if is_widened else result
