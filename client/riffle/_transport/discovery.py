"""From a server's address to the replicas behind it."""

from __future__ import annotations

import socket
from typing import NamedTuple

from riffle._ray.roster import replica_addresses
from riffle._wire import DEFAULT_PORT
from riffle._wire.errors import RecipeError


class Endpoint(NamedTuple):
    target: str  # as gRPC takes it
    host: str  # as the user named it, which its certificate must match; empty for a Unix socket
    shown: str


def endpoints(address: str) -> list[Endpoint]:
    """A name stands for every address that it has now, which may be none."""
    found = (endpoint for part in address.split(",") if part.strip() for endpoint in _resolve(part.strip()))
    return list(dict.fromkeys(found))


def may_be_several(address: str) -> bool:
    if "," in address or _is_on_ray(address.strip()):
        return True
    host = "" if address.startswith("unix:") else _host_and_port(address.strip())[0]
    return host != "localhost" and ":" not in host and host.strip("0123456789.") != ""


def _resolve(address: str) -> list[Endpoint]:
    if address.startswith("unix:"):
        return [Endpoint(address, "", address)]
    if _is_on_ray(address):
        return _resolve_on_ray(address)
    host, port = _host_and_port(address)
    try:
        answers = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    numbers = sorted({str(answer[4][0]) for answer in answers})
    # A machine with both kinds of address is one replica, and servers listen on IPv4 unless told otherwise.
    ipv4 = [f"{number}:{port}" for number in numbers if ":" not in number]
    kind, targets = ("ipv4", ipv4) if ipv4 else ("ipv6", [f"[{number}]:{port}" for number in numbers])
    return [Endpoint(f"{kind}:{each}", host, f"{address} ({each})" if targets[1:] else address) for each in targets]


def _is_on_ray(address: str) -> bool:
    return address.startswith("ray:") and not address.removeprefix("ray:").isdigit()  # a host may be called ray


def _resolve_on_ray(address: str) -> list[Endpoint]:
    """Replicas move from node to node, so their certificates carry the name."""
    name, _, cluster = address.removeprefix("ray:").partition("@")
    return [
        Endpoint(endpoint.target, name, f"ray:{name} ({endpoint.shown})")
        for replica in replica_addresses(name, cluster)
        for endpoint in _resolve(replica)
    ]


def _host_and_port(address: str) -> tuple[str, int]:
    host, colon, port = address.rpartition(":")
    if not colon or address.endswith("]"):
        host, port = address, str(DEFAULT_PORT)
    if not (host and "/" not in host and port.isascii() and port.isdigit() and 0 < int(port) < 1 << 16):
        raise RecipeError(f'{address!r} is not a server address. Give "host:port", "unix:PATH", "ray:NAME" or "local".')
    return host.strip("[]"), int(port)
