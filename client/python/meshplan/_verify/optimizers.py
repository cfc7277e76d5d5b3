"""The optimizers whose memory and time a plan counts, set so that two runs can be compared."""

from collections.abc import Collection, Iterable

from torch import nn
from torch.optim import Optimizer

from meshplan._model.optimizers import made

# With its default, AdamW would turn rounding in a gradient that is 0, such as a key bias's, into a
# full step.
_EPS = 1e-5
_PLAIN_RATE = 0.1  # So that a wrong update shows in the next loss, where nothing normalizes it.


def optimizers_for(
    kind: str, muon_parameters: Collection[str], parameters: Iterable[tuple[str, nn.Parameter]]
) -> list[Optimizer]:
    """`kind` and `muon_parameters` are a plan's. With "none" there is none."""
    named = dict(parameters)
    matrices = [named.pop(name) for name in muon_parameters if name in named]
    groups = [("muon", matrices), ("adamw" if kind == "muon" else kind, list(named.values()))]
    return [_steadied(made(name, group)) for name, group in groups if group and name != "none"]


def _steadied(optimizer: Optimizer) -> Optimizer:
    for group in optimizer.param_groups:
        match group.get("eps"):
            case None:
                group["lr"] = _PLAIN_RATE
            case (_, *others):
                group["eps"] = (_EPS, *others)
            case _:
                group["eps"] = _EPS
    return optimizer
