"""A consumer's calls to one server or several replicas. It finds them, rides out their faults and takes in newcomers.

Whenever the set of replicas changes, all calls are dropped and made again from the stream's checkpoint. So a fault
can cost time, but never a sample. Until a span has come, each failure removes a replica or uses up patience, so
every run of failures ends.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from riffle._local.private import Lease
from riffle._transport.call import Call, Received
from riffle._transport.channel import Lost
from riffle._transport.discovery import Endpoint, may_be_several
from riffle._transport.fork import wait_for_grpc
from riffle._transport.patience import Patience
from riffle._transport.replicas import Replicas
from riffle._transport.server import PRIVATE, Server
from riffle._wire.errors import RiffleError, Unavailable
from riffle._wire.progress import ScanBar
from riffle.v1 import riffle_pb2 as pb

T = TypeVar("T")
log = logging.getLogger("riffle")  # errors are logged as text: a kept record would keep their streams alive

_LOOK_AROUND_SECONDS = 3.0
_connections: weakref.WeakSet[Connection] = weakref.WeakSet()
_connections_lock = threading.RLock()
_fork = threading.local()  # `locks` are those that this thread holds for a fork


class Connection:
    """For one thread at a time."""

    def __init__(self, server: Server, has_answered: bool = False) -> None:
        self.server = server
        self.calls: list[Call] = []
        self._lease = Lease() if server.address == PRIVATE else None
        self._several = self._lease is None and may_be_several(server.address)
        self._has_answered = has_answered
        self._replicas = Replicas(server.address)
        self._losses: Patience | None = None  # since the last span
        self._probes: dict[Endpoint, Call] = {}
        self._looked_at = time.monotonic()
        self._refused: set[Endpoint] = set()
        self.lock = threading.RLock()  # held while calls are made. A fork waits for it, and holds it
        with _connections_lock:
            _connections.add(self)

    def twin(self) -> Connection:
        """Another connection, which does not wait for the replicas that this one has given up on."""
        twin = Connection(self.server, self._has_answered)
        twin._replicas, twin._refused = self._replicas.copy(), self._refused
        return twin

    def open(self, request: pb.Open, everywhere: bool = True) -> pb.Opened:
        """Replaces the calls by new ones. If the server refuses the request, the old ones stay."""
        with self.lock:
            calls = [self.persist(lambda: self._open_at_any(request))]
            try:
                opened = calls[0].wait_until_open()
                if everywhere and self._several:
                    self._open_at_others(calls, again(request, opened.checkpoint, opened))
                self._drop_calls()
            except BaseException:
                _close(calls)
                raise
            self.calls, self._has_answered = calls, True
            _close(self._probes.pop(call.endpoint) for call in calls if call.endpoint in self._probes)
            return opened

    def start(self, skip: int, once: bool = False, most_steps: int = 0) -> None:
        calls = self.calls  # none are left if another thread has just forked
        offers = [call.wait_until_open() for call in calls]
        replicas = sorted(offer.replica for offer in offers)
        evenly = all(offer.can_deal_evenly for offer in offers)
        for call in calls:
            span_steps = 1 if once else min(min(offer.span_steps, most_steps or offer.span_steps) for offer in offers)
            call.start(pb.Start(skip=skip, span_steps=span_steps, once=once, replicas=replicas, deal_evenly=evenly))

    def send(self, **request: Any) -> None:
        for call in self.calls:
            call.send(**request)

    def receive(self) -> list[Received] | None:
        """Each replica's part of the next span. None means that the calls are gone, and must be opened again."""
        calls, parts, began = self.calls, [], time.monotonic()
        try:
            for call in calls:
                began = time.monotonic()
                parts.append(call.next_span())
        except (Lost, Unavailable) as fault:
            if self.calls is calls:  # or another thread has forked, which is no fault of the server's
                self._lose(calls[len(parts)].endpoint, fault, time.monotonic() - began)
            return None
        except BaseException:  # an interrupt may have come between two replicas' parts
            self._drop_calls()
            raise
        self._losses = None
        return parts or None

    def persist(self, attempt: Callable[[], T]) -> T:
        """Repeats `attempt` while it raises Lost, for as long as the server's `patience`."""
        patience = Patience(self.server, self._has_answered)
        while True:
            try:
                return attempt()
            except Lost as fault:
                patience.bear(fault)

    def endpoints(self) -> list[Endpoint]:
        """The likeliest to answer come first."""
        found = [Endpoint(self._lease.address(), "", "the private server")] if self._lease else self._replicas.look_up()
        if not found:
            raise Lost("its name has no address")
        return found

    def has_newcomer(self, request: Callable[[], pb.Open]) -> bool:
        """Whether a replica has become ready that this consumer does not read from. Never waits."""
        if not self._several or time.monotonic() - self._looked_at < _LOOK_AROUND_SECONDS:
            return False
        self._looked_at = time.monotonic()
        with self.lock:
            if ready := [endpoint for endpoint in list(self._probes) if self._probe_is_ready(endpoint)]:
                self._replicas.trusted.update(ready)
                return True
            for endpoint in self._replicas.rested() - {call.endpoint for call in self.calls} - self._probes.keys():
                self._probes[endpoint] = Call(self.server, endpoint, request())
        self._replicas.look_up_meanwhile()
        return False

    def hang_up(self, politely: bool = False) -> None:
        self._drop_calls(politely)
        probes, self._probes = self._probes, {}
        _close(probes.values())

    def close(self, politely: bool = False) -> None:
        self.hang_up(politely)
        if self._lease:
            self._lease.close()

    def _drop_calls(self, politely: bool = False) -> None:
        calls, self.calls = self.calls, []
        _close(calls, politely)

    def _lose(self, endpoint: Endpoint, fault: Lost | Unavailable, stalled_seconds: float) -> None:
        others_remain = len(self.calls) > 1
        self._drop_calls()
        self._replicas.distrust(endpoint, stalled_seconds)
        losses, self._losses = self._losses, None  # after an error, the next loop starts with full patience
        if not others_remain and isinstance(fault, Unavailable):
            raise fault
        if others_remain or losses is None:
            log.warning("Lost %s (%s). Going on from the same sample.", endpoint.shown, str(fault))
        else:  # it opens streams, but feeds none
            losses.bear(Lost(f"{endpoint.shown}: {fault}"))
        self._losses = losses if others_remain else losses or Patience(self.server, has_answered=True)

    def _open_at_any(self, request: pb.Open) -> Call:
        lost: list[str] = []
        refusals: dict[Endpoint, RiffleError] = {}
        for endpoint in self.endpoints():
            try:
                return self._open_at(endpoint, request)
            except Lost as fault:
                self._replicas.distrust(endpoint)
                lost.append(f"{endpoint.shown}: {fault}")
            except RiffleError as refusal:
                if not request.identity and not isinstance(refusal, Unavailable):
                    raise
                refusals[endpoint] = refusal  # it may be this replica that is full, or has other data
        # A move may well be wrong in itself. Going on never is, so that waits for the replicas that are away.
        for endpoint, error in sorted(refusals.items(), key=lambda item: item[0] not in self._replicas.trusted):
            if not lost or (request.WhichOneof("move") and endpoint in self._replicas.trusted):
                raise error
        raise Lost("; ".join([*lost[:4], *(f"{each.shown}: {error}" for each, error in refusals.items())][:5]))

    def _open_at(self, endpoint: Endpoint, request: pb.Open) -> Call:
        call = Call(self.server, endpoint, request)
        try:
            with ScanBar(shown=request.rank == 0) as bar:
                call.wait_until_open(bar.update)
        except BaseException:
            call.close()
            raise
        self._replicas.trusted.add(endpoint)
        return call

    def _open_at_others(self, calls: list[Call], request: pb.Open) -> None:
        """Adds to `calls`, so that the caller can close them all if this fails."""
        first = calls[0].endpoint
        others = [each for each in self._replicas.seen if each != first and each in self._replicas.trusted]
        calls.extend(Call(self.server, endpoint, request) for endpoint in others)
        replicas = {calls[0].wait_until_open().replica}
        for call in calls[1:]:
            try:
                replica = call.wait_until_open().replica
                if replica not in replicas:  # two names may lead to one
                    replicas.add(replica)
                    continue
            except (Lost, Unavailable) as fault:
                log.warning("Going on without %s for now (%s).", call.endpoint.shown, str(fault))
            except RiffleError as refusal:
                if not self._has_answered:
                    difference = f"replica {call.endpoint.shown} differs from {first.shown}: {refusal}"
                    raise type(refusal)(difference) from None
                self._note_refusal(call.endpoint, refusal)
            self._replicas.distrust(call.endpoint)
            call.close()
            calls.remove(call)

    def _probe_is_ready(self, endpoint: Endpoint) -> bool:
        """A probe is an Open that is never started. It may take as long as it likes, to scan for instance."""
        probe, in_use = self._probes[endpoint], {call.wait_until_open().replica for call in self.calls}
        try:
            return probe.is_open() and probe.wait_until_open().replica not in in_use
        except (Lost, Unavailable):
            self._replicas.distrust(endpoint)
        except RiffleError as refusal:
            self._note_refusal(endpoint, refusal)
            self._replicas.distrust(endpoint, _LOOK_AROUND_SECONDS)  # each probe costs it a listing
        self._probes.pop(endpoint).close()
        return False

    def _note_refusal(self, endpoint: Endpoint, refusal: RiffleError) -> None:
        if endpoint not in self._refused:
            self._refused.add(endpoint)
            log.warning("Not reading from replica %s: %s", endpoint.shown, str(refusal))


def again(request: pb.Open, checkpoint: Any, opened: pb.Opened) -> pb.Open:
    """The Open that goes on from `checkpoint` on just the recipe and data of `opened`."""
    result = pb.Open()
    result.CopyFrom(request)
    result.ClearField("move")
    result.checkpoint.CopyFrom(checkpoint)
    result.identity, result.job = opened.identity, opened.job
    result.recipe.ClearField("local_digest")
    return result


def _close(calls: Iterable[Call], politely: bool = False) -> None:
    for call in calls:
        call.close(politely)


def _before_fork() -> None:
    """Other threads make no calls until the fork is over, and the child inherits no lock that one of them holds."""
    _fork.locks = locks = contextlib.ExitStack()
    locks.enter_context(_connections_lock)
    for connection in list(_connections):
        locks.enter_context(connection.lock)
        connection.hang_up()
    wait_for_grpc()


def _after_fork() -> None:
    _fork.locks.close()


# gRPC can be used in a forked child only if no call was under way. Streams reconnect when they are next read.
os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
