"""Checks a step's arguments against the captured ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from meshplan._errors import InvalidRequest, require
from meshplan._formats.sizes import place_of, varies
from meshplan._formats.structure import USER_KINDS
from meshplan._model import arguments
from meshplan._model.tensor_types import name_of, named
from meshplan.v1 import graph_pb2, program_pb2


class Signature:
    """The call that a program was captured with. Places are spelled as in that call.

    Attributes:
        tensors: Its tensors, with the shapes of the largest batch, by their places.
        rows: The number of rows in that batch.
        with_rows: The places of the tensors that have them.
        media: The places of those that have any number of images or the like, or may be left out.
    """

    def __init__(self, model: nn.Module, program: program_pb2.Program) -> None:
        self._by_keyword = arguments.naming_by_keyword(model)
        self.tensors = {place_of(x): x for x in program.inputs if x.kind in USER_KINDS}
        self._fixed = {x.argument: x.value for x in program.fixed_arguments}
        self._places = {self._by_keyword(place): place for place in (*self.tensors, *self._fixed)}
        self.rows = program.schedule.rows
        free = (k for k, x in self.tensors.items() if x.HasField("pad") and x.type.shape)
        self.media = arguments.media_among(model, free)
        candidates = {
            k: x
            for k, x in self.tensors.items()
            if x.type.shape[:1] == [self.rows] and k not in self.media
        }
        # Beside rows that differ between batches, a fixed size is another, however large.
        varying = [k for k, x in candidates.items() if varies(program.sizes, x, 0)]
        self.with_rows = [k for k, x in candidates.items() if x.HasField("pad") or not varying]

    def place(self, given: str) -> str | None:
        return self._places.get(self._by_keyword(given))

    def name(self, place: str) -> str:
        """What messages call it."""
        return self._by_keyword(place)

    def read(self, args: Sequence[Any], kwargs: Mapping[str, Any], rows: int) -> dict[str, Tensor]:
        """The tensors of a call that may have so many rows."""
        leaves = arguments.leaves(args, kwargs)
        given = {self._by_keyword(place): leaf for place, leaf in leaves.items()}
        require(len(given) == len(leaves), "an argument is given by position and by keyword")
        expected = list(self._places)
        for place in self.media:
            if given.get(self.name(place)) is None:
                type = self.tensors[place].type
                dtype = named(torch.dtype, type.dtype)
                given[self.name(place)] = torch.empty(0, *type.shape[1:], dtype=dtype, device="cpu")
        for name in given:
            require(name in expected, f"unexpected argument {name!r}: the plan takes {expected}")
        for name in expected:
            require(name in given, f"argument {name!r} is missing: the plan takes {expected}")
        for place, captured in self._fixed.items():
            name = self.name(place)
            require(
                repr(given[name]) == captured,
                f"argument {name!r} is {given[name]!r}, but the plan was made for {captured}: "
                "a value that changes must be captured as a tensor",
            )
        tensors = {place: given[self.name(place)] for place in self.tensors}
        for place, value in self.tensors.items():
            shape = [rows, *value.type.shape[1:]] if place in self.with_rows else value.type.shape
            _check_tensor(f"argument {self.name(place)!r}", tensors[place], value, list(shape))
        counts = {self.name(place): len(tensors[place]) for place in self.with_rows}
        require(len(set(counts.values())) <= 1, f"the arguments differ in their rows: {counts}")
        return tensors

    def as_captured(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Mapping[str, Tensor]
    ) -> tuple[list[Any], dict[str, Any]]:
        """A call that has been read, spelled as the capture's, and with these tensors alone."""

        def replace(given: str, leaf: Any) -> Any:
            place = self.place(given)
            return tensors.get(place) if place in self.tensors else leaf

        args, kwargs = arguments.map_leaves(replace, args, kwargs)
        given = {self._by_keyword(str(position)): x for position, x in enumerate(args)} | kwargs
        given |= {self.name(x): tensors.get(x) for x in self.media if "." not in x}
        heads = [place.partition(".")[0] for place in self._places.values()]
        count = max((int(head) + 1 for head in heads if head.isdigit()), default=0)
        args = [given.pop(self._by_keyword(str(position))) for position in range(count)]
        return args, {head: given[head] for head in (*heads, *given) if head in given}


def _check_tensor(what: str, tensor: Any, value: graph_pb2.Input, shape: list[int]) -> None:
    require(isinstance(tensor, Tensor), f"{what} must be a tensor, not a {type(tensor).__name__}")
    require(not tensor.is_meta, f"{what} is on the meta device")
    require(
        not tensor.requires_grad,
        f"{what} requires a gradient, which a step gives only to parameters: detach it, "
        "and call requires_grad_ in forward if the loss needs its gradient",
    )
    is_alike = name_of(tensor.dtype) == value.type.dtype and tensor.ndim == len(shape)
    if is_alike and list(tensor.shape) == shape:
        return
    is_smaller = is_alike and all(map(int.__le__, tensor.shape, shape))
    if value.HasField("pad") and (is_smaller or (shape and tensor.shape[:1] == (0,))):
        return
    limit = f"{'at most ' * value.HasField('pad')}{value.type.dtype}{shape}"
    raise InvalidRequest(
        f"{what} is {name_of(tensor.dtype)}{list(tensor.shape)}, but the plan is for {limit}"
        + " on each rank" * (shape != value.type.shape)
        + ". Capture it with `pad` to take smaller ones" * is_smaller
    )
