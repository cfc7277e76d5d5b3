"""A channel to a server, with credentials, retries, and errors as Python's exceptions."""

import ipaddress
import os
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
from google.longrunning import operations_pb2_grpc
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from meshplan._errors import Infeasible, InvalidRequest
from meshplan._formats.files import StrPath
from meshplan._service.private_server import PrivateServer
from meshplan.v1 import planner_pb2, planner_pb2_grpc

_MAX_RESPONSE_BYTES = 256 << 20


@dataclass(frozen=True)
class Credentials:
    """How a client and its server know each other. The files are PEM.

    Attributes:
        token: One of the server's tokens.
        tls_ca: The authority that has signed the server's certificate. Left out, the system's.
        tls_cert: The client's own certificate, in place of a token.
        tls_key: Its private key.
        insecure: Send the token without TLS, even to another machine.
    """

    token: str | None = field(default=None, repr=False)
    tls_ca: StrPath | None = None
    tls_cert: StrPath | None = None
    tls_key: StrPath | None = None
    insecure: bool = False


class Connection:
    """Thread-safe. Without an address it starts a private server, which ends with it."""

    def __init__(self, address: str, credentials: Credentials | None, retry_seconds: float) -> None:
        self._server = None
        if not address:
            self._server = PrivateServer()
            address, credentials = self._server.address, Credentials()
        elif address.startswith(("http://", "https://")):
            raise InvalidRequest(f"the server's address must be HOST:PORT, not {address!r}")
        credentials = credentials or _from_environment()
        self._address = address
        self._retry_seconds = retry_seconds
        self._metadata = _metadata(credentials.token)
        self._channel = _channel(address, credentials)
        self.planner = planner_pb2_grpc.PlannerStub(self._channel)  # type: ignore[no-untyped-call]
        self.operations = operations_pb2_grpc.OperationsStub(self._channel)

    def call(self, method: Any, request: Any) -> Any:
        give_up = None
        while True:
            try:
                return method(request, metadata=self._metadata)
            except grpc.RpcError as error:
                give_up = self._wait_to_retry(error, give_up)

    def stream(self, method: Any, request: Any) -> Iterator[Any]:
        """A stream that breaks starts anew."""
        give_up = None
        while True:
            responses = method(request, metadata=self._metadata)
            try:
                for response in responses:
                    give_up = None
                    yield response
                return
            except grpc.RpcError as error:
                give_up = self._wait_to_retry(error, give_up)
            finally:
                responses.cancel()

    def close(self) -> None:
        self._channel.close()
        if self._server is not None:
            self._server.stop()

    def _wait_to_retry(self, error: Any, give_up: float | None) -> float:
        # Counted from the first failure, which may come late in a long call.
        give_up = give_up or time.monotonic() + self._retry_seconds
        status = rpc_status.from_call(error)
        details = [] if status is None else status.details
        delay = 0.2 if error.code() == grpc.StatusCode.UNAVAILABLE else None
        if _unpack(details, info := error_details_pb2.RetryInfo()):
            delay = info.retry_delay.ToTimedelta().total_seconds()
        lost = self._server is not None and not self._server.is_alive()
        if delay is not None and not lost and time.monotonic() < give_up:
            time.sleep(delay * random.Random().uniform(1, 1.5))  # Leaves the user's seed alone.
            return give_up
        message = error.details()
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            message = f"the server at {self._address} is unavailable: {message}"
            if ":" not in self._address:
                message += ". Its address has no port, so 443 was tried"
        raise exception_for(error.code().value[0], message, details) from None


class Refused(RuntimeError):
    """The server has no room for the call, or does not know it."""


def exception_for(number: int, message: str, details: Any) -> Exception:
    """From the parts of a google.rpc.Status."""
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
        case "RESOURCE_EXHAUSTED" | "UNIMPLEMENTED" if not details:
            return Refused(f"{name}: {message}")
    return RuntimeError(f"{name}: {message}")


def _unpack(details: Any, detail: Any) -> bool:
    return any(each.Unpack(detail) for each in details)


def _from_environment() -> Credentials:
    token, ca, cert, key, insecure = (
        os.getenv(f"MESHPLAN_{name}") or None
        for name in ("TOKEN", "TLS_CA", "TLS_CERT", "TLS_KEY", "INSECURE")
    )
    return Credentials(token, ca, cert, key, str(insecure).lower() in ("1", "true", "yes"))


def _metadata(token: str | None) -> list[tuple[str, str]]:
    if token is None:
        return []
    token = token.strip()  # One that was read from a file ends with a newline.
    if not (token.isascii() and token.isprintable()):
        raise InvalidRequest("the token has characters other than printable ASCII")
    return [("authorization", f"Bearer {token}")]


def _is_local(address: str) -> bool:
    host = address.removeprefix("dns:///").rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or address.startswith("unix:")


def _channel(address: str, credentials: Credentials) -> Any:
    options = [
        ("grpc.max_receive_message_length", _MAX_RESPONSE_BYTES),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.enable_http_proxy", not _is_local(address)),
        ("grpc.lb_policy_name", "round_robin"),  # Over the replicas that a name resolves to.
        ("grpc.dns_min_time_between_resolutions_ms", 1000),  # A replica may come back elsewhere.
        # Notices a server that has vanished. Pings any closer together make gRPC's servers hang up.
        ("grpc.keepalive_time_ms", 310_000),
    ]
    paths = (credentials.tls_ca, credentials.tls_key, credentials.tls_cert)
    if (credentials.tls_cert is None) != (credentials.tls_key is None):
        raise InvalidRequest("a TLS certificate and its key go together, but only one is given")
    has_secret = credentials.token is not None and not credentials.insecure
    if not any(paths) and (_is_local(address) or not has_secret):
        return grpc.insecure_channel(address, options)
    tls = grpc.ssl_channel_credentials(*(path and _read_pem(path) for path in paths))
    return grpc.secure_channel(address, tls, options)


def _read_pem(path: StrPath) -> bytes:
    if b"-----BEGIN " not in (data := Path(path).read_bytes()):
        raise InvalidRequest(f"{path} is not in PEM format")
    return data
