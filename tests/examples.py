"""The requests in docs/examples, as messages that a test may change."""

import os
from pathlib import Path

from google.protobuf import json_format

from meshplan.v1 import planner_pb2

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "docs/examples"
# Others' data, which is not in the repository. What needs it is skipped without it.
DATA = Path(os.getenv("MESHPLAN_DATA", ROOT.parent / "shared/data"))

# The graph is a two-layer MLP, with nodes "hidden", "active", "logits" and "loss".
ROWS, WIDTH, HIDDEN = 8192, 1024, 4096


def analyze_request(**fields):
    return _read("analyze.json", planner_pb2.AnalyzeRequest, fields)


def plan_request(**fields):
    return _read("plan.json", planner_pb2.PlanRequest, fields)


def _read(name, kind, fields):
    request = json_format.Parse((EXAMPLES / name).read_text(), kind())
    request.MergeFrom(kind(**fields))
    return request


def numbered(number, **fields):
    """Requests for different plans. The mock worker notes the number, and puts it in the plan."""
    return plan_request(memory_budget_bytes=number, **fields)
