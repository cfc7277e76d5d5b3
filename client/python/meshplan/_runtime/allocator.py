"""Puts PyTorch's caching allocator in the state that a plan's `reserved_bytes` assumes."""

import contextlib
import os
from collections.abc import Iterator

import torch

from meshplan._torch.allocator import set_allocator_settings

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # The first that is set counts.
_POOL_MARGIN = 1.01  # For an error in the prediction.


@contextlib.contextmanager
def placing(device: torch.device, main_pool_bytes: int) -> Iterator[None]:
    """Surrounds the code that puts a model on its device.

    With expandable segments, free blocks merge whatever they were first allocated for, and those
    that do not can be unmapped. So a step that needs more than predicted slows down, where it would
    otherwise run out of memory. What the user has set in the environment still wins.
    """
    if device.type != "cuda":
        yield
        return
    own = [os.environ[name] for name in _VARIABLES if os.environ.get(name)]
    set_allocator_settings(",".join(["expandable_segments:True", *own[:1]]))
    _allocate_blas_workspaces(device)
    yield
    torch.cuda.empty_cache()  # What loading has left is no part of a step.
    if torch.cuda.get_per_process_memory_fraction(device.index) < 1:
        _grow_main_pool(device, main_pool_bytes)


@torch.inference_mode(False)
@torch.enable_grad()
def _allocate_blas_workspaces(device: torch.device) -> None:
    """Each thread gets its own at its first product, and backward has a thread to itself.

    They last, so amid a step's activations they would split the free memory in two.
    """
    # Without this, PyTorch 2.16 allocates one for each product. It reads it at the first.
    os.environ.setdefault("TORCH_CUBLAS_WORKSPACE_CACHE", "1")
    x = torch.zeros(2, 2, device=device, requires_grad=True)
    product = torch.addmm(x[0], x, x)
    product.register_hook(lambda gradient: torch.addmm(gradient[0], gradient, gradient))
    product.sum().backward()


def _grow_main_pool(device: torch.device, size: int) -> None:
    """PyTorch checks a process's limit as if a pool grew by the whole of each new block.

    Late in a step, a large block would then cause a retry, though the pool has most of its room.
    """
    missing = (
        int(_POOL_MARGIN * size)
        - torch.cuda.memory_stats(device)["reserved_bytes.large_pool.current"]
    )
    with contextlib.suppress(torch.OutOfMemoryError):  # A step will tell what does not fit.
        torch.empty(max(missing, 0), dtype=torch.uint8, device=device)
