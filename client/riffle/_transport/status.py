"""Asks a shared server for its status."""

from __future__ import annotations

from riffle._transport.channel import Lost, call_once, no_answer
from riffle._transport.discovery import endpoints
from riffle._transport.server import PRIVATE, Server, server_for
from riffle._wire.errors import RecipeError
from riffle.v1 import riffle_pb2 as pb

_DEADLINE_SECONDS = 15.0


def status(server: Server | str | None = None, *, stored_jobs: int = 10) -> pb.StatusReply:
    """The status of the first replica that answers, with the latest `stored_jobs` jobs of its state store."""
    server, fault = server_for(server), "its name has no address"
    if server.address == PRIVATE:
        raise RecipeError(
            "status is for a server that `riffle serve` started. Give its address as `server` (--server)."
        )
    request = pb.StatusRequest(stored_jobs=stored_jobs)
    for endpoint in endpoints(server.address):
        try:
            return call_once(server, endpoint, "Status", request, pb.StatusReply, _DEADLINE_SECONDS)
        except Lost as error:
            fault = str(error)
    raise no_answer(
        f"no answer from the Riffle server at {server.address} ({fault}). Check that `riffle serve` runs there, or "
        "name another as `server` (--server)."
    )
