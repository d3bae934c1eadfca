"""Which server a stream uses, and how it proves who it is."""

from __future__ import annotations

import os
from dataclasses import KW_ONLY, dataclass, field

from riffle._wire.errors import RecipeError

PRIVATE = "local"


@dataclass(frozen=True, slots=True)
class Server:
    """A server, or replicas of one.

    `address` is "host:port", "unix:PATH", several joined by commas, or "local". `secret` is one from the server's
    access file. `ca` names the file of the authority that signed the server's certificate, and turns TLS on; `cert`
    and `key` name the client's own for mutual TLS. `patience` is how many seconds a server may be out of reach.
    """

    address: str
    _: KW_ONLY
    secret: str | None = field(default=None, repr=False)
    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    patience: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.address, str) or not self.address.strip(", "):
            raise RecipeError(f'the server address is {self.address!r}. Give "host:port", "unix:PATH" or "local".')
        if not isinstance(self.secret, str | None):
            raise RecipeError(f"the secret is a {type(self.secret).__name__}. Give it as a str.")
        if (self.cert is None) != (self.key is None):
            raise RecipeError("mutual TLS needs both `cert` and `key`.")
        if self.patience is not None and not (isinstance(self.patience, int | float) and self.patience >= 0):
            raise RecipeError(f"patience is {self.patience!r}. Give a number of seconds.")


def server_for(server: Server | str | None) -> Server:
    """What the argument leaves unsaid comes from the environment."""
    if not isinstance(server, Server):
        server = Server((_variable("server") or PRIVATE) if server is None else server)
    try:
        patience = float(text) if (text := _variable("patience")) else None
    except ValueError:
        raise RecipeError(f"RIFFLE_PATIENCE is {text!r}. Give a number of seconds.") from None
    return Server(
        server.address,
        secret=_variable("secret") if server.secret is None else server.secret,
        ca=server.ca or _variable("ca"),
        cert=server.cert or _variable("cert"),
        key=server.key or _variable("key"),
        patience=patience if server.patience is None else server.patience,
    )


def _variable(name: str) -> str | None:
    return os.environ.get(f"RIFFLE_{name.upper()}") or None
