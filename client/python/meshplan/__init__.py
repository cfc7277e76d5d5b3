"""Plans how to train a PyTorch model on a cluster, and runs the plan."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshplan._capture.capture import capture
    from meshplan._errors import Infeasible, InvalidRequest
    from meshplan._formats.graph import Graph
    from meshplan._formats.op_rule import OpRule
    from meshplan._formats.plan import Plan
    from meshplan._runtime.apply import apply
    from meshplan._runtime.parallelize import parallelize
    from meshplan._service.client import Client
    from meshplan._service.connection import Credentials
    from meshplan._service.operation import Operation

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
    "Client": "_service.client",
    "Credentials": "_service.connection",
    "Graph": "_formats.graph",
    "Infeasible": "_errors",
    "InvalidRequest": "_errors",
    "OpRule": "_formats.op_rule",
    "Operation": "_service.operation",
    "Plan": "_formats.plan",
    "apply": "_runtime.apply",
    "capture": "_capture.capture",
    "parallelize": "_runtime.parallelize",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
