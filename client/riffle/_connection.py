"""A consumer's calls to one server or several replicas. It finds them, rides out their faults and takes in newcomers.

Whenever the set of replicas changes, all calls are dropped and made again from the stream's checkpoint. So a fault
can cost time, but never a sample.
"""

from __future__ import annotations

import contextlib
import logging
import os
import random
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from riffle._call import Call, Received
from riffle._channel import Lost
from riffle._discovery import Endpoint, endpoints, may_be_several
from riffle._errors import RiffleError, Unavailable
from riffle._private import Lease
from riffle._progress import ScanBar
from riffle._server import PRIVATE, Server
from riffle.v1 import riffle_pb2 as pb

T = TypeVar("T")
log = logging.getLogger("riffle")

_LOOK_AROUND_SECONDS = 3.0
_random = random.Random()  # the user's own generator must not move
_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


class Connection:
    """For one thread at a time."""

    def __init__(self, server: Server, has_answered: bool = False) -> None:
        self.server = server
        self.calls: list[Call] = []
        self._lease = Lease() if server.address == PRIVATE else None
        self._several = self._lease is None and may_be_several(server.address)
        self._has_answered = has_answered
        self._failing_since: float | None = None
        self._away: set[Endpoint] = set()  # replicas that are not waited for until a probe finds them well
        self._probes: dict[Endpoint, Call] = {}
        self._seen: list[Endpoint] = []
        self._looked_at = time.monotonic()
        self._refused: set[Endpoint] = set()
        _connections.add(self)

    def open(self, request: pb.Open, everywhere: bool = True) -> pb.Opened:
        """Replaces the calls by new ones. If the server refuses the request, the old ones stay."""
        calls = self.persist(lambda: self._open_at_first(request), settles=False)
        opened = calls[0].wait_until_open()
        try:
            if everywhere and self._several:
                self._open_at_others(calls, again(request, opened.checkpoint, opened))
        except BaseException:
            _close(calls)
            raise
        self.hang_up()
        self.calls, self._has_answered = calls, True
        return opened

    def start(self, skip: int, once: bool = False) -> None:
        offers = [call.wait_until_open() for call in self.calls]
        span_steps = 1 if once else min(offer.span_steps for offer in offers)
        replicas = sorted(offer.replica for offer in offers)
        for call in self.calls:
            call.start(pb.Start(skip=skip, span_steps=span_steps, once=once, replicas=replicas))

    def send(self, **request: Any) -> None:
        for call in self.calls:
            call.send(**request)

    def receive(self) -> list[Received] | None:
        """Each replica's part of the next span. None means that the calls are gone, and must be opened again."""
        parts = []
        for call in (calls := self.calls):
            try:
                parts.append(call.next_span())
            except (Lost, Unavailable) as error:
                self.hang_up()
                if isinstance(error, Unavailable) and len(calls) == 1:
                    raise
                log.warning("Lost %s (%s). Going on from the same sample.", call.endpoint.shown, error)
                self._away.add(call.endpoint)
                self._bear(Lost(f"{call.endpoint.shown}: {error}"), waits=len(calls) == 1)
                return None
            except BaseException:  # an interrupt may have come between two replicas' parts
                self.hang_up()
                raise
        self._failing_since = None
        return parts or None

    def persist(self, attempt: Callable[[], T], settles: bool = True) -> T:
        """Repeats `attempt` while it raises Lost, for as long as the server's `patience`."""
        self._failing_since = None if settles else self._failing_since
        while True:
            try:
                return attempt()
            except Lost as error:
                self._bear(error)

    def endpoints(self) -> list[Endpoint]:
        """Those that were well when last seen come first."""
        self._seen = [self._lease.endpoint()] if self._lease else endpoints(self.server.address)
        if not self._seen:
            raise Lost("its name has no address")
        return sorted(self._seen, key=self._away.__contains__)

    def has_newcomer(self, request: Callable[[], pb.Open]) -> bool:
        """Whether a replica has become ready that this consumer does not read from. Never waits."""
        if not self._several or time.monotonic() - self._looked_at < _LOOK_AROUND_SECONDS:
            return False
        self._looked_at = time.monotonic()
        ready = [endpoint for endpoint in list(self._probes) if self._probe_is_ready(endpoint)]
        if ready:
            self._away.difference_update(ready)
            return True
        for endpoint in set(self._seen) - {call.endpoint for call in self.calls} - self._probes.keys():
            self._away.add(endpoint)
            self._probes[endpoint] = Call(self.server, endpoint, request())
        threading.Thread(target=self._look_up, name="riffle", daemon=True).start()
        return False

    def hang_up(self, politely: bool = False) -> None:
        calls, probes, self.calls, self._probes = self.calls, self._probes, [], {}
        _close([*probes.values()])
        _close(calls, politely)

    def close(self, politely: bool = False) -> None:
        self.hang_up(politely)
        if self._lease:
            self._lease.close()

    def _open_at_first(self, request: pb.Open) -> list[Call]:
        faults = []
        for endpoint in self.endpoints():
            call = Call(self.server, endpoint, request)
            try:
                with ScanBar(shown=request.rank == 0) as bar:
                    call.wait_until_open(bar.update)
            except BaseException as error:
                call.close()
                # Once the stream runs, a replica that cannot serve it is no reason to stop while others are away.
                if not isinstance(error, Lost) and not (
                    self._several and isinstance(error, RiffleError) and endpoint in self._away
                ):
                    raise
                self._away.add(endpoint)
                faults.append(f"{endpoint.shown}: {error}")
            else:
                self._away.discard(endpoint)
                return [call]
        raise Lost("; ".join(faults[:4]))

    def _open_at_others(self, calls: list[Call], request: pb.Open) -> None:
        others = [each for each in self._seen if each != calls[0].endpoint and each not in self._away]
        calls += [Call(self.server, endpoint, request) for endpoint in others]
        replicas = {calls[0].wait_until_open().replica}
        for call in calls[1:]:
            try:
                replica = call.wait_until_open().replica
                if replica not in replicas:  # two names may lead to one
                    replicas.add(replica)
                    continue
            except (Lost, Unavailable):
                pass
            except RiffleError as error:
                if not self._has_answered:
                    raise type(error)(
                        f"replica {call.endpoint.shown} differs from {calls[0].endpoint.shown}: {error}"
                    ) from None
                self._note_refusal(call.endpoint, error)
            self._away.add(call.endpoint)
            calls.remove(call)
            call.close()

    def _probe_is_ready(self, endpoint: Endpoint) -> bool:
        probe = self._probes[endpoint]
        try:
            in_use = {call.wait_until_open().replica for call in self.calls}
            return probe.is_open() and probe.wait_until_open().replica not in in_use
        except (Lost, Unavailable):
            pass
        except RiffleError as error:
            self._note_refusal(endpoint, error)
        self._probes.pop(endpoint).close()
        return False

    def _note_refusal(self, endpoint: Endpoint, error: RiffleError) -> None:
        if endpoint not in self._refused:
            self._refused.add(endpoint)
            log.warning("Not reading from replica %s: %s", endpoint.shown, error)

    def _look_up(self) -> None:
        with contextlib.suppress(RiffleError):
            self._seen = endpoints(self.server.address) or self._seen

    def _bear(self, fault: Lost, waits: bool = True) -> None:
        """Backs off, or raises once patience has run out."""
        now, patience = time.monotonic(), self.server._seconds(self._has_answered)
        self._failing_since = self._failing_since or now
        waited = now - self._failing_since
        if waited >= patience and (waits or waited > 0):
            self._failing_since = None
            raise Unavailable(
                f"no answer from the Riffle server at {self.server.address} for {waited:.0f} seconds ({fault}). Check "
                "that `riffle serve` runs there, and whether it needs TLS. To wait longer, raise `patience`."
            ) from None
        if waits:
            time.sleep(min(waited / 4 + 0.02, 2.0, patience - waited) * _random.uniform(0.5, 1.0))


def again(request: pb.Open, checkpoint: Any, opened: pb.Opened) -> pb.Open:
    """The Open that goes on from `checkpoint` on just the recipe and data of `opened`."""
    result = pb.Open()
    result.CopyFrom(request)
    result.ClearField("move")
    result.checkpoint.CopyFrom(checkpoint)
    result.identity, result.job = opened.identity, opened.job
    result.recipe.ClearField("local_digest")
    return result


def _close(calls: list[Call], politely: bool = False) -> None:
    for call in calls:
        call.close(politely)


def _hang_up_all() -> None:
    for connection in list(_connections):
        connection.hang_up()


# gRPC can be used in a forked child only if no call was under way. Streams reconnect when they are next read.
os.register_at_fork(before=_hang_up_all)
