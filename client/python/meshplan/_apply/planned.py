"""What `meshplan.apply` returns."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshplan._apply.batch import BatchReader
from meshplan._apply.root import Root


class PlannedModel:
    """A model that trains with a plan. Every rank makes the same calls, in the same order."""

    def __init__(self, model: nn.Module, batch: BatchReader, root: Root, seed: int) -> None:
        self._model, self._batch, self._root, self._seed = model, batch, root, seed
        self._steps = 0

    def step(self, /, *args: Any, **kwargs: Any) -> Tensor:
        """Runs forward and backward on the global batch, adds to `.grad`, and returns the loss.

        The arguments are those of the capture: tensors of the same shapes and dtypes, equal on
        every rank, and the same other values. Raises InvalidRequest otherwise.
        """
        loss, _ = self._root.train(self._batch.read(args, kwargs), (self._seed, self._steps))
        self._steps += 1
        return loss

    def parameters(self) -> Iterator[nn.Parameter]:
        """The parameters with their global shapes: DTensors, or plain tensors on one device."""
        return self._model.parameters()

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Like `parameters`, with the model's names. A tied parameter comes once."""
        return self._model.named_parameters()

    def full_state_dict(self) -> dict[str, Any]:
        """A copy of the model's `state_dict`, with whole, plain tensors on every rank."""

        @functools.cache  # Tied names share one copy.
        def whole(tensor: Tensor) -> Tensor:
            tensor = tensor.detach()
            return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).clone()

        state = self._model.state_dict(keep_vars=True)
        return {name: whole(x) if isinstance(x, Tensor) else x for name, x in state.items()}
