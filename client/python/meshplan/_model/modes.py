"""Puts a model in eval mode for a while."""

import contextlib
from collections.abc import Iterator

from torch import nn


@contextlib.contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """It calls `train` both ways, since some modules change their weights with their mode."""
    modes = {module: vars(module)["training"] for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes.items():  # Outer ones come first.
            if vars(module)["training"] != mode:
                module.train(mode)
