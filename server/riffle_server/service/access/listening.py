"""Addresses to listen on, and the server's side of TLS."""

from __future__ import annotations

import ipaddress
import socket
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from riffle import RecipeError, Unavailable

if TYPE_CHECKING:
    import ssl


@dataclass(frozen=True, slots=True)
class Address:
    host: str = ""
    port: int = 0
    path: str = ""  # of a Unix socket, in place of the others

    @classmethod
    def parse(cls, text: str, flag: str) -> Address:
        if text.startswith("unix:") and text != "unix:":
            return cls(path=text.removeprefix("unix:").removeprefix("//"))
        host, _, port = text.rpartition(":")
        if not (host and "/" not in host and port.isascii() and port.isdigit() and int(port) < 1 << 16):
            raise RecipeError(f"{flag} is {text!r}. Give HOST:PORT, such as 127.0.0.1:7470, or unix:PATH.")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        if self.path:
            return f"unix:{self.path}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """A name may come to mean anything, so only "localhost" is trusted."""
        try:
            return bool(self.path) or self.host == "localhost" or ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    def bind(self, server: grpc.aio.Server, tls: Tls | None) -> Address:
        """Gives the address with the port that was chosen."""
        self.check_free()
        try:
            port = server.add_secure_port(str(self), tls.credentials()) if tls else server.add_insecure_port(str(self))
        except RuntimeError:
            raise self.in_use() from None
        return replace(self, port=port)

    def in_use(self) -> Unavailable:
        return Unavailable(f"cannot listen on {self}: it is in use, or not an address of this machine. Choose another.")

    def check_free(self) -> None:
        """Binding a Unix socket replaces its file, even if a server still listens there."""
        if self.path:
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                try:
                    probe.connect(self.path)
                except (FileNotFoundError, ConnectionRefusedError):
                    return
                except OSError:
                    pass
            raise self.in_use()


@dataclass(frozen=True, slots=True)
class Tls:
    cert: Path
    key: Path
    client_ca: Path | None = None

    def context(self) -> ssl.SSLContext:
        """For HTTP. It also checks the files, of which gRPC would only say that it cannot bind."""
        import ssl

        context, flags = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), f"--tls-cert {self.cert} with --tls-key {self.key}"
        try:
            context.load_cert_chain(self.cert, self.key, password="")
            if self.client_ca:
                flags = f"--client-ca {self.client_ca}"
                context.load_verify_locations(self.client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            raise RecipeError(
                f"cannot use {flags} ({getattr(error, 'reason', None) or error.strerror}). Give PEM files, and the "
                "certificate's own key, without a password."
            ) from None
        return context

    def credentials(self) -> grpc.ServerCredentials:
        self.context()
        clients = self.client_ca.read_bytes() if self.client_ca else None
        return grpc.ssl_server_credentials([(self.key.read_bytes(), self.cert.read_bytes())], clients, bool(clients))
