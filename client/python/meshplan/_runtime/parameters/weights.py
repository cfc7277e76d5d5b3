"""`Weights`: this rank's part of each of the model's tensors.

The model stays the user's, who may replace, tie, freeze or add tensors between steps.
`sync_with_model` notices that, and distributes what is new. A parameter that has a layout never
moves.
"""

import weakref
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from meshplan._distributed import ranks
from meshplan._distributed.mesh import Mesh
from meshplan._errors import require
from meshplan._formats import structure
from meshplan._model.slices import TensorSlices
from meshplan._model.tensor_types import as_bytes, named
from meshplan._model.tensors import ModelTensor, held_tensors
from meshplan._runtime.parameters import dtensors, matching, shards, stage_gradients
from meshplan._runtime.parameters.forwarding import data_of, replace_contents
from meshplan._runtime.parameters.layout import ParameterLayout, layouts_in
from meshplan.v1 import graph_pb2, plan_pb2, planner_pb2, program_pb2

# A pipeline leaves other stages' parameters on meta, where they would pass for uninitialized.
_DISTRIBUTED = weakref.WeakSet[nn.Module]()


@dataclass(frozen=True)
class StoredTensor:
    """What this rank has of one of the model's tensors.

    `held.tensor` is the user's object, and `tensor` has the data. They differ for a DTensor.
    """

    held: ModelTensor
    tensor: Tensor  # On the meta device if only other meshes of a pipeline have it.
    shard: shards.Shard

    @property
    def slices(self) -> TensorSlices:
        return self.shard.of(self.tensor)


