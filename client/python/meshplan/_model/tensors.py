"""Lists a model's parameters, buffers and tensor attributes. A tied tensor is listed once."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn

from meshplan._torch.modules import BUFFERS, PARAMETERS
from meshplan.v1 import graph_pb2


@dataclass
class ModelTensor:
    """One tensor of a model, with every name that it has there."""

    tensor: Tensor
    kind: graph_pb2.InputKind
    names: list[str] = field(default_factory=list)  # The first is PyTorch's own choice.
    slots: list[tuple[nn.Module, str]] = field(default_factory=list)

    def replace(self, tensor: Tensor) -> None:
        """Puts `tensor` in its place under every name, so that ties hold."""
        self.tensor = tensor
        for module, key in self.slots:
            setattr(module, key, tensor)


def held_tensors(model: nn.Module) -> list[ModelTensor]:
    """Parameters, then buffers, then the plain tensor attributes, which are constants."""
    found: dict[int, ModelTensor] = {}
    for kind, name, module, key in _slots(model):
        tensor = getattr(module, key)
        held = found.setdefault(id(tensor), ModelTensor(tensor, kind))
        held.slots.append((module, key))
        if kind == held.kind:
            held.names.append(name)
    return list(found.values())


def _slots(model: nn.Module) -> Iterator[tuple[graph_pb2.InputKind, str, nn.Module, str]]:
    modules = list(model.named_modules(remove_duplicate=False))
    for kind, attribute in (
        (graph_pb2.INPUT_KIND_PARAMETER, PARAMETERS),
        (graph_pb2.INPUT_KIND_BUFFER, BUFFERS),
        (graph_pb2.INPUT_KIND_CONSTANT, "__dict__"),
    ):
        for path, module in modules:
            for key, value in getattr(module, attribute).items():
                if isinstance(value, Tensor):
                    yield kind, f"{path}.{key}" if path else key, module, key
