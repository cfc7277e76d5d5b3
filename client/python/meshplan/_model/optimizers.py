"""From an optimizer to its name in a plan, and back. Which names exist, only the server knows.

A name is that of a class of PyTorch or torchao in lower case, with a dash before its number and
before each option that is on and changes its memory: "adamw-8bit" or "sgd-momentum".
"""

import importlib
import inspect
import re
from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from meshplan._errors import InvalidRequest

_PACKAGES = ("torch.optim", "torchao.optim")
_OPTIONS = {"amsgrad": True, "centered": True, "fused": True, "momentum": 0.9}  # With usual values.


def name_of(optimizer: Optimizer) -> str | None:
    """None if its class is from elsewhere."""
    kind, given = type(optimizer), optimizer.defaults
    if not kind.__module__.startswith(_PACKAGES):
        return None
    declared = inspect.signature(kind).parameters
    options = [x for x in _OPTIONS if x in declared and given.get(x) and not declared[x].default]
    if "betas" not in given:  # Only Adam's step has temporaries that fusing spares.
        options = [x for x in options if x != "fused"]
    # Adam's state and step are those of AdamW.
    return "-".join([re.sub("^adam$", "adamw", _spelled(kind.__name__)), *options])


def made(name: str, parameters: Sequence[nn.Parameter]) -> Optimizer:
    words = name.split("-")
    options = {word: _OPTIONS[word] for word in words if word in _OPTIONS}
    wanted = "-".join(word for word in words if word not in options)
    for package in map(importlib.import_module, _PACKAGES):
        for spelling, kind in inspect.getmembers(package, inspect.isclass):
            if issubclass(kind, Optimizer) and _spelled(spelling) == wanted:
                return kind(parameters, **options)  # type: ignore[arg-type]
    raise InvalidRequest(f"the plan's optimizer is {name!r}, which this client cannot make")


def _spelled(class_name: str) -> str:
    return re.sub(r"(\d+)", r"-\1", class_name.lower())
