"""Runs `torch.export` on a model, in a way that gives one graph whatever its device."""

import contextlib
import copy
import functools
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode

from meshplan import _arguments
from meshplan._capture import diagnose, folding, libraries, results
from meshplan._errors import InvalidRequest
from meshplan._state import Held, held_tensors

# The exported program's names for the model's modules and tensors start with this.
PREFIX = "model."

_CONTAINERS = (list, set, dict, OrderedDict, defaultdict)


@dataclass(frozen=True)
class Exported:
    """A program from the tensors among `arguments` to the loss and the `outputs`."""

    program: torch.export.ExportedProgram
    state: list[Held]
    arguments: dict[str, Any]
    outputs: Sequence[str]
    device_type: str

    @property
    def results(self) -> Sequence[fx.Node]:
        """The nodes of the loss and the outputs."""
        returned: Any = self.program.graph.output_node().args[0]  # What it changes comes first.
        return list(returned[-1 - len(self.outputs) :])


def export(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    outputs: Sequence[str],
    *,
    in_eval_mode: bool = False,
) -> Exported:
    state, arguments = held_tensors(model), _arguments.leaves(args, kwargs)
    batch = {place: leaf for place, leaf in arguments.items() if isinstance(leaf, Tensor)}
    tensors = {held.names[0]: held.tensor for held in state} | batch
    for name, tensor in tensors.items():
        diagnose.check_plain(name, tensor)
    # On meta, autocast does nothing and libraries take other branches, so a fake CPU stands in.
    devices = (tensor.device for tensor in tensors.values() if not tensor.is_meta)
    device = next(devices, torch.device("cpu"))
    mode = FakeTensorMode()

    def stand_in(tensor: Tensor) -> Tensor:
        like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        fake = FakeTensor(mode, like, device).requires_grad_(tensor.requires_grad)
        return nn.Parameter(fake, fake.requires_grad) if isinstance(tensor, nn.Parameter) else fake

    with _restoring(model), _training_defaults(device), _flat(), diagnose.explaining_errors():
        for held in state:
            held.replace(stand_in(held.tensor))
        if in_eval_mode:  # Only now, since some modules change their weights with their mode.
            model.eval()
        # One stand-in for each place, or export would merge inputs that are one object.
        inputs = tuple(stand_in(tensor) for tensor in batch.values())
        program = torch.export.export(_Loss(model, args, kwargs, outputs), inputs, strict=False)
    return Exported(program, state, arguments, outputs, device.type)


class _Loss(nn.Module):
    """A model as a function from the batch's tensors to the loss and the outputs."""

    def __init__(
        self,
        model: nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        outputs: Sequence[str],
    ) -> None:
        super().__init__()
        self.model, self.outputs = model, outputs
        # In a partial, where export does not take the example's tensors for constants.
        self.map_leaves = functools.partial(_arguments.map_leaves, args=args, kwargs=kwargs)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        args, kwargs = self.map_leaves(
            lambda _, leaf: next(given) if isinstance(leaf, Tensor) else leaf
        )
        with (
            _assignments_in_place(self.model),
            libraries.as_in_training(self.model),
            _KeepingContiguous(),
            folding.Folding(),
            diagnose.warning_of_custom_gradients(),
        ):
            result = self.model(*args, **kwargs)
            loss = results.find_loss(result)
        return loss, *results.find_outputs(result, self.outputs)


class _KeepingContiguous(TorchFunctionMode):
    """Records `contiguous` even where it does nothing: another device may give other strides."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is Tensor.contiguous and not args[0].is_leaf:
            func = torch.ops.aten.contiguous.default
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _assignments_in_place(model: nn.Module) -> Iterator[None]:
    """Records `self.buffer = value` as a copy into the buffer at the end of the pass."""
    # Export's own hook for this fails on any buffer of a submodule.
    hooks = nn.modules.module._global_buffer_registration_hooks
    before = [(m._buffers, dict(m._buffers)) for m in model.modules()]
    with mock.patch.dict(hooks, clear=True):
        yield
    for buffers, old in before:
        for key, tensor in old.items():
            if tensor is not None and (new := buffers.get(key)) is not tensor:
                if new is None or (new.shape, new.dtype) != (tensor.shape, tensor.dtype):
                    raise InvalidRequest(
                        f"forward gives the buffer {key!r} another shape or dtype: "
                        "register it as it will be used"
                    )
                with torch.no_grad():
                    tensor.copy_(new)
                buffers[key] = tensor


@contextlib.contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    """Undoes changes to the modules' attributes, and to the lists, dicts and sets among them."""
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
def _flat() -> Iterator[None]:
    """Keeps changes of grad mode and autocast as nodes.

    Export's passes would turn them into subgraphs, and lose a `no_grad` inside an `autocast`.
    """
    with contextlib.ExitStack() as stack:
        for name in ("replace_set_grad_with_hop_pass", "replace_autocast_with_hop_pass"):
            stack.enter_context(mock.patch(f"torch._export.passes.{name}.{name}", lambda *x: x))
        yield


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
