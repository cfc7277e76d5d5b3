"""Runs `torch.export` on a model whose tensors are replaced with fake ones.

So no weight is read, and a model on the meta device gives the same graph as on the CPU. The model
gets its own tensors back afterwards, even if the trace fails.
"""

import contextlib
import copy
import warnings
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn

from meshplan._capture.python_state.dimensions import Dimensions
from meshplan._capture.tracing import diagnose
from meshplan._capture.tracing.function_mode import FunctionMode
from meshplan._formats.sizes import Shapes
from meshplan._model.arguments import leaves, map_leaves, media_among
from meshplan._model.tensor_types import empty_as
from meshplan._model.tensors import ModelTensor, held_tensors
from meshplan._torch import tracing
from meshplan._torch.modules import without_buffer_hooks
from meshplan._torch.symbols import assume, guards
from meshplan._torch.tracing import FakeTensor, FakeTensorMode

_MAX_GUARD_OPERATIONS = 40
_CONTAINERS = (list, set, dict, OrderedDict, defaultdict)

# From the arguments and keywords of a model's call to the loss and the outputs.
Run = Callable[[list[Any], dict[str, Any]], Sequence[Tensor]]


@dataclass(frozen=True)
class Example:
    """A call of a model. Only the types of its tensors count.

    Attributes:
        types: By name, what stands in for a tensor of the model that has that shape.
        largest: The shapes of the largest batch, where they are not this one's.
    """

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    device: torch.device
    types: Mapping[str, Tensor]
    largest: Shapes = field(default_factory=dict)

    @property
    def shapes(self) -> Shapes:
        found = leaves(self.args, self.kwargs).items()
        return {place: tuple(x.shape) for place, x in found if isinstance(x, Tensor)}

    @classmethod
    def of(cls, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Example":
        """For a model that is not distributed. It refuses tensors that are not plain."""
        found = leaves(args, kwargs).items()
        tensors = {held.names[0]: held.tensor for held in held_tensors(model)}
        tensors |= {place: leaf for place, leaf in found if isinstance(leaf, Tensor)}
        for name, tensor in tensors.items():
            diagnose.check_plain(name, tensor)
        return cls(args, kwargs, device_of(tensors.values()), {})


def device_of(tensors: Any) -> torch.device:
    """The device to trace on. For meta it is the CPU, since autocast does nothing on meta."""
    return next((each.device for each in tensors if not each.is_meta), torch.device("cpu"))


@dataclass(frozen=True)
class Exported:
    """A program from the tensors among `arguments` to `results`, the loss first."""

    program: torch.export.ExportedProgram
    state: list[ModelTensor]
    arguments: dict[str, Any]
    results: Sequence[fx.Node]


def export(
    model: nn.Module, example: Example, run: Run, dimensions: Dimensions, free: Mapping[str, range]
) -> Exported:
    """Each dimension in `free` that is above 1 becomes one of the `dimensions`."""
    state, arguments = held_tensors(model), leaves(example.args, example.kwargs)
    shapes = example.shapes
    media = media_among(model, shapes)
    dynamic = tuple(
        {dim: torch.export.Dim.AUTO for dim in free.get(place, ()) if shape and shape[dim] > 1}
        for place, shape in shapes.items()
    )
    mode = FakeTensorMode()

    def stand_in(tensor: Tensor, like: Tensor | None = None) -> Tensor:
        like = tensor if like is None or like.shape != tensor.shape else like
        fake = FakeTensor(mode, empty_as(like, "meta"), example.device)
        fake.requires_grad_(tensor.requires_grad)
        return nn.Parameter(fake, fake.requires_grad) if isinstance(tensor, nn.Parameter) else fake

    count = 0

    def forward(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        nonlocal count
        by_place = dict(zip(shapes, tensors, strict=True))
        dimensions.bind(by_place)
        _share_rows({x: by_place[x] for x in shapes if x in free and x not in media}, dimensions)
        given = iter(tensors)
        call = map_leaves(
            lambda _, leaf: next(given) if isinstance(leaf, Tensor) else leaf,
            example.args,
            example.kwargs,
        )
        untangled = _Untangled(dimensions) if dimensions.places else contextlib.nullcontext()
        # Export's own hook for assigned buffers fails on any buffer of a submodule.
        with without_buffer_hooks(), untangled:
            results = tuple(run(*call))
        count = len(results)
        return results

    with (
        _restoring(model),
        _training_defaults(example.device),
        tracing.modes_as_nodes(),
        tracing.lists_through_items(),
        tracing.leaving_guards_unsolved(),
        diagnose.explaining_errors(model),
    ):
        for held in state:
            held.replace(stand_in(held.tensor, example.types.get(held.names[0])))
        # One stand-in for each place, or export would merge inputs that are one object.
        inputs = tuple(stand_in(leaf) for leaf in arguments.values() if isinstance(leaf, Tensor))
        program = torch.export.export(
            _Holder(model, forward),
            inputs,
            dynamic_shapes={"tensors": dynamic} if any(dynamic) else None,
            strict=False,
        )
    returned: Any = program.graph.output_node().args[0]  # What it changes comes first.
    return Exported(program, state, arguments, returned[-count:])


def _share_rows(tensors: Mapping[str, Tensor], dimensions: Dimensions) -> None:
    """The most common first dimension is the rows of the batch, and one symbol."""
    firsts = {x: (dimensions.largest[x][:1], dimensions.shapes[x][:1]) for x in tensors}
    counts = Counter(each for each in firsts.values() if each[1] > (1,))
    rows = [
        tensors[x].size(0) for x in tensors if [firsts[x]] == [k for k, _ in counts.most_common(1)]
    ]
    for other in rows[1:]:
        assume(rows[0] == other)


class _Untangled(FunctionMode):
    """Ends a trace whose sizes grow into formulas on which PyTorch would spend many minutes."""

    def __init__(self, dimensions: Dimensions) -> None:
        super().__init__()
        self._env, self._checked = dimensions.env, 0

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        new = guards(self._env, self._checked)
        self._checked += len(new)
        if any(sympy.count_ops(guard) > _MAX_GUARD_OPERATIONS for guard in new):
            raise diagnose.Uncapturable("its sizes are too involved to be symbols")
        return func(*args, **kwargs)


class _Holder(nn.Module):
    """A function of the batch's tensors, in a module that has the model's."""

    def __init__(self, model: nn.Module, function: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self.function(tensors)


@contextlib.contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    """Puts back the modules' own tensors, and the containers that export replaces with copies."""
    tables = [vars(module) for module in model.modules()]
    inner = [v for table in tables for v in table.values() if type(v) in _CONTAINERS]
    saved: list[tuple[Any, Any]] = [(each, copy.copy(each)) for each in (*tables, *inner)]
    try:
        with warnings.catch_warnings():
            # Export warns of them, as of the list of weights that every recurrent layer keeps.
            warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
            yield
    finally:
        for container, contents in saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)


@contextlib.contextmanager
def _training_defaults(device: torch.device) -> Iterator[None]:
    """Sets aside the caller's `no_grad`, `inference_mode` and `torch.device("meta")`."""
    on_meta = torch.get_default_device().type == "meta"
    with (
        device if on_meta else contextlib.nullcontext(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield
