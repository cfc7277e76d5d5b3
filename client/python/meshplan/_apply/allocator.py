"""Puts PyTorch's caching allocator in the state that a plan's `reserved_bytes` assumes."""

import contextlib
import os
from collections.abc import Iterator

import torch

from meshplan._torch.allocator import set_allocator_settings

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # The first that is set counts.


@contextlib.contextmanager
def placing(device: torch.device) -> Iterator[None]:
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


@torch.inference_mode(False)
@torch.enable_grad()
def _allocate_blas_workspaces(device: torch.device) -> None:
    """Each thread gets its own at its first product, and backward has a thread to itself.

    They last, so amid a step's activations they would split the free memory in two.
    """
    x = torch.zeros(2, 2, device=device, requires_grad=True)
    product = torch.addmm(x[0], x, x)
    product.register_hook(lambda gradient: torch.addmm(gradient[0], gradient, gradient))
    product.sum().backward()
