"""Opens a gRPC channel to a server, with TLS and a token where they are needed.

A token goes to another machine only over TLS, unless the credentials say `insecure`.
"""

import ipaddress
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from meshplan._errors import InvalidRequest
from meshplan._formats.files import StrPath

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


def from_environment() -> Credentials:
    token, ca, cert, key, insecure = (
        os.getenv(f"MESHPLAN_{name}") or None
        for name in ("TOKEN", "TLS_CA", "TLS_CERT", "TLS_KEY", "INSECURE")
    )
    return Credentials(token, ca, cert, key, str(insecure).lower() in ("1", "true", "yes"))


def call_metadata(token: str | None) -> list[tuple[str, str]]:
    if token is None:
        return []
    token = token.strip()  # One that was read from a file ends with a newline.
    if not (token.isascii() and token.isprintable()):
        raise InvalidRequest("the token has characters other than printable ASCII")
    return [("authorization", f"Bearer {token}")]


def open_channel(address: str, credentials: Credentials) -> Any:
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


def _is_local(address: str) -> bool:
    host = address.removeprefix("dns:///").rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or address.startswith("unix:")


def _read_pem(path: StrPath) -> bytes:
    if b"-----BEGIN " not in (data := Path(path).read_bytes()):
        raise InvalidRequest(f"{path} is not in PEM format")
    return data
