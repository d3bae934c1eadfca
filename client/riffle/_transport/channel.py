"""Opens a gRPC channel to one replica, and says what a failed call means."""

from __future__ import annotations

import functools
import ipaddress
import logging
import os
from pathlib import Path
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from riffle._transport.discovery import Endpoint
from riffle._transport.server import Server
from riffle._wire.errors import AccessDenied, RecipeError, RiffleError
from riffle._wire.status import CODES

R = TypeVar("R", bound=Message)
log = logging.getLogger("riffle")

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
    if not server._uses_tls:
        if server.secret and not _is_on_this_machine(endpoint):
            _warn_of_plain_secret(endpoint.shown)
        return grpc.insecure_channel(endpoint.target, _OPTIONS)
    credentials = grpc.ssl_channel_credentials(_read(server.ca), _read(server.key), _read(server.cert))
    name = ("grpc.ssl_target_name_override", endpoint.host or "localhost")
    return grpc.secure_channel(endpoint.target, credentials, [*_OPTIONS, name])


def metadata(server: Server) -> tuple[tuple[str, str], ...]:
    secret = (server.secret or "").strip()
    if not (secret.isascii() and secret.isprintable()):
        raise AccessDenied("the secret has characters other than printable ASCII, so no server knows it.")
    return (("authorization", f"Bearer {secret}"),) if secret else ()


def call_once(server: Server, endpoint: Endpoint, method: str, request: Message, reply: type[R], seconds: float) -> R:
    """One call on a channel of its own, so that none is left open for a fork to inherit."""
    with open_channel(server, endpoint) as channel:
        call: Any = channel.unary_unary(f"/riffle.v1.Riffle/{method}")
        try:
            return reply.FromString(call(request.SerializeToString(), timeout=seconds, metadata=metadata(server)))
        except grpc.RpcError as error:
            raise meaning(error, endpoint, server) from None


def meaning(error: grpc.RpcError, endpoint: Endpoint, server: Server | None = None) -> RiffleError | Lost:
    code, details = error.code(), error.details() or ""
    if code in CODES:
        return CODES[code](details)
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return RecipeError(f"{endpoint.shown} refused the request as too large: {details}")
    if code == grpc.StatusCode.UNIMPLEMENTED:
        return RiffleError(f"{endpoint.shown} is not a Riffle server, or an older one ({details}). Check the address.")
    if code == grpc.StatusCode.INTERNAL and details.startswith("the server failed"):
        return RiffleError(details)
    if server and code == grpc.StatusCode.UNAVAILABLE and _may_be_tls(details, server):
        from riffle._transport.tls import tls_fault

        if fault := tls_fault(server, endpoint):
            return AccessDenied(fault)
    return Lost(details.rpartition("last error: ")[2])


def _may_be_tls(details: str, server: Server) -> bool:
    return (server._uses_tls or "failed to connect" in details) and "refused" not in details


def _is_on_this_machine(endpoint: Endpoint) -> bool:
    kind, _, address = endpoint.target.partition(":")
    return kind == "unix" or ipaddress.ip_address(address.rpartition(":")[0].strip("[]")).is_loopback


@functools.cache
def _warn_of_plain_secret(address: str) -> None:
    log.warning("The secret goes to %s without TLS, so the network can read it. Give `ca` (RIFFLE_CA).", address)


def _read(path: str | os.PathLike[str] | None) -> bytes | None:
    try:
        return None if path is None else Path(path).read_bytes()
    except OSError as error:
        raise AccessDenied(f"cannot read {path} for TLS ({error.strerror}). Check `ca`, `cert` and `key`.") from None
