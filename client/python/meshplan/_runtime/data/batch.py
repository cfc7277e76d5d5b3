"""Checks a step's arguments against the captured ones, and makes the global batch of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from meshplan._distributed.mesh import Mesh
from meshplan._errors import InvalidRequest, require, within
from meshplan._formats.structure import USER_KINDS, check_axes
from meshplan._model import arguments
from meshplan._model.tensor_types import as_bytes, meta_tensor, name_of, named
from meshplan._torch.distributed import all_gather
from meshplan.v1 import graph_pb2, plan_pb2, program_pb2


class BatchReader:
    """The batch has `rows` rows, of which this rank is given `own_rows` in a local step.

    An argument whose first dimension is another is the same on every rank.
    """

    def __init__(self, model: nn.Module, plan: plan_pb2.Plan, mesh: Mesh) -> None:
        self._mesh, self._by_keyword = mesh, arguments.naming_by_keyword(model)
        tensors = [value for value in plan.program.inputs if value.kind in USER_KINDS]
        self._tensors = {self._place(value): value for value in tensors}
        places = [x.argument or x.name for x in tensors] + [
            x.argument for x in plan.program.fixed_arguments
        ]
        self._heads = [place.partition(".")[0] for place in places]
        self._fixed = {self._by_keyword(f.argument): f.value for f in plan.program.fixed_arguments}

        self.rows = plan.program.schedule.rows
        self._axes = sorted(axis for axis in plan.data_axes if mesh.sizes[axis : axis + 1] != [1])
        with within("data_axes"):
            check_axes(self._axes, mesh.sizes)
        while self.rows % mesh.size(self._axes):
            self._axes.pop()  # It splits inside the rows.
        self.data_size = mesh.size(self._axes)
        self.data_rank = mesh.position(self._axes)
        share = self.rows // self.data_size
        self.own_rows = slice(self.data_rank * share, (self.data_rank + 1) * share)

    def read(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], is_local: bool
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Two sets of tensors by their place.

        The first have the global shapes, on this rank's device, with what it was given. The second
        are those of the arguments that all ranks must have been given alike.
        """
        rows = self.own_rows if is_local else slice(0, self.rows)
        given = self._check(args, kwargs)
        batch = {place: self._pad(place, given[place], rows) for place in self._tensors}
        counts = {place: len(given[place]) for place in batch if self._has_rows(place)}
        require(len(set(counts.values())) <= 1, f"the arguments differ in their rows: {counts}")
        return batch, {x: given[x] for x in batch if not (is_local and self._has_rows(x))}

    def complete(
        self, batch: Mapping[str, Tensor], is_local: bool, program: program_pb2.Program
    ) -> dict[str, Tensor]:
        """The global batch, by the names in the program. All must call it."""
        for place in filter(self._has_rows, batch) if is_local else ():
            self._gather_rows(batch[place].detach())
        return {x.name: batch[self._place(x)] for x in program.inputs if x.kind in USER_KINDS}

    def as_captured(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """A call that has been read, as the capture's was: by position or keyword, and as large."""

        def enlarge(place: str, leaf: Any) -> Any:
            value = self._tensors.get(self._by_keyword(place))
            return leaf if value is None else meta_tensor(value.type)

        args, kwargs = arguments.map_leaves(enlarge, args, kwargs)
        given = {self._by_keyword(str(position)): x for position, x in enumerate(args)} | kwargs
        count = max((int(head) + 1 for head in self._heads if head.isdigit()), default=0)
        args = [given.pop(self._by_keyword(str(position))) for position in range(count)]
        return args, {head: given[head] for head in (*self._heads, *given) if head in given}

    def without_rows(self, batch: Any) -> Any:
        """From a collated batch of one row, that of a rank to which none falls."""

        def cut(place: str, leaf: Any) -> Any:
            place = self._by_keyword(place)
            is_shared = place in self._tensors and not self._has_rows(place)
            has_row = isinstance(leaf, Tensor) and leaf.shape[:1] == (1,) and not is_shared
            return leaf[:0] if has_row else leaf

        # Its keys or positions are those of a step's arguments.
        (result,), _ = arguments.map_leaves(lambda at, x: cut(at[2:] or "0", x), [batch], {})
        return result

    def _place(self, value: graph_pb2.Input) -> str:
        return self._by_keyword(value.argument or value.name)

    def _has_rows(self, place: str) -> bool:
        return self._tensors[place].type.shape[:1] == [self.rows]

    def _check(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        leaves = arguments.leaves(args, kwargs)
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
        for place in self._tensors:
            what, tensor = f"argument {place!r}", given[place]
            kind = type(tensor).__name__
            require(isinstance(tensor, Tensor), f"{what} must be a tensor, not a {kind}")
            require(not tensor.is_meta, f"{what} is on the meta device")
            require(
                not tensor.requires_grad,
                f"{what} requires a gradient, which a step gives only to parameters: detach it, "
                "and call requires_grad_ in forward if the loss needs its gradient",
            )
        return given

    def _pad(self, place: str, tensor: Tensor, rows: slice) -> Tensor:
        """A tensor of the global shape, with `tensor` at the start of `rows`."""
        value = self._tensors[place]
        shape, start = list(value.type.shape), 0
        if self._has_rows(place):
            shape[0], start = rows.stop - rows.start, rows.start
        _check_fits(f"argument {place!r}", tensor, value, shape)
        device, is_gpu = self._mesh.device, self._mesh.device.type == "cuda"
        if list(tensor.shape) == value.type.shape:
            # The program's views are valid for the strides that were captured.
            is_as_captured = tensor.stride() == tuple(value.type.strides)
            moved = self._pinned(tensor, is_as_captured).to(device, non_blocking=is_gpu)
            return moved if moved.stride() == tuple(value.type.strides) else moved.contiguous()
        dtype = named(torch.dtype, value.type.dtype)
        whole = torch.full(tuple(value.type.shape), value.pad, dtype=dtype, device=device)
        if tensor.numel():
            own = whole[start:][tuple(map(slice, tensor.shape))]
            own.copy_(self._pinned(tensor, keeps_strides=False), non_blocking=is_gpu)
        return whole

    def _pinned(self, tensor: Tensor, keeps_strides: bool) -> Tensor:
        """A GPU reads pinned memory when it gets there, and the host need not wait for that.

        So even a pinned tensor is copied: by then, the caller may have put the next batch in it.
        """
        if not tensor.is_cpu or self._mesh.device.type != "cuda":
            return tensor
        layout = torch.preserve_format if keeps_strides else torch.contiguous_format
        return torch.empty_like(tensor, pin_memory=True, memory_format=layout).copy_(tensor)

    def _gather_rows(self, whole: Tensor) -> None:
        """Fills in the other ranks' rows, in place and from the innermost axis outwards."""
        length = whole.nbytes // self.data_size
        start = self.data_rank * length
        for axis in reversed(self._axes if length else []):
            data = as_bytes(whole)
            own = data.narrow(0, start, length)
            start -= self._mesh.coordinate(axis) * length
            length *= self._mesh.sizes[axis]
            all_gather(data.narrow(0, start, length), own, self._mesh.process_group(axis))


def _check_fits(what: str, tensor: Tensor, value: graph_pb2.Input, shape: list[int]) -> None:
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
