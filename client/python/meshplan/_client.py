"""Calls a meshplan server."""

import os
import random
import time
from collections.abc import Iterable
from typing import Any, Self

import grpc
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from meshplan import _files, _requests
from meshplan._analysis import Analysis, add_plan_fields
from meshplan._errors import Infeasible, InvalidRequest
from meshplan._graph import Graph
from meshplan._plan import Plan
from meshplan._private_server import PrivateServer
from meshplan.v1 import cluster_pb2, planner_pb2, planner_pb2_grpc

_MAX_RESPONSE_BYTES = 256 << 20
_LOOPBACK = ("localhost:", "127.", "[::1]:")


class Client:
    """A connection to the server at `address`, "HOST:PORT" or "unix:PATH". Thread-safe.

    Without an address it takes the one in MESHPLAN_SERVER, or else starts a private server, which
    ends with it. A server that is unreachable or busy is tried again for `retry_seconds`.

    Calls raise InvalidRequest for bad input, ConnectionError when the server stays unreachable,
    TimeoutError when the time limit leaves no result, and RuntimeError for other faults.
    """

    def __init__(self, address: str | None = None, *, retry_seconds: float = 15) -> None:
        self._server = None
        self._address = _requests.text(
            "address", address or os.getenv("MESHPLAN_SERVER", "")
        ).strip()
        if not self._address:
            self._server = PrivateServer()
            self._address = self._server.address
        elif self._address.startswith(("http://", "https://")):
            raise InvalidRequest(f"the server's address must be HOST:PORT, not {self._address!r}")
        self._retry_seconds = retry_seconds
        options = {
            "grpc.max_receive_message_length": _MAX_RESPONSE_BYTES,
            "grpc.initial_reconnect_backoff_ms": 100,
            "grpc.max_reconnect_backoff_ms": 1000,
            "grpc.enable_http_proxy": not self._address.startswith(_LOOPBACK),
        }
        self._channel = grpc.insecure_channel(self._address, list(options.items()))
        self._stub = planner_pb2_grpc.PlannerStub(self._channel)  # type: ignore[no-untyped-call]

    def analyze(
        self, graph: Graph, device: str = "cpu", measure: bool = False, *, plan: Plan | None = None
    ) -> Analysis:
        """Each node's MetaInfo, and totals, on "cpu" or a preset such as "h100-80gb".

        With `measure`, the nodes run on a worker that has this device. It raises RuntimeError if
        the server has none. With a `plan` for this graph, they also say how it splits them, what
        they communicate and whether they are recomputed.
        """
        request = _requests.analyze_request(graph, device)
        request.measure = bool(measure)
        analysis = self._call(self._stub.Analyze, request).analysis
        if plan is not None:
            add_plan_fields(analysis, plan)
        return Analysis(analysis)

    def plan(
        self,
        graph: Graph,
        cluster: str | cluster_pb2.Cluster,
        *,
        mesh: Iterable[int] | None = None,
        memory_budget: float | str | None = None,
        optimizer: str = "adamw",
        micro_batches: int | None = None,
        pins: _requests.Pins | None = None,
        time_limit: float | None = None,
        measure: bool = False,
        host_memory: float | str | None = None,
    ) -> Plan:
        """The fastest plan within the budget. Raises Infeasible if there is none.

        Args:
            graph: The model, captured with the global batch.
            cluster: "PRESET:NODESxDEVICES", such as "h100-80gb:8x8", or a message.
            mesh: The sizes of its axes, outermost first. Left out, it is searched.
            memory_budget: The limit on `peak_bytes`, in bytes or as "72GiB". Left out, 90% of the
                device's memory.
            optimizer: "adamw", "sgd" or "none".
            micro_batches: Only 1 is supported.
            pins: Choices by name pattern, as in `{"*.q_proj.weight": {"placement": "S1R"},
                "*.mlp": {"keep": "input"}, "*": {"storage": "sharded"}}`.
            time_limit: Seconds after which the best plan so far is returned.
            measure: First measure the plan's nodes, on a worker that has the cluster's device.
                Measurements that the server has stored are used either way.
            host_memory: How much the devices of a node may offload to it, as `memory_budget` is
                given. Left out, only pins such as `{"*.mlp": {"offload": True}}` offload.
        """
        request = _requests.plan_request(
            graph,
            cluster,
            mesh,
            memory_budget,
            optimizer,
            micro_batches,
            pins,
            time_limit,
            host_memory,
        )
        request.measure = bool(measure)
        return _checked_plan(self._call(self._stub.Plan, request))

    def get_plan(self, id: str) -> Plan:
        """The stored plan with this `Plan.id`. Raises InvalidRequest if there is none."""
        request = planner_pb2.GetPlanRequest(
            id=_requests.text("id", id), view=planner_pb2.PLAN_VIEW_FULL
        )
        return _checked_plan(self._call(self._stub.GetPlan, request))

    def close(self) -> None:
        """Closes the connection, and ends the private server if there is one."""
        self._channel.close()
        if self._server is not None:
            self._server.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: Any, request: Any) -> Any:
        give_up = None  # Counted from the first failure, which may come late in a long call.
        while True:
            try:
                return method(request)
            except grpc.RpcError as error:
                give_up = give_up or time.monotonic() + self._retry_seconds
                delay = _retry_delay(error)
                lost = self._server is not None and not self._server.is_alive()
                if delay is None or lost or time.monotonic() >= give_up:
                    raise _translate(error, self._address) from None
            time.sleep(delay * random.Random().uniform(1, 1.5))  # Leaves the user's seed alone.


def _checked_plan(response: planner_pb2.PlanResponse | planner_pb2.GetPlanResponse) -> Plan:
    _files.check_version(response.plan.format_version, "the server's plan")
    return Plan(response.plan)


def _unpack(error: Any, detail: Any) -> bool:
    status = rpc_status.from_call(error)
    return status is not None and any(each.Unpack(detail) for each in status.details)


def _retry_delay(error: Any) -> float | None:
    if _unpack(error, info := error_details_pb2.RetryInfo()):
        return float(info.retry_delay.ToTimedelta().total_seconds())
    return 0.2 if error.code() == grpc.StatusCode.UNAVAILABLE else None


def _translate(error: Any, address: str) -> Exception:
    if _unpack(error, infeasible := planner_pb2.Infeasible()):
        return Infeasible(error.details(), infeasible.min_memory_budget)
    match error.code():
        case grpc.StatusCode.INVALID_ARGUMENT | grpc.StatusCode.NOT_FOUND:
            return InvalidRequest(error.details())
        case grpc.StatusCode.UNAVAILABLE:
            return ConnectionError(f"the server at {address} is unavailable: {error.details()}")
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return TimeoutError(error.details())
    return RuntimeError(f"{error.code().name}: {error.details()}")
