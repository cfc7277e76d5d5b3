"""Checks a step's arguments against those that the model was captured with."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from meshplan import _arguments
from meshplan._apply.validate import require
from meshplan._tensor_types import check_type
from meshplan.v1 import graph_pb2, program_pb2

_USER_KINDS = (graph_pb2.INPUT_KIND_USER, graph_pb2.INPUT_KIND_UNSPECIFIED)


class BatchReader:
    def __init__(
        self, model: nn.Module, program: program_pb2.Program, device: torch.device
    ) -> None:
        self.device = device
        formals = inspect.signature(model.forward).parameters.values()
        self._keywords = {
            str(position): formal.name
            for position, formal in enumerate(formals)
            if formal.kind == formal.POSITIONAL_OR_KEYWORD
        }
        tensors = (value for value in program.inputs if value.kind in _USER_KINDS)
        self._tensors = {self._by_keyword(value.argument or value.name): value for value in tensors}
        self._fixed = {self._by_keyword(f.argument): f.value for f in program.fixed_arguments}

    def read(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
        """The batch's tensors on this rank's device, by their names in the program."""
        leaves = _arguments.leaves(args, kwargs)
        given = {self._by_keyword(place): leaf for place, leaf in leaves.items()}
        require(len(given) == len(leaves), "an argument is given by position and by keyword")
        expected = [*self._tensors, *self._fixed]
        for place in given:
            require(place in expected, f"unexpected argument {place!r}: the plan takes {expected}")
        for place in expected:
            require(place in given, f"argument {place!r} is missing: the plan takes {expected}")
        for place, captured in self._fixed.items():
            require(
                repr(given[place]) == captured,
                f"argument {place!r} is {given[place]!r}, but the plan was made for {captured}: "
                "a value that changes must be captured as a tensor",
            )
        return {
            value.name: self._read_tensor(f"argument {place!r}", given[place], value)
            for place, value in self._tensors.items()
        }

    def _read_tensor(self, what: str, tensor: Any, value: graph_pb2.Input) -> Tensor:
        require(
            isinstance(tensor, Tensor), f"{what} must be a tensor, not a {type(tensor).__name__}"
        )
        check_type(what, tensor, value.type)
        require(not tensor.is_meta, f"{what} is on the meta device")
        require(
            value.requires_grad or not tensor.requires_grad,
            f"{what} requires a gradient, and did not at capture: detach it",
        )
        moved: Tensor = tensor.to(self.device)
        # The program's views are valid for the strides that were captured.
        return moved if moved.stride() == tuple(value.type.strides) else moved.contiguous()

    def _by_keyword(self, place: str) -> str:
        """One name for an argument, whether it is passed by position or by keyword."""
        head, dot, rest = place.partition(".")
        return self._keywords.get(head, head) + dot + rest
