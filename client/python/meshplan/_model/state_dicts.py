"""Finds which of a model's tensors and extra state its `state_dict` has, and under which keys."""

from collections.abc import Iterable

from torch import nn

from meshplan._model.tensors import ModelTensor


def stored_names(model: nn.Module, tensors: Iterable[ModelTensor]) -> dict[str, str]:
    """Maps each tensor's first name to its key in the `state_dict`, which a hook may rename."""
    state = model.state_dict(keep_vars=True)
    keys = {id(value): key for key, value in state.items()}
    found = {
        held.names[0]: held.names[0] if held.names[0] in state else keys.get(id(held.tensor))
        for held in tensors
    }
    return {name: key for name, key in found.items() if key is not None}


def with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that have any, by their paths."""
    return {
        path: module
        for path, module in model.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }
