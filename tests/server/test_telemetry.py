"""Metrics and logs."""

import json
import re
import subprocess

from grpc import StatusCode

from meshplan.v1 import planner_pb2
from tests.examples import ROOT, numbered
from tests.servers import QUEUED, SEARCHES, failure, wait_for


def test_metrics_count_what_happened(start_mocked, mock):
    server = start_mocked()
    calls = [mock.hold(server, numbered(1))]
    calls += [server.stub.Plan.future(numbered(number)) for number in (1, 2)]
    wait_for(lambda: server.metric("meshplan_requests_total") == 3 and server.metric(QUEUED) == 1)
    mock.clear("hold")
    assert {call.code() for call in calls} == {StatusCode.OK}
    server.stub.Plan(numbered(1))
    failure(server.stub.Plan, numbered(-1))
    expected = {
        SEARCHES: 2,
        'meshplan_requests_total{source="new"}': 2,
        'meshplan_requests_total{source="shared"}': 1,
        'meshplan_requests_total{source="store"}': 1,
        'meshplan_calls_total{code="OK",method="Plan"}': 4,
        'meshplan_calls_total{code="INVALID_ARGUMENT",method="Plan"}': 1,
        'meshplan_call_seconds_count{method="Plan"}': 5,
        "meshplan_queue_seconds_count": 2,
        "meshplan_ready": 1,
    }
    assert {name: server.metric(name) for name in expected} == expected
    wait_for(lambda: server.metric("meshplan_store_bytes") > 80_000)


def test_each_call_is_one_line_of_json_with_its_request_id(start_mocked, tmp_path):
    with (tmp_path / "log").open("w") as log:
        server = start_mocked("--log_level=info", stderr=log)
    _, call = server.stub.Plan.with_call(numbered(1))
    given = 'job-7"\\'
    request = planner_pb2.GetPlanRequest(id='"}\n{"level":"error" é')
    error = failure(server.stub.GetPlan, request, metadata=[("x-request-id", given)])
    server.stop()
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    calls = {line["request_id"]: line for line in lines if line["message"] == "call"}
    planned = calls[dict(call.trailing_metadata())["x-request-id"]]
    [job] = [line for line in lines if line["message"] == "job"]
    assert (planned["method"], planned["code"], planned["job"]) == ("Plan", "OK", job["job"])
    assert dict(error.trailing_metadata())["x-request-id"] == given
    assert (calls[given]["code"], calls[given]["error"]) == ("NOT_FOUND", error.details())
    assert {line["level"] for line in lines} == {"info"}


def test_the_manual_has_every_flag_and_metric():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    usage = subprocess.run(["meshplan-server", "--help"], capture_output=True, text=True).stdout
    names = re.findall(r"^ +(--\w+) \(", usage, re.MULTILINE)
    names += re.findall(r"meshplan_\w+", (ROOT / "server/base/metrics.h").read_text())
    assert len(names) > 50
    assert [name for name in names if f"`{name}`" not in manual] == []
