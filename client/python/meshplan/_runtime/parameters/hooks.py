"""Calls the user's hooks on parameters as one process would: once a step, with the whole gradient.

Left to autograd, they would run for each micro-batch and see only a shard.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshplan._distributed.mesh import Mesh
from meshplan._model.slices import TensorSlices
from meshplan._model.tensor_types import as_bytes
from meshplan._runtime.parameters.weights import StoredTensor
from meshplan._torch.tensors import accumulation_hooks, gradient_hooks


def hooked(stored: Mapping[str, StoredTensor]) -> list[StoredTensor]:
    return [x for x in stored.values() if gradient_hooks(x.tensor) or accumulation_hooks(x.tensor)]


@contextlib.contextmanager
def deferring(parameters: Sequence[StoredTensor], mesh: Mesh) -> Iterator[None]:
    """Surrounds a step. Autograd would call the hooks for each shard and each micro-batch."""
    earlier = [each.tensor.grad for each in parameters]
    tables = [of(x.tensor) for x in parameters for of in (gradient_hooks, accumulation_hooks)]
    with contextlib.ExitStack() as stack:
        for table in tables:
            stack.callback(table.update, dict(table))
            table.clear()
        for each in parameters:
            each.tensor.grad = None
        try:
            yield
        except BaseException:
            for each, gradient in zip(parameters, earlier, strict=True):
                each.tensor.grad = gradient
            raise
    with torch.no_grad():
        for each, gradient in zip(parameters, earlier, strict=True):
            _accumulate(each, gradient, mesh)


def _accumulate(parameter: StoredTensor, earlier: Tensor | None, mesh: Mesh) -> None:
    tensor = parameter.tensor
    gradient, tensor.grad = tensor.grad, earlier
    if gradient is None:
        return
    if gradient_hooks(tensor):
        whole = _whole(parameter, gradient, mesh) if isinstance(gradient, DTensor) else gradient
        for hook in list(gradient_hooks(tensor).values()):
            whole = whole if (changed := hook(whole)) is None else changed
        parameter.shard.of(gradient).copy_from(TensorSlices.whole(whole))
    tensor.grad = gradient if earlier is None else earlier.add_(gradient)
    for hook in list(accumulation_hooks(tensor).values()):
        hook(parameter.held.tensor)


def _whole(parameter: StoredTensor, gradient: DTensor, mesh: Mesh) -> Tensor:
    """Only this mesh takes part, since only its ranks may know of the hook."""
    whole = torch.zeros(gradient.shape, dtype=gradient.dtype, device=mesh.device)
    TensorSlices.whole(whole).copy_from(parameter.shard.of(gradient))
    for axis in parameter.shard.axes:  # Each byte is 0 on all ranks but one.
        dist.all_reduce(as_bytes(whole), group=mesh.process_group(axis))
    return whole
