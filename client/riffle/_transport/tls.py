"""Tells a fault of TLS, which no waiting cures, from a server that is restarting.

gRPC reports several of the first kind as a closed socket, just as it does the second. So after a failure to connect,
this module shakes hands itself. It sends no secret and no request.
"""

from __future__ import annotations

import socket
import ssl

from riffle._transport.discovery import Endpoint
from riffle._transport.server import Server

_SECONDS = 2.0


def tls_fault(server: Server, endpoint: Endpoint) -> str | None:
    """What is wrong and how to fix it, or None if TLS is not to blame."""
    try:
        context = _context(server)
    except OSError as error:
        cause = getattr(error, "reason", None) or error.strerror
        return (
            f"the files for TLS cannot be used ({cause}). `ca`, `cert` and `key` must be PEM, and the key the cert's."
        )
    # Twice, since a server that dies just after a handshake looks like one that refuses the client's certificate.
    return _shake_hands(server, endpoint, context) and _shake_hands(server, endpoint, context)


def _context(server: Server) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if server.ca is not None:
        context.load_verify_locations(server.ca)
    elif server._uses_tls:
        context.load_default_certs()
    if server.cert is not None:
        context.load_cert_chain(server.cert, server.key, password="")
    return context


def _shake_hands(server: Server, endpoint: Endpoint, context: ssl.SSLContext) -> str | None:
    try:
        with (
            _connect(endpoint) as plain,
            context.wrap_socket(plain, server_hostname=endpoint.host or "localhost") as secured,
        ):
            if _is_greeted(secured):
                return None
    except ssl.SSLCertVerificationError as error:
        if not server._uses_tls:
            return f"{endpoint.shown} needs TLS. Give `ca` (RIFFLE_CA): the authority that signed its certificate."
        return (
            f"the TLS certificate of {endpoint.shown} is not trusted ({error.verify_message.rstrip('.')}). Check `ca` "
            "(RIFFLE_CA), and that the address has a name that the certificate lists."
        )
    except ssl.SSLError as error:
        if server._uses_tls and error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return f"{endpoint.shown} does not speak TLS. Serve with --tls-cert, or leave out `ca` and `cert`."
        return None
    except OSError:
        return None
    if server.cert is None:
        return f"{endpoint.shown} needs a client certificate for TLS. Give `cert` and `key` (RIFFLE_CERT, RIFFLE_KEY)."
    return f"{endpoint.shown} refused the TLS certificate {server.cert}. Use one that its --client-ca has signed."


def _is_greeted(secured: ssl.SSLSocket) -> bool:
    """A gRPC server speaks first. If it refuses the client's certificate, it hangs up."""
    try:
        return bool(secured.recv(1))
    except (ssl.SSLError, ConnectionError):
        return False


def _connect(endpoint: Endpoint) -> socket.socket:
    kind, _, address = endpoint.target.partition(":")
    if kind != "unix":
        host, _, port = address.rpartition(":")
        return socket.create_connection((host.strip("[]"), int(port)), _SECONDS)
    plain = socket.socket(socket.AF_UNIX)
    try:
        plain.settimeout(_SECONDS)
        plain.connect(address)
    except OSError:
        plain.close()
        raise
    return plain
