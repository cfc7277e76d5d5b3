"""`Graph`: a captured model, as `meshplan.capture` returns it and the planner takes it."""

from dataclasses import dataclass
from typing import Self

from meshplan._formats import files
from meshplan.v1 import graph_pb2


@dataclass(frozen=True, repr=False)
class Graph:
    """A model's forward pass, without weights. `proto` is the `meshplan.v1.Graph` message."""

    proto: graph_pb2.Graph

    def save(self, path: files.StrPath) -> None:
        """Writes it as JSON if the name ends in ".json", and as binary protobuf otherwise."""
        files.write(path, self.proto)

    @classmethod
    def load(cls, path: files.StrPath) -> Self:
        """Reads what `save` wrote, or a graph written by hand as JSON."""
        return cls(files.read(path, graph_pb2.Graph))

    def __repr__(self) -> str:
        return f"<Graph of {len(self.proto.inputs)} inputs and {len(self.proto.nodes)} nodes>"
