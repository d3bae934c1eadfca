"""The rules of a Read call, as a state machine with no I/O. proto/riffle/v1/riffle.proto gives the messages.

Events go in through `receive`, `opened` and `gathered`. `next_event` says what the server does next.

    State      On                  Next state
    NEW        the client's Open   OPENING     the server finds the data, and answers Opened
    OPENING    `opened`            OPEN        requests that come early wait until then
    OPEN       Start               STREAMING   spans follow, and the client sends only Acks
    OPEN       Fetch               FETCHING    each Fetch is answered in turn

Any other request is an error, which ends the call. An Ack may come at any time after Open.

Credit. gRPC would buffer all that the server writes, so the server limits itself: at most `depth` spans are being
gathered, or are sent and not acknowledged. An Ack counts only for spans that were sent, so it cannot buy more.

Order. One span is gathered at a time, and spans are sent in that order. The next is gathered while one is sent, unless
they are too large to hold two.

Shared memory. A slot is written only when its last span has been acknowledged, and the latest Ack of spans does not
keep it. The client reads slots in place, so breaking this rule would change samples under it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, TypeVar

from riffle import RecipeError
from riffle.v1 import riffle_pb2 as pb
from riffle_server.service.requests import MAX_BATCH, MAX_WORKERS

T = TypeVar("T")
_MAX_REPLICAS = 1024
_MAX_WAITING = 2  # requests


class State(Enum):
    NEW = auto()
    OPENING = auto()
    OPEN = auto()
    STREAMING = auto()
    FETCHING = auto()


@dataclass(frozen=True, slots=True)
class Terms:
    """What the server offers with its Opened."""

    replica: int
    depth: int
    overlap: bool  # whether a span may be gathered while another is sent
    slots: Sequence[int]  # their offsets in shared memory
    fetchable: int  # a Fetch's indexes lie below this


@dataclass(frozen=True, slots=True)
class Gather:
    """Begin to gather the next span, into this slot if it fits."""

    slot: int | None


@dataclass(frozen=True, slots=True)
class Send(Generic[T]):
    """Send this span whole, before asking for the next event."""

    span: T


class Need(Enum):
    REQUEST = auto()  # nothing happens until `receive`
    SPAN = auto()  # wait for the span that is being gathered, and pass it to `gathered`


class ReadProtocol(Generic[T]):
    """`T` is a gathered span, which only passes through."""

    def __init__(self) -> None:
        self.state = State.NEW
        self._terms = Terms(0, 0, False, (), 0)
        self._start = pb.Start()
        self._waiting: deque[pb.Request] = deque()
        self._slots: deque[int | None] = deque()  # of the spans that hold credit, oldest first
        self._sent = 0  # of those spans
        self._kept: frozenset[int] = frozenset()
        self._unsent: Send[T] | None = None
        self._is_gathering = self._has_gathered = False

    @property
    def is_paused(self) -> bool:
        """Whether to stop reading requests for now, so that they cannot pile up."""
        return len(self._waiting) >= _MAX_WAITING

    def receive(self, request: pb.Request) -> int:
        """Gives the number of spans that the request acknowledges."""
        is_first = self.state is State.NEW and not self._waiting
        if is_first or not request.HasField("ack"):
            self._waiting.append(request)
            return 0
        spans = min(request.ack.spans, self._sent)
        if spans:
            self._sent, self._kept = self._sent - spans, frozenset(request.ack.kept)
        for _ in range(spans):
            self._slots.popleft()
        return spans

    def opened(self, terms: Terms) -> None:
        assert self.state is State.OPENING
        self.state, self._terms = State.OPEN, terms

    def gathered(self, span: T) -> None:
        assert self._is_gathering and not self._unsent
        self._is_gathering, self._has_gathered, self._unsent = False, True, Send(span)

    def next_event(self) -> pb.Open | pb.Start | pb.Fetch | Gather | Send[T] | Need:
        """Raises RecipeError if the client has broken a rule."""
        if self._waiting and self.state is not State.OPENING:
            return self._accept(self._waiting.popleft())
        if self._may_gather():
            slots = self._terms.slots if self._start.shared_memory else ()
            slot = next((each for each in slots if each not in self._kept and each not in self._slots), None)
            self._slots.append(slot)
            self._is_gathering = True
            return Gather(slot)
        if send := self._unsent:
            self._unsent, self._sent = None, self._sent + 1
            return send
        return Need.SPAN if self._is_gathering else Need.REQUEST

    def _may_gather(self) -> bool:
        if self.state is not State.STREAMING or self._is_gathering or (self._unsent and not self._terms.overlap):
            return False
        return len(self._slots) < self._terms.depth and not (self._start.once and self._has_gathered)

    def _accept(self, request: pb.Request) -> pb.Open | pb.Start | pb.Fetch:
        match self.state, request.WhichOneof("kind"):
            case State.NEW, "open":
                self.state = State.OPENING
                return request.open
            case State.NEW, _:
                raise RecipeError("a Read call must begin with an Open.")
            case State.OPEN, "start":
                start, replicas = request.start, request.start.replicas
                is_named = not replicas or self._terms.replica in replicas
                if start.skip >= MAX_WORKERS or len(replicas) > _MAX_REPLICAS or not is_named:
                    raise RecipeError("Start names replicas without this one, or skips too many steps.")
                self.state, self._start = State.STREAMING, start
                return start
            case State.OPEN | State.FETCHING, "fetch":
                indexes = request.fetch.indexes
                if 0 < len(indexes) <= MAX_BATCH and max(indexes) < self._terms.fetchable:
                    self.state = State.FETCHING
                    return request.fetch
        raise RecipeError("after Opened comes one Start, or Fetches of indexes within the epoch.")
