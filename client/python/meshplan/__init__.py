"""Plans how to train a PyTorch model on a cluster, and runs the plan."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshplan._apply import apply
    from meshplan._capture import capture
    from meshplan._client import Client
    from meshplan._connection import Credentials
    from meshplan._errors import Infeasible, InvalidRequest
    from meshplan._graph import Graph
    from meshplan._operation import Operation
    from meshplan._parallelize import parallelize
    from meshplan._plan import Plan
    from meshplan._rule import OpRule

__version__ = "0.1.0"
__all__ = [
    "Client",
    "Credentials",
    "Graph",
    "Infeasible",
    "InvalidRequest",
    "OpRule",
    "Operation",
    "Plan",
    "apply",
    "capture",
    "parallelize",
]

# Imported on first use: a scheduler needs no torch, and a rank that only trains needs no gRPC.
_MODULES = {
    "Client": "_client",
    "Credentials": "_connection",
    "Graph": "_graph",
    "Infeasible": "_errors",
    "InvalidRequest": "_errors",
    "OpRule": "_rule",
    "Operation": "_operation",
    "Plan": "_plan",
    "apply": "_apply",
    "capture": "_capture",
    "parallelize": "_parallelize",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
