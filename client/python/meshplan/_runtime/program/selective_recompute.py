"""Saves the results of matrix products and attention, so that a recomputation can skip them.

A plan lists the nodes that keep their results inside a checkpointed region. One dispatch mode
stores what their costly kernels return. When the region runs again, another returns those results
in the same order.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from meshplan._operators import own
from meshplan._torch import pytree
from meshplan._torch.operators import OpOverload, TorchDispatchMode, schema
from meshplan._torch.tensors import tensors_in

Saved = Callable[[], Tensor]  # Returns the tensor.
Save = Callable[[Tensor], Saved]

_aten = torch.ops.aten
# The kernels whose results a kept node keeps.
_KEPT_KERNELS = {
    _aten.dot,
    _aten.vdot,
    _aten.mv,
    _aten.addmv,
    _aten.mm,
    _aten.addmm,
    _aten.bmm,
    _aten.baddbmm,
    _aten.convolution,
    _aten._grouped_mm,
    _aten._scaled_mm,
    _aten.mkldnn_rnn_layer,
    _aten._scaled_dot_product_flash_attention_for_cpu,
    _aten._scaled_dot_product_flash_attention,
    _aten._scaled_dot_product_efficient_attention,
    _aten._efficient_attention_forward,
    _aten._scaled_dot_product_cudnn_attention,
    getattr(torch.ops, own.NAMESPACE).masked_attention,
}


class ResultCache:
    """The results that one call of a region has saved, in the order of its kernels."""

    def __init__(self, save: Save) -> None:
        self._save = save
        self._results: deque[list[Any]] = deque()  # Each has one result, or none if it is spoilt.

    def around_node(self, again: bool) -> TorchDispatchMode:
        return _Restoring(self._results) if again else _Keeping(self._results, self._save)


class _Keeping(TorchDispatchMode):
    def __init__(self, results: deque[list[Any]], save: Save) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._results, self._save = results, save
        self._by_storage: dict[UntypedStorage, list[Any]] = {}

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A GRU, for one, turns its products into gates in place. Those must be computed again.
        if schema(func).is_mutable and isinstance(args[0], Tensor):
            self._by_storage.pop(args[0].untyped_storage(), []).clear()
        result = func(*args, **kwargs or {})
        if func.overloadpacket in _KEPT_KERNELS:
            self._results.append([pytree.tree_map_only(Tensor, self._save, result)])
            for tensor in tensors_in(result):
                self._by_storage[tensor.untyped_storage()] = self._results[-1]
        return result


class _Restoring(TorchDispatchMode):
    def __init__(self, results: deque[list[Any]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._results = results

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.overloadpacket in _KEPT_KERNELS and (kept := self._results.popleft()):
            return pytree.tree_map_only(callable, lambda saved: saved(), kept[0])
        return func(*args, **kwargs or {})
