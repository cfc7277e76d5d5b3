"""What the micro-batches of one step share: the batch going in, and the results coming out."""

from collections.abc import Collection

import torch
from torch import Tensor

from meshplan._apply import collectives, structure
from meshplan.v1 import program_pb2


class Step:
    """Training or evaluation of one batch, on one rank.

    Attributes:
        key: It tells this step's random numbers from any other's.
        count: The number of micro-batches.
    """

    def __init__(
        self, program: program_pb2.Program, values: dict[str, Tensor], key: tuple[int, ...]
    ) -> None:
        """It takes over `values`: the inputs and what the prologue has made of them."""
        self.key, self.count = key, structure.micro_batch_count(program)
        self._values, self._splits = values, program.schedule.splits
        self._wholes: dict[str | None, Tensor] = {}
        self._sums: dict[str | None, tuple[Tensor, torch.dtype]] = {}

    def micro_batch(self, index: int, names: Collection[str]) -> dict[str, Tensor]:
        """Its part of those values that have these names."""
        values = {name: value for name, value in self._values.items() if name in names}
        if self.count == 1:
            self._values.clear()  # So that each is freed after its last reader.
            return values
        for name in values.keys() & self._splits:
            split = self._splits[name]
            own = collectives.parts(values[name], split, self.count)[index]
            values[name] = own.flatten(split.dim, split.dim + 1).contiguous()
        return values

    def add_loss(self, loss: Tensor) -> None:
        self._add_term(None, loss.detach())

    def add_output(self, index: int, output: program_pb2.Output, value: Tensor) -> None:
        if not output.HasField("rows"):
            self._add_term(output.name, value)
            return
        if output.name not in self._wholes:
            shape = list(value.shape)
            shape[output.rows.dim] *= self.count
            self._wholes[output.name] = value.new_empty(shape)
        own = collectives.parts(self._wholes[output.name], output.rows, self.count)[index]
        own.copy_(value.view(own.shape))

    def finish(self) -> dict[str | None, Tensor]:
        """The outputs that this rank has computed, by name, and under None the loss."""
        self._values.clear()
        for name, (total, dtype) in self._sums.items():
            self._wholes[name] = total.div_(self.count).to(dtype) if self.count > 1 else total
        return self._wholes

    def _add_term(self, name: str | None, term: Tensor) -> None:
        if name in self._sums:
            self._sums[name][0].add_(term)
            return
        # A copy, since some losses are a view of all their terms. bfloat16 would lose a long sum.
        wide = torch.promote_types(term.dtype, torch.float32) if self.count > 1 else term.dtype
        total = term.to(wide, copy=True, memory_format=torch.contiguous_format)
        self._sums[name] = total, term.dtype if term.is_floating_point() else wide
