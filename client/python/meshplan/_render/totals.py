"""An analysis's totals, whose message has a larger unit for FLOPs that would pass 64 bits."""

from types import SimpleNamespace
from typing import Any

from meshplan.v1 import analysis_pb2


def in_single_flop(totals: analysis_pb2.Totals) -> Any:
    """The message, or else an object with its fields."""
    if not totals.flop_unit:
        return totals
    fields = {name: getattr(totals, name) for name in totals.DESCRIPTOR.fields_by_name}
    flop = {name: x * totals.flop_unit for name, x in fields.items() if name.endswith("_flop")}
    return SimpleNamespace(**fields | flop | {"flop_unit": 0})
