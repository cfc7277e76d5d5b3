"""Where TRL's SFT and DPO trainers keep their metrics, and how they call their own kernel."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from meshplan._torch.trainers.hooks import replacing

_MODULES = ("trl.trainer.sft_trainer", "trl.trainer.dpo_trainer")
_TOKENS = "num_tokens"


def is_trl(trainer: Any) -> bool:
    return any(kind.__module__ in _MODULES for kind in type(trainer).__mro__)


@contextlib.contextmanager
def patched_for_capture(
    trainer: Any, token_statistics: Callable[..., Any]
) -> Iterator[Mapping[str, list[Any]]]:
    """Yields the metrics that a training step logs inside, which the trainer does not get.

    `token_statistics` replaces the kernel that goes from hidden states to log-probabilities.
    """
    metrics = {"train": defaultdict[str, list[Any]](list)}
    kernel = SimpleNamespace(apply=token_statistics)
    with (
        replacing(trainer, _metrics=metrics, _total_train_tokens=0.0),
        mock.patch.multiple(
            sys.modules["trl.trainer.utils"],
            _ChunkedLogProbFunction=kernel,
            _use_triton=lambda device: False,
        ),
    ):
        yield metrics["train"]
    metrics["train"].pop(_TOKENS, None)  # It would count what fills the rows to one length.


def log(trainer: Any, metrics: Mapping[str, float], batches: Sequence[Mapping[str, Any]]) -> None:
    """Gives the trainer a step's metrics. Every rank calls it, with the batches that it gave."""
    for name, value in metrics.items():
        trainer._metrics["train"][name].append(value)
    counts = (
        x["attention_mask"].sum() if "attention_mask" in x else x["input_ids"].numel()
        for x in batches
    )
    own = torch.as_tensor(sum(counts), device=trainer.args.device)
    trainer._total_train_tokens += int(trainer.accelerator.reduce(own, "sum"))
    trainer._metrics["train"][_TOKENS] = [trainer._total_train_tokens]
