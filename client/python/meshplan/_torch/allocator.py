"""Changes the settings of PyTorch's caching allocator in a running process."""

import torch


def set_allocator_settings(settings: str) -> None:
    """As PYTORCH_ALLOC_CONF does at the start. Settings that it leaves out may be reset."""
    torch._C._accelerator_setAllocatorSettings(settings)
