"""Plans a trainer's step, and runs it on the batches that the trainer's loop hands over."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import convert_to_fp32
from torch import Tensor

from meshplan._capture.capture import capture
from meshplan._distributed import failures, ranks
from meshplan._model.arguments import media_among
from meshplan._runtime.parallelize import parallelize
from meshplan._torch.trainers import trl
from meshplan._trainer import trl_metrics
from meshplan._trainer.batches import Batch, Batches, Shapes, arguments_in, has_rows
from meshplan._trainer.loss import ITEMS, STEPS, TrainerLoss, is_sum_over_items


class Steps:
    """Every rank makes one, which distributes the trainer's models.

    Where the losses of the accumulated batches add up to that of their rows joined, one planned
    step takes them all, and the plan chooses its micro-batches. Otherwise each gets a step.

    Attributes:
        pending: The batches that wait for the others of their step.
    """

    def __init__(self, trainer: Any, options: Mapping[str, Any]) -> None:
        options, args = dict(options), trainer.args
        self._trainer, self._loss, self.pending = trainer, TrainerLoss(trainer), list[Batch]()
        self._prepare_modules()
        loader = trainer.get_train_dataloader()
        rows = getattr(loader, "total_batch_size", 0) // ranks.count() or args.train_batch_size
        self._batches = Batches(loader, rows, _pad_token(trainer), options.pop("pad", {}))
        if (largest := options.pop("kwargs", None)) is None:
            shapes = self._batches.largest(getattr(args, "max_length", None))
        else:
            shapes = {name: list(x.shape) for name, x in largest.items() if has_rows(x)}
        _, items = trainer.get_batch_samples(iter([self._batches.example]), 1, args.device)

        with self._autocast(options):
            found = None
            with failures.agreeing():
                if ranks.rank() == 0:
                    example, rules = self._example(shapes, 1, items), options.get("rules")
                    graph = capture(self._loss, kwargs=example, evaluation=False, rules=rules)
                    found = is_sum_over_items(graph.proto), self._loss.metrics.all
            self._joins, metrics = ranks.from_rank(0, found) or (False, [])
            steps = args.gradient_accumulation_steps
            self.planned = parallelize(
                self._loss,
                kwargs=self._example(shapes, ranks.count() * (steps if self._joins else 1), items),
                pad=self._batches.pads,
                outputs=metrics,
                evaluation=False,
                accumulate=steps > 1 and not self._joins,
                **options,
            )
        # A tensor that has neither the batch's rows nor their images is needed whole.
        self._media = media_among(self._loss, shapes)
        self._is_local = len({x[0] for k, x in shapes.items() if k not in self._media}) == 1
        self._peers = _group_of_equal(self.planned.data_rank if self._is_local else 0)

    def run(self, collated: Any, items: Tensor | None) -> Tensor:
        """Returns what the batch adds to the step's loss: 0 while it waits for the others."""
        trainer = self._trainer
        self.pending.append(arguments_in(collated))
        steps = trainer.current_gradient_accumulation_steps
        if self._joins and len(self.pending) < steps:
            return torch.zeros((), device=trainer.args.device)
        parts = own = self.pending
        self.pending = []
        if self._peers is not None:
            sent = [{k: x.cpu() if has_rows(x) else x for k, x in part.items()} for part in own]
            gathered: list[Any] = [None] * self._peers.size()
            with failures.communicating():
                dist.all_gather_object(gathered, sent, self._peers)
            parts = list(itertools.chain(*zip(*gathered, strict=True)))
        # The trainer's loss is the mean of the ranks'. For a mean over rows that is the loss of the
        # joined batch, and for a sum over items it is if there are so many times more items.
        items = None if items is None else items * ranks.count()
        with failures.communicating():
            batch = self._batches.joined(parts, self._media) | {
                ITEMS: items,
                STEPS: torch.tensor(steps),
            }
        loss = (self.planned.step_local if self._is_local else self.planned.step)(**batch)
        if trl.is_trl(trainer):
            trl.log(trainer, trl_metrics.numbers(self.planned.outputs), own)
        return loss.to(trainer.args.device)

    def _prepare_modules(self) -> None:
        """Freezes what no optimizer updates, and widens results as the accelerator would have."""
        model, groups = self._trainer.model, self._trainer.optimizer.param_groups
        trained = {*model.parameters(), *(x for group in groups for x in group["params"])}
        for parameter in set(self._loss.parameters()) - trained:
            parameter.requires_grad_(False)
        if self._trainer.args.bf16:
            model.register_forward_hook(lambda _, __, result: convert_to_fp32(result))
        model.train()

    def _autocast(self, options: Mapping[str, Any]) -> contextlib.AbstractContextManager[Any]:
        """Without a precision, the weights keep their dtypes, and a step has the capture's."""
        device = next((x.device for x in self._loss.parameters() if not x.is_meta), None)
        is_on = self._trainer.args.bf16 and not options.get("precision")
        return torch.autocast(device.type if device else "cpu", torch.bfloat16, is_on)

    def _example(self, shapes: Shapes, copies: int, items: Tensor | None) -> Batch:
        batch = self._batches.example | {ITEMS: items, STEPS: torch.tensor(1)}
        for name, (rows, *others) in shapes.items():
            batch[name] = torch.empty(
                rows * copies, *others, dtype=batch[name].dtype, device="meta"
            )
        return {k: x.to("meta") if isinstance(x, Tensor) else x for k, x in batch.items()}


def _pad_token(trainer: Any) -> int:
    """A classifier finds a row's last token by the configuration's."""
    owners = getattr(trainer.model, "config", None), trainer.processing_class
    tokens = (getattr(owner, "pad_token_id", None) for owner in owners)
    return next((x for x in tokens if isinstance(x, int) and x >= 0), 0)


def _group_of_equal(key: int) -> dist.ProcessGroup | None:
    """The ranks that give this key, on the host. None if each is alone."""
    keys = ranks.from_all(key)
    if len(set(keys)) == len(keys):
        return None
    members = [[rank for rank, own in enumerate(keys) if own == x] for x in sorted(set(keys))]
    group: dist.ProcessGroup = dist.new_subgroups_by_enumeration(members, backend="gloo")[0]
    return group