class Weights:
    """The model's tensors, which are in `stored` after `place`.

    Attributes:
        folders: By module, the folder or file that its tensors were read from.
        version: It changes when a parameter's name comes to stand for other storage.
        widened: The parameters that have got a master weight since the plan was made.
    """

    def __init__(self, model: nn.Module, plan: plan_pb2.Plan) -> None:
        """Refuses a model that the plan is not for, and changes nothing."""
        require(model not in _DISTRIBUTED, "the model is already distributed: apply a plan once")
        self.held = matching.planned_tensors(model, plan)
        self.stored: dict[str, StoredTensor] = {}
        self.folders: dict[nn.Module, Path] = {}
        self.version = 0
        self.widened: set[str] = set()
        self._model, self._plan = model, plan
        self._layouts = WeakIdKeyDictionary()  # By the user's parameter, wherever the model has it.
        self._trained = WeakIdKeyDictionary()  # Those that may have optimizer state.
        self._state: dict[str, ModelTensor] = {}  # The buffers and all tensor attributes.

    def place(self, mesh: Mesh, reused: Collection[str]) -> None:
        """Allocates this rank's shards without values, and leaves the model as it is.

        A tensor that is named in `reused` keeps its own memory if it needs no change.
        """
        self._mesh, layouts = mesh, dict(layouts_in(self._plan.program))
        for name, held in self.held.items():
            if (layout := layouts.get(name)) is not None:
                storage = layout.allocate(held.tensor, _dtype(layout), mesh, name in reused)
                self._layouts[held.tensor] = layout
            elif name in reused and not held.tensor.is_meta:
                storage = held.tensor.to(mesh.device)
            else:
                storage = torch.empty_like(held.tensor, device=mesh.device)
            self.stored[name] = StoredTensor(held, storage, self._shard(held))
        if mesh.axes:
            dtensors.make_plain_code_work(mesh.device)

    def install_in_model(self, name: str) -> None:
        """Puts a stored tensor in the model, which frees the original."""
        self._install(self.held[name], self.stored[name].tensor)
        if self.stored[name].tensor.is_meta:
            _DISTRIBUTED.add(self._model)

    def changes(self) -> list[str]:
        """The names of the tensors for which `sync_with_model` will communicate."""
        found = held_tensors(self._model)
        names = [name for name, _ in self._replacements(found)]
        return names + [x.names[0] for x in found if _is_distributed_buffer(x)]

    def sync_with_model(self) -> None:
        """Takes the model's tensors as they are now. Every rank calls it, with equal `changes`.

        A parameter that has replaced another moves into a layout like that one's. One that is new
        stays whole until a program gives it a layout.
        """
        found, parameters = held_tensors(self._model), self._parameters()
        replacements, has_precision = (
            dict(self._replacements(found)),
            self._plan.HasField("precision"),
        )
        before, self.stored, self.held = self.stored, {}, {}
        self._state = {x.names[0]: x for x in found if x.kind != graph_pb2.INPUT_KIND_PARAMETER}
        for held in found:
            name = held.names[0]
            if held.kind == graph_pb2.INPUT_KIND_CONSTANT and name not in before:
                continue
            self.held[name] = held
            if _is_distributed_buffer(held):
                held.replace(dtensors.whole(held.tensor))
            if name in replacements:
                like = before[name] if has_precision else held
                self._distribute(held, replacements[name], like.tensor.dtype)
            else:
                self.stored[name] = StoredTensor(held, data_of(held.tensor), self._shard(held))
            if held.tensor.requires_grad:
                self.ensure_master_dtype(name)
        self.version += parameters != self._parameters()

    def ensure_master_dtype(self, name: str) -> None:
        """Under a precision, stores a parameter that was frozen as the trained ones are."""
        if self._plan.HasField("precision"):
            self._widen(name, named(torch.dtype, self._plan.precision.master_dtype))

    def can_run(self, program: program_pb2.Program) -> bool:
        """Whether it can run without moving or narrowing a parameter."""
        readers = [structure.used_parameters(program, x) for x in range(self._mesh.count)]
        for index, (name, wanted) in enumerate(layouts_in(program)):
            meshes = {mesh for mesh, read in enumerate(readers) if index in read}
            layout = self._layouts.get(self.held[name].tensor) if meshes else None
            if layout and not (
                layout.is_like(wanted)
                and meshes.issubset(layout.meshes)
                and self.held[name].tensor.itemsize <= _dtype(wanted).itemsize
            ):
                return False
        return True

    def prepare(self, program: program_pb2.Program) -> None:
        """Gives a later program's new parameters their layouts. Every rank calls it."""
        for name, layout in layouts_in(program):
            if self.held[name].tensor in self._layouts:
                self._widen(name, _dtype(layout))
            else:
                self._distribute(self.held[name], layout, _dtype(layout))

    def note_trained(self) -> None:
        self._trained.update((x.tensor, True) for x in self.held.values() if x.tensor.requires_grad)

    def layout(self, name: str) -> ParameterLayout:
        layout: ParameterLayout = self._layouts[self.held[name].tensor]
        return layout

    def residence(self) -> planner_pb2.Residence:
        program = self._plan.program
        meshes = structure.mesh_count(program)
        residence = planner_pb2.Residence(
            meshes=meshes, interleave=len(program.stages) // meshes, folds=program.schedule.folds
        )
        for name, stored in self.stored.items():
            if (layout := self._layouts.get(stored.held.tensor)) is not None:
                residence.parameters.append(layout.message(name, stored.tensor.dtype, self._mesh))
                residence.parameters[-1].was_trained = stored.held.tensor in self._trained
        return residence

    def state(self, names: Iterable[str]) -> dict[str, Tensor]:
        """The model's own buffers and tensor attributes, whole and on this rank's device."""
        state = {}
        for name in names:
            held = self._state[name]
            if isinstance(held.tensor, DTensor):  # The user has made it from a parameter.
                held.replace(dtensors.whole(held.tensor))
            if held.tensor.device != self._mesh.device:
                require(
                    not held.tensor.is_meta, f"{name!r} is on the meta device, and has no value"
                )
                replace_contents(held.tensor, held.tensor.to(self._mesh.device))
            state[name] = held.tensor
        return state

    def _parameters(self) -> dict[str, int]:
        return {
            n: id(x.tensor) for n, x in self.stored.items() if isinstance(x.tensor, nn.Parameter)
        }

    def _widen(self, name: str, dtype: torch.dtype) -> None:
        old = self.stored[name]
        layout = self._layouts.get(old.held.tensor)
        if layout and old.tensor.is_floating_point() and old.tensor.itemsize < dtype.itemsize:
            storage = layout.allocate(old.tensor, dtype, self._mesh)
            old.shard.of(storage).copy_from(old.slices)
            self._install(old.held, storage)
            self.widened.add(name)

    def _shard(self, held: ModelTensor) -> shards.Shard:
        layout = self._layouts.get(held.tensor)
        return (
            layout.shard(self._mesh)
            if layout
            else shards.whole_shard(held.tensor.shape, self._mesh)
        )

    def _install(self, held: ModelTensor, storage: Tensor) -> None:
        self.version += storage is not data_of(held.tensor) and isinstance(storage, nn.Parameter)
        replace_contents(held.tensor, storage)
        if self._mesh.is_partial and held.kind == graph_pb2.INPUT_KIND_PARAMETER:
            stage_gradients.watch(held.tensor, self._model)
        self.stored[held.names[0]] = StoredTensor(held, data_of(held.tensor), self._shard(held))

    def _replacements(self, found: Iterable[ModelTensor]) -> Iterator[tuple[str, ParameterLayout]]:
        for held in found:
            old = self.held.get(held.names[0])
            layout = (
                None
                if old is None or held.tensor in self._layouts
                else self._layouts.get(old.tensor)
            )
            if (
                layout
                and held.kind == graph_pb2.INPUT_KIND_PARAMETER
                and layout.shape == held.tensor.shape
            ):
                yield held.names[0], layout

    def _distribute(self, held: ModelTensor, layout: ParameterLayout, dtype: torch.dtype) -> None:
        """It gets the value of the first rank that has one."""
        whole = dtensors.whole(held.tensor)
        has_value = ranks.from_all(not whole.is_meta)
        require(any(has_value), f"{held.names[0]!r} is on the meta device, and has no value")
        if ranks.has_peers():
            whole = torch.empty_like(whole, device=self._mesh.device) if whole.is_meta else whole
            whole = whole.to(self._mesh.device, dtype).contiguous()
            dist.broadcast(as_bytes(whole), has_value.index(True))
        storage = layout.allocate(held.tensor, dtype, self._mesh)
        layout.shard(self._mesh).of(storage).copy_from(TensorSlices.whole(whole))
        self._layouts[held.tensor] = layout
        self._install(held, storage)


def _is_distributed_buffer(held: ModelTensor) -> bool:
    return held.kind == graph_pb2.INPUT_KIND_BUFFER and isinstance(held.tensor, DTensor)


def _dtype(layout: ParameterLayout) -> torch.dtype:
    return named(torch.dtype, layout.parameter.input.type.dtype)
