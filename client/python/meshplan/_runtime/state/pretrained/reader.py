"""Reads the `weights` that a user gives to `apply`, and matches them to the model's tensors."""

import copy
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshplan._errors import InvalidRequest, require, some_of
from meshplan._formats import hub
from meshplan._formats.files import StrPath
from meshplan._model.slices import TensorSlices
from meshplan._model.state_dicts import stored_names, with_extra_state
from meshplan._model.tensor_types import name_of
from meshplan._model.tensors import ModelTensor
from meshplan._runtime.state.pretrained import additions, conversions
from meshplan._runtime.state.pretrained.adapters import Adapters
from meshplan._runtime.state.pretrained.conversions import LoadRule
from meshplan._runtime.state.pretrained.safetensors_files import LazyTensors, open_tensors

Source = StrPath | Mapping[str, Tensor] | Mapping[str, StrPath]

# The weights, and the files that an export takes along.
_HUB_FILES = (
    "model*.safetensors",
    "diffusion_pytorch_model*.safetensors",
    "adapter_model.*",
    "*.json",
    "*.txt",
    "*.model",
    "*.jinja",
)


def readers_of(
    model: nn.Module, tensors: Sequence[ModelTensor], source: Source
) -> list["WeightsReader"]:
    """One for the model, or one for each submodule that `source` gives a folder."""
    first = next(iter(source), None) if isinstance(source, Mapping) else None
    modules = dict(model.named_modules())
    if not (isinstance(source, Mapping) and isinstance(first, str) and first in modules):
        return [WeightsReader(model, "", tensors, source)]
    unknown = [repr(path) for path in source if path not in modules]
    require(not unknown, f"the model has no submodule {', '.join(unknown)}")
    return [WeightsReader(modules[path], path, tensors, x) for path, x in source.items()]


class WeightsReader:
    """The values given for the submodule at `path`. Names are those of the whole model.

    `name in reader` tells whether a tensor has a value.

    Attributes:
        folder: The folder or file that they are in, if any.
        unused: The keys that no tensor is made of.
        new: The tensors of a head that the stored model does not have.
    """

    def __init__(
        self, model: nn.Module, path: str, tensors: Sequence[ModelTensor], source: object
    ) -> None:
        self.module, self.prefix = model, f"{path}." if path else ""
        inner = {x.names[0]: own for x in tensors if (own := _inside(x, self.prefix)).names}
        tensors, self.folder = list(inner.values()), None
        if isinstance(source, str | os.PathLike):
            source = self.folder = hub.local_path(source, _HUB_FILES).absolute()
        stored = _open(source)
        adapters = Adapters(model)
        names = [name for held in tensors for name in held.names]
        own_keys, converted = stored_names(model, tensors), {}
        self.new, self._may_grow = set[str](), set[int]()
        if found := conversions.find_pretrained(model):
            self._may_grow = set(map(id, additions.by_token(found[1])))
            head = set(map(id, additions.new_head(found[1], self.folder)))
            self.new = {name for name, held in inner.items() if id(held.tensor) in head}
            prefix = adapters.base_name(found[0])
            inside = {adapters.base_name(n).removeprefix(prefix) for n in names}
            converted = {
                prefix + n: r for n, r in conversions.load_rules(found[1], inside, stored).items()
            }

        def load_rule(name: str) -> LoadRule | None:
            base = adapters.base_name(name)
            known = own_keys.get(name, name), name, adapters.saved_name(name), base
            keys = [key for key in known if key in stored]
            if base in converted and keys[:1] in ([], [base]):
                return converted[base]
            return LoadRule.as_stored(stored, keys[0]) if keys else None

        by_name = {name: each for name in names if (each := load_rule(name))}
        self._rules = {
            outer: by_name[name]
            for outer, held in inner.items()
            for name in reversed(held.names)  # Of tied names, the first that is stored counts.
            if name in by_name
        }
        values: Mapping[str, object] = source if isinstance(source, Mapping) else stored
        extra = {
            f"{path}._extra_state".lstrip("."): x for path, x in with_extra_state(model).items()
        }
        self._extra_states = [
            (module, values[key]) for key, module in extra.items() if key in stored
        ]
        self.unused = sorted(set(stored).difference(extra, *(x.keys for x in by_name.values())))
        if not self._rules:
            others = some_of(self.unused) or "nothing"
            raise InvalidRequest(f"they have none of the model's {some_of(names)}, but {others}")

    def __contains__(self, name: str) -> bool:
        return name in self._rules

    def set_extra_states(self) -> None:
        """Gives modules the extra state that is among the values, as `load_state_dict` does."""
        for module, state in self._extra_states:
            module.set_extra_state(copy.deepcopy(state))

    def lacks_rows(self, held: ModelTensor) -> bool:
        """Whether it has a row for each token, and the model has gained tokens."""
        if id(held.tensor) not in self._may_grow:
            return False
        there, here = self._value(held.names[0]).shape, tuple(held.tensor.shape)
        return there[1:] == here[1:] and there[:1] < here[:1]

    def read(self, held: ModelTensor) -> TensorSlices:
        name, tensor, value = held.names[0], held.tensor, self._value(held.names[0])
        fits = value.shape == tensor.shape or self.lacks_rows(held)
        # A quantized tensor would need its scales.
        if not fits or _is_discrete(value.dtype) != _is_discrete(tensor.dtype):
            raise InvalidRequest(
                f"{name!r} is {name_of(value.dtype)}{list(value.shape)} there, "
                f"but {name_of(tensor.dtype)}{list(tensor.shape)} in the model"
            )
        return value

    def _value(self, name: str) -> TensorSlices:
        try:
            return self._rules[name].read()
        except RuntimeError as error:
            raise InvalidRequest(f"the parts of {name!r} do not fit together: {error}") from None


def _inside(held: ModelTensor, prefix: str) -> ModelTensor:
    """With the names that it has in a submodule."""
    names = [name.removeprefix(prefix) for name in held.names if name.startswith(prefix)]
    return dataclasses.replace(held, names=names)


def _is_discrete(dtype: torch.dtype) -> bool:
    """Whether it is an integer type, or a quantized one such as float8."""
    return not dtype.is_floating_point or dtype.itemsize == 1


def _open(source: object) -> Mapping[str, Tensor]:
    if isinstance(source, Path):
        return open_tensors(source)
    if not isinstance(source, Mapping):
        raise InvalidRequest(f"they must be a folder or a mapping, not a {type(source).__name__}")
    for key in source:
        require(isinstance(key, str), f"the key {key!r} is no name")

    def read(key: str) -> Tensor:  # The mapping may make each value only when it is asked for.
        value = source[key]
        if not isinstance(value, Tensor) or isinstance(value, DTensor) or value.is_meta:
            raise InvalidRequest(f"{key!r} must be a plain tensor with values")
        return value

    return LazyTensors(set(source), read)
