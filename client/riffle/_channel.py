"""Opens a gRPC channel to one replica, and says what a failed call means."""

from __future__ import annotations

import os
from pathlib import Path

import grpc

from riffle._discovery import Endpoint
from riffle._errors import AccessDenied, RecipeError, RiffleError
from riffle._server import Server
from riffle._status import CODES

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),  # a proxy meant for the web would swallow calls within the cluster
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit the backoff of an old one
    ("grpc.enable_retries", 0),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class Lost(Exception):
    """The replica is out of reach, or silent. Another attempt may work."""


def open_channel(server: Server, endpoint: Endpoint) -> grpc.Channel:
    if server.ca is None and server.cert is None:
        return grpc.insecure_channel(endpoint.target, _OPTIONS)
    credentials = grpc.ssl_channel_credentials(_read(server.ca), _read(server.key), _read(server.cert))
    name = ("grpc.ssl_target_name_override", endpoint.host or "localhost")
    return grpc.secure_channel(endpoint.target, credentials, [*_OPTIONS, name])


def metadata(server: Server) -> tuple[tuple[str, str], ...]:
    secret = (server.secret or "").strip()
    if not (secret.isascii() and secret.isprintable()):
        raise AccessDenied("the secret has characters other than printable ASCII, so no server knows it.")
    return (("authorization", f"Bearer {secret}"),) if secret else ()


def meaning(error: grpc.RpcError, endpoint: Endpoint) -> RiffleError | Lost:
    code, details = error.code(), error.details() or ""
    if code in CODES:
        return CODES[code](details)
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return RecipeError(f"{endpoint.shown} refused the request as too large: {details}")
    if code == grpc.StatusCode.UNIMPLEMENTED:
        return RiffleError(f"{endpoint.shown} is not a Riffle server, or an older one ({details}). Check the address.")
    if code == grpc.StatusCode.INTERNAL and details.startswith("the server failed"):
        return RiffleError(details)
    return Lost(details.rpartition("last error: ")[2])


def _read(path: str | os.PathLike[str] | None) -> bytes | None:
    try:
        return None if path is None else Path(path).read_bytes()
    except OSError as error:
        raise AccessDenied(f"cannot read {path} for TLS ({error.strerror}). Check `ca`, `cert` and `key`.") from None
