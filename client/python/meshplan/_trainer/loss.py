"""A trainer's `training_step` as a module that can be captured, and that returns the loss."""

import contextlib
from collections.abc import Mapping
from typing import Any

import transformers
from torch import Tensor, nn

from meshplan._torch.trainers import hooks, trl
from meshplan._trainer import trl_metrics
from meshplan.v1 import graph_pb2

ITEMS, STEPS = "num_items_in_batch", "accumulation_steps"

# With a number as their second operand, these only scale their first.
_SCALING = ("aten.mul", "aten.mul_", "aten.div", "aten.div_", "aten.to")


class TrainerLoss(nn.Module):
    """Its submodules are the trainer's, such as `model` and `ref_model`.

    Attributes:
        metrics: The names of what a call returns besides "loss". A trace finds them.
    """

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self.trainer, self.model, self.metrics = trainer, trainer.model, trl_metrics.Names()
        for name, value in vars(trainer).items():
            if isinstance(value, nn.Module) and value not in set(self.modules()):
                self.add_module(name, value)

    def forward(
        self, accumulation_steps: Tensor, num_items_in_batch: Tensor | None, **batch: Any
    ) -> dict[str, Tensor]:
        trainer, is_trl = self.trainer, trl.is_trl(self.trainer)
        accelerator = _Joined(trainer.accelerator, is_trl)
        logged: Mapping[str, list[Any]] = {}
        with contextlib.ExitStack() as stack:
            stack.enter_context(hooks.only_computing_loss(trainer, accelerator, accumulation_steps))
            if is_trl:
                patch = trl.patched_for_capture(trainer, trl_metrics.token_statistics)
                logged = stack.enter_context(patch)
                stack.enter_context(trl_metrics.CountsAsTensors())
            transformers.Trainer.training_step(trainer, self.model, batch, num_items_in_batch)
        return {"loss": accelerator.loss, **self.metrics.note(logged)}


class _Joined:
    """An accelerator as the captured step sees it, which has the rows of all ranks."""

    loss: Tensor

    def __init__(self, accelerator: Any, gathers_metrics: bool) -> None:
        self._accelerator, self._gathers_metrics = accelerator, gathers_metrics

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def backward(self, loss: Tensor) -> None:
        self.loss = loss

    def gather(self, tensor: Tensor) -> Any:
        return trl_metrics.Metric(tensor) if self._gathers_metrics else tensor

    gather_for_metrics = gather

    def reduce(self, tensor: Tensor, reduction: str = "sum", scale: float = 1.0) -> Tensor:
        return tensor * scale


def is_sum_over_items(graph: graph_pb2.Graph) -> bool:
    """Whether the loss is something over `num_items_in_batch`, with nothing added.

    By the trainer's rules that is a sum over the items, so the losses of several batches add up to
    that of the batches joined.
    """
    producers = {node.name: node for node in graph.nodes}
    count = next((x.name for x in graph.inputs if x.argument == ITEMS), None)

    def operands(name: str) -> list[str]:
        return [x.value for x in producers[name].args if x.value] if name in producers else []

    def follows_from_count(name: str) -> bool:
        while len(operands(name)) == 1:
            (name,) = operands(name)
        return name == count

    value = graph.outputs[0]
    while len(operands(value)) == 1 and producers[value].op in _SCALING:
        (value,) = operands(value)
    is_quotient = len(operands(value)) == 2 and producers[value].op in ("aten.div", "aten.div_")
    return is_quotient and follows_from_count(operands(value)[1])
