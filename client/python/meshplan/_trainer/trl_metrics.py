"""Keeps the metrics that TRL's losses log inside the graph, as outputs of a step."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshplan._capture.tracing.function_mode import FunctionMode
from meshplan._errors import require

_CLASSES = 16_384  # Statistics take so many classes at a time, so that none holds all logits.


class Metric:
    """What a trainer has gathered to log. It stays a tensor where the trainer wants a number."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()

    def sum(self) -> "Metric":
        return Metric(self.tensor.sum())

    def mean(self) -> "Metric":
        return Metric(self.tensor.mean())

    def item(self) -> "Metric":
        return self

    def __truediv__(self, other: "Metric") -> "Metric":
        return Metric(self.tensor / other.tensor)

    def __floordiv__(self, number: int) -> "Metric":
        return Metric(self.tensor // number)

    def __radd__(self, number: int) -> "Metric":
        return Metric(self.tensor + number)

    def __gt__(self, zero: int) -> bool:
        """It guards a division by a count. `numbers` gives 0 for that, as the other branch does."""
        require(zero == 0, "a metric can only be compared with 0")
        return True


class CountsAsTensors(FunctionMode):
    """`torch.tensor(x.numel())` traces to other operators for a symbol than for a number."""

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is torch.tensor and args and type(args[0]) in (int, torch.SymInt):
            return torch.full((), args[0], **{"dtype": torch.long} | kwargs)
        return func(*args, **kwargs)


class Names:
    """The metrics that the latest trace has logged. A trace does not watch this object."""

    def __init__(self) -> None:
        self.all: list[str] = []

    def note(self, logged: Mapping[str, list[Any]]) -> dict[str, Tensor]:
        last = {name: each[-1] for name, each in logged.items()}
        found = {name: x.tensor for name, x in last.items() if isinstance(x, Metric)}
        self.all = list(found)
        return found


def numbers(outputs: Mapping[str, Tensor]) -> dict[str, float]:
    values = {name: x.item() for name, x in outputs.items()}
    return {name: 0.0 if math.isnan(x) else x for name, x in values.items()}


def token_statistics(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    temperature: float,
    _chunk: int,
    cap: float | None,
    scale: float,
    wanted: Sequence[str],
    support: Tensor | None,
    scored: Tensor | None,
    classes: int | None,
) -> tuple[Tensor | None, ...]:
    """TRL's kernel for an output layer, in operators among which a plan finds its loss in chunks.

    It gives each token's log-probability, entropy, log of the sum of squared probabilities, mean
    logit, and whether its label is the likeliest class.
    """
    require(support is None and scored is None, "support_ids and score_ids cannot be planned")
    classes = classes or len(weight)

    def logits_of(first: int, end: int) -> Tensor:
        own = (x if x is None or end - first == len(x) else x[first:end] for x in (weight, bias))
        logits = F.linear(hidden, *own).float()  # type: ignore[arg-type]
        logits = logits if scale == 1 else logits * scale
        logits = logits if cap is None else torch.tanh(logits / cap) * cap
        return logits if temperature == 1 else logits / temperature

    log_probabilities = -F.cross_entropy(logits_of(0, classes), labels, reduction="none")
    if set(wanted) <= {"log_probs"}:
        return log_probabilities, None, None, None, None, None
    with torch.no_grad():
        parts = []
        for first in range(0, classes, _CLASSES):
            logits = logits_of(first, min(first + _CLASSES, classes))
            top, likeliest = logits.max(-1)
            shares = (logits - top[:, None]).exp()
            sums = shares.sum(-1), (shares * logits).sum(-1), shares.square().sum(-1)
            parts.append((top, likeliest + first == labels, logits.sum(-1), *sums))
        tops, hits, totals, masses, weighted, squares = map(torch.stack, zip(*parts, strict=True))
        top, best = tops.max(0)
        scales = (tops - top).exp()
        mass = (masses * scales).sum(0)
        return (
            log_probabilities,
            top + mass.log() - (weighted * scales).sum(0) / mass,
            (squares * scales.square()).sum(0).log() - 2 * mass.log(),
            totals.sum(0) / classes,
            hits.gather(0, best[None])[0],
            None,
        )
