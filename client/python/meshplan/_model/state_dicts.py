"""What a model puts in its `state_dict`."""

from collections.abc import Iterable

from torch import nn

from meshplan._model.tensors import Held


def stored_names(model: nn.Module, tensors: Iterable[Held]) -> dict[str, str]:
    """By first name, the keys of those that are there. A wrapper's hook may have renamed them."""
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
