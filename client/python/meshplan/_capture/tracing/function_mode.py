"""The base of the modes through which capture sees each call of PyTorch's Python API."""

from collections.abc import Sequence
from typing import Any

from torch.overrides import TorchFunctionMode


class FunctionMode(TorchFunctionMode):
    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs in place of `func`, with this mode turned off. It may change `kwargs`."""
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handle(func, args, dict(kwargs or {}))
