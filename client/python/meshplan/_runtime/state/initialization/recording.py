"""Finds a tensor's `Formula`, by running its initializers on a stand-in that records each call."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from meshplan._runtime.state.initialization.formula import CHANGERS, SETTERS, Formula, Operation
from meshplan._torch.modules import replacing_trunc_normal
from meshplan._torch.operators import named_arguments
from meshplan._torch.tensors import without_storage

# With less of the normal distribution between its bounds, float32 has too few values to invert it.
_LEAST_SHARE = 0.1


class _NoFormula(BaseException):
    """It is no `Exception`, so that an initializer cannot catch it and go another way."""


class Recorder:
    """Notes what is done to `tensor` and to its views. Each seed comes from the CPU's generator."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        self._shape, self._dtype = tuple(shape), dtype
        self._operations: list[Operation] = []
        self.tensor = _Recorded(torch.empty(self._shape, dtype=dtype, device="meta"), self)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds the initializers. An error ends them, and means that there is no formula."""
        with contextlib.suppress(_NoFormula, Exception), replacing_trunc_normal(_trunc_normal):
            yield

    def formula(self, result: Tensor) -> Formula | None:
        """The formula of `result`, the module's tensor after the run, or None if it has none."""
        if isinstance(result, _Recorded) and result.is_whole():
            return Formula(self._shape, self._dtype, self._operations)
        return None

    def call(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if operator.is_view:
            return self._view(operator(args[0].meta, *args[1:], **kwargs))
        self._note(operator, args[0].meta, _arguments(operator, args, kwargs))
        return args[0]

    def _view(self, meta: Tensor | list[Tensor]) -> Any:
        if isinstance(meta, list):
            return [self._view(each) for each in meta]
        if meta.dtype != self._dtype:
            raise _NoFormula("a view of the bits")
        return _Recorded(meta, self)

    def _note(self, operator: Any, meta: Tensor, arguments: dict[str, Any]) -> None:
        packet, start = operator.overloadpacket, int(meta.storage_offset())
        by_stride = sorted(range(meta.ndim), key=meta.stride, reverse=True)
        if packet not in SETTERS | CHANGERS or not meta.permute(by_stride).is_contiguous():
            raise _NoFormula(f"{operator} on strides {meta.stride()}")
        # The operator itself checks its arguments.
        if packet(torch.zeros((), dtype=self._dtype), **arguments).isnan():
            raise _NoFormula(f"{operator} gives no number")
        if packet in SETTERS and meta.numel() == math.prod(self._shape):
            self._operations.clear()
        seed = int(torch.randint(-(2**63), 2**63 - 1, ()))
        self._operations.append(
            Operation(packet, arguments, range(start, start + meta.numel()), seed)
        )


class _Recorded(Tensor):
    """`meta` is the same view of a tensor on the meta device."""

    def __new__(cls, meta: Tensor, recorder: Recorder) -> Self:
        view = {"strides": meta.stride(), "storage_offset": meta.storage_offset()}
        return without_storage(cls, meta, device=torch.device("cpu"), **view)

    def __init__(self, meta: Tensor, recorder: Recorder) -> None:
        self.meta, self.recorder = meta, recorder

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """It calls no operator. `x.data *= 2` ends with it too, and changes nothing by that."""
        if not (isinstance(value, _Recorded) and value.is_whole() and self.is_whole()):
            raise _NoFormula("an assignment")

    def is_whole(self) -> bool:
        return self.is_contiguous() and self.shape == self.recorder.tensor.shape

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not isinstance(args[0], cls):
            raise _NoFormula(f"{func} reads the values")
        return args[0].recorder.call(func, args, kwargs or {})


def _arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All but the tensor that is written, by name."""
    _, *others = named_arguments(operator, args, kwargs).items()
    given = {name: x.item() if type(x) is Tensor and not x.ndim else x for name, x in others}
    if not all(isinstance(x, float | int | None) for x in given.values()):
        raise _NoFormula(f"{operator} with other arguments than numbers")
    return given


def _trunc_normal(
    tensor: Tensor, mean: float, std: float, a: float, b: float, generator: Any = None
) -> Tensor:
    """PyTorch's own draws again what lies outside the bounds, for which it must see the values."""
    if tensor.is_meta:
        return tensor
    scale = std * math.sqrt(2)
    low, high = math.erf((a - mean) / scale), math.erf((b - mean) / scale)
    if (high - low) / 2 < _LEAST_SHARE:
        raise _NoFormula("bounds in a tail")
    values = tensor.detach().uniform_(low, high, generator=generator)
    values.erfinv_().mul_(scale).add_(mean).clamp_(a, b)
    return tensor
