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
    yield
    torch.cuda.empty_cache()  # What loading has left is no part of a step.
