"""Cuts a step's batch into micro-batches, and combines their losses and outputs again."""

from collections.abc import Collection

import torch
from torch import Tensor

from meshplan._distributed import collectives
from meshplan._formats import structure
from meshplan._runtime.program.graphs import Calls
from meshplan.v1 import program_pb2

# What names a result: whether it is an update of the model's state, and its name. None is the loss.
Key = tuple[bool, str] | None


class Step:
    """Training or evaluation of one batch, on one rank.

    Attributes:
        key: It tells this step's random numbers from any other's.
        count: The number of micro-batches.
        calls: The user's code that its nodes call.
    """

    def __init__(
        self,
        program: program_pb2.Program,
        values: dict[str, Tensor],
        key: tuple[int, ...],
        calls: Calls,
    ) -> None:
        """It takes over `values`: the inputs and what the prologue has made of them."""
        self.key, self.count = key, structure.micro_batch_count(program)
        self.calls, self._is_one_pass = calls, self.count * len(program.stages) == 1
        self._values, self._splits = values, program.schedule.splits
        self._wholes: dict[Key, Tensor] = {}
        self._sums: dict[Key, tuple[Tensor, torch.dtype]] = {}

    def micro_batch(self, index: int, names: Collection[str]) -> dict[str, Tensor]:
        """The part that micro-batch `index` has of each value in `names`."""
        values = {name: value for name, value in self._values.items() if name in names}
        if self._is_one_pass:
            self._values.clear()  # So that each is freed after its last reader.
        if self.count == 1:
            return values
        for name in values.keys() & self._splits:
            split = self._splits[name]
            own = collectives.parts(values[name], split, self.count)[index]
            values[name] = own.flatten(split.dim, split.dim + 1).contiguous()
        return values

    def add_loss(self, loss: Tensor) -> None:
        self._add_term(None, loss.detach())

    def add_output(self, index: int, output: program_pb2.Output, value: Tensor) -> None:
        key = output.is_update, output.name
        if not output.HasField("rows"):
            # A count that an update holds must stay exact.
            is_count = output.is_update and not (value.is_floating_point() or value.is_complex())
            self._add_term(key, value.double() if is_count and self.count > 1 else value)
            return
        if key not in self._wholes:
            shape = list(value.shape)
            shape[output.rows.dim] *= self.count
            self._wholes[key] = value.new_empty(shape)
        own = collectives.parts(self._wholes[key], output.rows, self.count)[index]
        own.copy_(value.view(own.shape))

    def finish(self) -> dict[Key, Tensor]:
        """The results that this rank has computed."""
        self._values.clear()
        for name, (total, dtype) in self._sums.items():
            self._wholes[name] = total.div_(self.count).to(dtype) if self.count > 1 else total
        return self._wholes

    def _add_term(self, name: Key, term: Tensor) -> None:
        if name in self._sums:
            self._sums[name][0].add_(term)
            return
        # A copy, since some losses are a view of all their terms. bfloat16 would lose a long sum.
        wide = torch.promote_types(term.dtype, torch.float32) if self.count > 1 else term.dtype
        total = term.to(wide, copy=True, memory_format=torch.contiguous_format)
        self._sums[name] = total, term.dtype if term.is_floating_point() else wide
