"""Plans how to train a PyTorch model on a cluster, and runs the plan."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshplan._capture.capture import capture as capture
    from meshplan._errors import Infeasible as Infeasible
    from meshplan._errors import InvalidRequest as InvalidRequest
    from meshplan._formats.graph import Graph as Graph
    from meshplan._formats.hub import HfConfig as HfConfig
    from meshplan._formats.op_rule import OpRule as OpRule
    from meshplan._formats.plan import Plan as Plan
    from meshplan._runtime.apply import apply as apply
    from meshplan._runtime.parallelize import parallelize as parallelize
    from meshplan._service.channel import Credentials as Credentials
    from meshplan._service.client import Client as Client
    from meshplan._service.operation import Operation as Operation
    from meshplan._trainer.subclass import trainer as trainer

__version__ = "0.1.0"

# Imported on first use: a scheduler needs no torch, and a rank that only trains needs no gRPC.
_MODULES = {
    "Client": "_service.client",
    "Credentials": "_service.channel",
    "Graph": "_formats.graph",
    "HfConfig": "_formats.hub",
    "Infeasible": "_errors",
    "InvalidRequest": "_errors",
    "OpRule": "_formats.op_rule",
    "Operation": "_service.operation",
    "Plan": "_formats.plan",
    "apply": "_runtime.apply",
    "capture": "_capture.capture",
    "parallelize": "_runtime.parallelize",
    "trainer": "_trainer.subclass",
}
__all__ = [name for name in _MODULES if name != "trainer"]  # That needs transformers.


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(_MODULES)
