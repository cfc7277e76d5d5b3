"""Cuts a step's batch into micro-batches, and combines their losses and outputs again."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from meshplan._distributed import collectives
from meshplan._distributed.shares import Shares
from meshplan._formats import sizes, structure
from meshplan._runtime.program.calls import Calls
from meshplan.v1 import placement_pb2, program_pb2

# What names a result: whether it is an update of the model's state, and its name. None is the loss.
Key = tuple[bool, str] | None


class Step:
    """Training or evaluation of one batch, on one rank.

    Attributes:
        key: It tells this step's random numbers from any other's.
        count: The number of micro-batches that run. A small batch leaves the last ones out.
        is_cut: The program has several, even if this batch needs only one.
        calls: The user's code that its nodes call.
        shares: The values of the program's sizes, for each micro-batch.
    """

    def __init__(
        self,
        program: program_pb2.Program,
        values: dict[str, Tensor],
        key: tuple[int, ...],
        calls: Calls,
        shares: Shares,
    ) -> None:
        """It takes over `values`: the inputs and what the prologue has made of them."""
        self._planned = structure.micro_batch_count(program)
        self.key, self.count, self.is_cut = key, shares.parts, self._planned > 1
        self.calls, self._is_one_pass = calls, self._planned * len(program.stages) == 1
        self.shares, self._whole = [*map(shares.of_part, range(self.count))], shares
        self._values, self._splits = values, program.schedule.splits
        self._wholes: dict[Key, Tensor] = {}
        self._sums: dict[Key, tuple[Tensor, torch.dtype]] = {}

    def micro_batch(self, index: int, names: Collection[str]) -> dict[str, Tensor]:
        """The part that micro-batch `index` has of each value in `names`."""
        values = {name: value for name, value in self._values.items() if name in names}
        if self._is_one_pass:
            self._values.clear()  # So that each is freed after its last reader.
        for name in values.keys() & self._splits if self.is_cut else ():
            split = self._splits[name]
            runs = self._views(values[name], split, index)
            own = runs[0] if len(runs) == 1 else torch.cat(runs, split.dim + 1)
            values[name] = own.flatten(split.dim, split.dim + 2).contiguous()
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
            dim = output.rows.dim
            varies = output.rows.HasField("size")
            shape[dim] = self._whole[output.rows.size] if varies else shape[dim] * self.count
            self._wholes[key] = value.new_empty(shape)
        (own,) = self._views(self._wholes[key], output.rows, index)
        own.copy_(value.reshape(own.shape))

    def finish(self) -> dict[Key, Tensor]:
        """The results that this rank has computed."""
        self._values.clear()
        for name, (total, dtype) in self._sums.items():
            self._wholes[name] = total.div_(self.count).to(dtype) if self.count > 1 else total
        return self._wholes

    def _views(self, whole: Tensor, split: placement_pb2.Split, index: int) -> list[Tensor]:
        """A micro-batch's runs of a tensor, with the split dimension as (blocks, run, rest)."""
        dim, shares = split.dim, self._whole
        if not split.HasField("size"):
            return [collectives.parts(whole, split, self._planned)[index].unsqueeze(dim + 2)]
        digits, blocks, position = sizes.digits(shares.table, split.size), split.blocks, 0
        while position + 1 < len(digits) and blocks >= shares.table[digits[position]].value:
            blocks //= int(shares.table[digits[position]].value)
            position += 1
        outer, inner = (
            math.prod(shares[x] for x in each)
            for each in (digits[:position], digits[position + 1 :])
        )
        view = torch.unflatten(whole, dim, (outer, shares[digits[position]], inner))
        runs = shares.micro_batch_runs(digits[position], blocks, index)
        return [view.narrow(dim + 1, start, length) for start, length in runs]

    def _add_term(self, name: Key, term: Tensor) -> None:
        if name in self._sums:
            self._sums[name][0].add_(term)
            return
        # A copy, since some losses are a view of all their terms. bfloat16 would lose a long sum.
        wide = torch.promote_types(term.dtype, torch.float32) if self.count > 1 else term.dtype
        total = term.to(wide, copy=True, memory_format=torch.contiguous_format)
        self._sums[name] = total, term.dtype if term.is_floating_point() else wide
