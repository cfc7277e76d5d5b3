"""The private parts of a tensor: its storage, version counter, hooks and subclasses."""

from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import _foreach_supported_types

from meshplan._torch import pytree

Subclass = TypeVar("Subclass", bound=Tensor)
Hooks = MutableMapping[int, Callable[..., Any]]

_LATEST = 2**63  # Beyond the number of any function that autograd records.


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts, in order."""
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def has_views(tensor: Tensor) -> bool:
    """Whether another tensor has its storage. The storage's Python object counts as a user too."""
    return torch._C._storage_Use_Count(storage_id(tensor)) > 2


def write_count(tensor: Tensor) -> int:
    """Its version counter, which each write in place raises."""
    return int(tensor._version)


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Swaps the data of two tensors. Each keeps its class and attributes."""
    torch._C._swap_tensor_impl(first, second)


def without_storage(kind: type[Subclass], like: Tensor, **options: Any) -> Subclass:
    """An instance without data. Its dtype and device are those of `like` unless `options` say."""
    options = {"dtype": like.dtype, "device": like.device, **options}
    return kind._make_wrapper_subclass(kind, like.shape, **options)


def alias_of_class(kind: type[Subclass], tensor: Tensor) -> Subclass:
    return Tensor._make_subclass(kind, tensor)


def gradient_hooks(tensor: Tensor) -> Hooks:
    """The hooks from `register_hook`, in the table that autograd reads."""
    return tensor._backward_hooks or {}


def accumulation_hooks(tensor: Tensor) -> Hooks:
    """The hooks from `register_post_accumulate_grad_hook`, in the table that autograd reads."""
    return tensor._post_accumulate_grad_hooks or {}


def set_hooks(tensor: Any, of_gradient: Hooks, of_accumulation: Hooks) -> None:
    if of_gradient:
        tensor._backward_hooks = of_gradient
    if of_accumulation:
        tensor._post_accumulate_grad_hooks = of_accumulation


def place_in_forward(node: Any) -> int:
    """An autograd node's sequence number. Among ready nodes, backward runs the highest first."""
    return int(node._sequence_nr())


def make_latest(node: Any) -> None:
    node._set_sequence_nr(_LATEST)


def allow_in_foreach(kind: type[Tensor]) -> None:
    """Lets optimizers choose their kernels for lists when given tensors of this class."""
    _foreach_supported_types.append(kind)


def scale_all(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def norms(tensors: list[Tensor], order: float, dtype: torch.dtype) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors, order, dtype)
