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
from riffle._transport.fork import note_channel
from riffle._transport.server import Server
from riffle._wire.errors import AccessDenied, RecipeError, RiffleError, Unavailable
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

# What gRPC says when waiting would not help: an untrusted certificate, one for another name, no TLS, unusable files.
_TLS_FAULTS = ("CERTIFICATE_VERIFY_FAILED", "Hostname Verification", "WRONG_VERSION_NUMBER", "security handshaker")
_TLS_FAULTS_OF_OLDER_GRPC = ("is not in peer certificate", "empty address list")
_TLS_HINT = (
    "A server with TLS needs `ca` (RIFFLE_CA) and an address that its certificate lists, one with --client-ca also "
    "`cert` and `key`, all as PEM files, and one without TLS none of them"
)


class _HungUp(Unavailable, AccessDenied):
    """A server that refuses a client's TLS hangs up without a word, as a proxy does whose server is down."""


class Lost(Exception):
    """The replica is out of reach, or silent. Another attempt may work."""


def open_channel(server: Server, endpoint: Endpoint) -> grpc.Channel:
    note_channel()
    if server.ca is None and server.cert is None:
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
            raise meaning(error, endpoint) from None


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
    cause = details.rpartition("last error: ")[2]
    if any(sign in cause for sign in _TLS_FAULTS + _TLS_FAULTS_OF_OLDER_GRPC):
        return AccessDenied(f"TLS with {endpoint.shown} failed ({cause}). {_TLS_HINT}.")
    hung_up = "failed to connect" in details and any(
        sign in cause for sign in ("Socket closed", "reset", "Broken pipe")
    )
    return Lost(f"{cause}. {_TLS_HINT}" if hung_up else cause)


def no_answer(message: str) -> Unavailable:
    """The error for giving up on a server. `message` quotes the last Lost."""
    return (_HungUp if _TLS_HINT in message else Unavailable)(message)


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
