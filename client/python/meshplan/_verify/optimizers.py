"""The optimizers whose memory and time a plan counts."""

import functools
import importlib
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

# With its default `eps`, AdamW would turn rounding in a gradient that is 0, such as a key bias's,
# into a full step. SGD's rate is large, so that a wrong update shows in the next loss.
_ADAMW = functools.partial(torch.optim.AdamW, eps=1e-5)


def _adamw_8bit(parameters: list[nn.Parameter]) -> Any:
    return importlib.import_module("torchao.optim").AdamW8bit(parameters, eps=1e-5)


_KINDS: dict[str, Callable[[list[nn.Parameter]], Optimizer]] = {
    "adamw": _ADAMW,
    "adamw-fused": functools.partial(_ADAMW, fused=True),
    "adamw-8bit": _adamw_8bit,
    "adafactor": functools.partial(torch.optim.Adafactor, eps=(1e-5, 1e-3)),
    "muon": _ADAMW,  # For the parameters that Muon leaves.
    "sgd": functools.partial(torch.optim.SGD, lr=0.1),
}


def optimizers_for(
    kind: str, muon_parameters: Collection[str], parameters: Iterable[tuple[str, nn.Parameter]]
) -> list[Optimizer]:
    """`kind` and `muon_parameters` are a plan's. With "none" there is none."""
    named = dict(parameters)
    matrices = [named.pop(name) for name in muon_parameters if name in named]
    groups = [(torch.optim.Muon, matrices), (_KINDS.get(kind), list(named.values()))]
    return [make(group) for make, group in groups if make and group]
