"""Prints results on standard output."""

import copy
import json
import sys
from typing import Any

from google.protobuf import json_format
from rich.console import Console, RenderableType

from meshplan._formats.plan import Plan
from meshplan._render.text import WIDTH, plain
from meshplan.v1 import plan_pb2


def as_json(message: Any, with_defaults: bool = True) -> dict[str, Any]:
    return json_format.MessageToDict(
        message,
        preserving_proto_field_name=True,
        always_print_fields_with_no_presence=with_defaults,
        unquote_int64_if_possible=True,  # type: ignore[call-arg]  # The stubs lag behind.
    )


def summary_of(plan: Plan) -> plan_pb2.Plan:
    """A copy of the plan without the parts that are too long to print."""
    summary = copy.deepcopy(plan.proto)
    summary.ClearField("program")
    summary.ClearField("nodes")
    return summary


def print_json(message: Any, with_defaults: bool = True) -> None:
    print(json.dumps(as_json(message, with_defaults), indent=2))


def show(renderable: RenderableType) -> None:
    if sys.stdout.isatty():
        console = Console(highlight=False)
        console.print(renderable, width=min(console.width, WIDTH))
    else:
        print(plain(renderable))
