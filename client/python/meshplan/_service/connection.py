"""Sends calls to a server, retries them, and turns gRPC's errors into Python's exceptions.

Only UNAVAILABLE and errors that carry a `RetryInfo` are retried.
"""

import functools
import random
import time
from collections.abc import Callable
from typing import Any

import grpc
import tenacity
from google.longrunning import operations_pb2_grpc
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from meshplan._errors import Infeasible, InvalidRequest
from meshplan._service.channel import Credentials, call_metadata, from_environment, open_channel
from meshplan._service.private_server import PrivateServer
from meshplan.v1 import planner_pb2, planner_pb2_grpc


class Connection:
    """The stubs of one server. It is thread-safe.

    Without an address it starts a private server, which ends when the connection is closed.
    """

    def __init__(self, address: str, credentials: Credentials | None, retry_seconds: float) -> None:
        self._server = None
        if not address:
            self._server = PrivateServer()
            address, credentials = self._server.address, Credentials()
        elif address.startswith(("http://", "https://")):
            raise InvalidRequest(f"the server's address must be HOST:PORT, not {address!r}")
        credentials = credentials or from_environment()
        self._address = address
        self._retry_seconds = retry_seconds
        self._metadata = call_metadata(credentials.token)
        self._channel = open_channel(address, credentials)
        self.planner = planner_pb2_grpc.PlannerStub(self._channel)  # type: ignore[no-untyped-call]
        self.operations = operations_pb2_grpc.OperationsStub(self._channel)

    def call(self, method: Any, request: Any) -> Any:
        """Calls a unary method of one of the stubs, and returns its response."""
        return self._retrying(lambda _: method(request, metadata=self._metadata))

    def watch(self, method: Any, request: Any, on_response: Callable[[Any], object]) -> Any:
        """Calls a streaming method, and returns its last response. A broken stream starts anew."""

        def attempt(forget_failures: Callable[[], None]) -> Any:
            responses = method(request, metadata=self._metadata)
            try:
                for response in responses:
                    forget_failures()
                    on_response(response)
                return response
            finally:
                responses.cancel()

        return self._retrying(attempt)

    def close(self) -> None:
        self._channel.close()
        if self._server is not None:
            self._server.stop()

    def _retrying(self, attempt: Callable[[Callable[[], None]], Any]) -> Any:
        """`retry_seconds` count from the first failure, which may come late in a long call."""
        first_failure = functools.cache(time.monotonic)

        def gives_up(_: object) -> bool:
            is_lost = self._server is not None and not self._server.is_alive()
            return is_lost or first_failure() + self._retry_seconds <= time.monotonic()

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: _retry_delay(error) is not None),
            wait=lambda state: _retry_delay(state.outcome and state.outcome.exception()) or 0,
            stop=gives_up,
            reraise=True,
        )
        try:
            return retrying(attempt, first_failure.cache_clear)
        except grpc.RpcError as error:
            message = error.details()
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                message = f"the server at {self._address} is unavailable: {message}"
                if ":" not in self._address:
                    message += ". Its address has no port, so 443 was tried"
            raise exception_for(error.code().value[0], message, _details(error)) from None


class ServerFull(RuntimeError):
    """The server has no room for the call, and does not say when it will."""


def exception_for(number: int, message: str, details: Any) -> Exception:
    """The exception for the code, message and details of a google.rpc.Status."""
    if _unpack(details, infeasible := planner_pb2.Infeasible()):
        return Infeasible(message, infeasible.min_memory_budget)
    name = next((code.name for code in grpc.StatusCode if code.value[0] == number), "UNKNOWN")
    match name:
        case "INVALID_ARGUMENT" | "NOT_FOUND" | "ALREADY_EXISTS":
            return InvalidRequest(message)
        case "UNAVAILABLE":
            return ConnectionError(message)
        case "DEADLINE_EXCEEDED":
            return TimeoutError(message)
        case "UNAUTHENTICATED":
            return PermissionError(f"{message} (see MESHPLAN_TOKEN and MESHPLAN_TLS_CERT)")
        case "RESOURCE_EXHAUSTED" if not details:
            return ServerFull(f"{name}: {message}")
    return RuntimeError(f"{name}: {message}")


def _retry_delay(error: Any) -> float | None:
    """The seconds to wait before another attempt, or None if this error would only repeat.

    gRPC's own retry policy cannot serve: it ignores `RetryInfo`, and stops after five attempts.
    """
    if not isinstance(error, grpc.RpcError):
        return None
    jitter = random.Random().uniform(1, 1.5)  # Its own generator leaves the user's seed alone.
    if _unpack(_details(error), info := error_details_pb2.RetryInfo()):
        return jitter * float(info.retry_delay.ToTimedelta().total_seconds())
    return jitter * 0.2 if error.code() == grpc.StatusCode.UNAVAILABLE else None


def _details(error: Any) -> Any:
    return getattr(rpc_status.from_call(error), "details", ())


def _unpack(details: Any, detail: Any) -> bool:
    return any(each.Unpack(detail) for each in details)
