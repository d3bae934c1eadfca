"""Where a stream stands, and whether its calls to the server go on from there. No I/O happens here.

The place moves when the loop takes a batch or the program asks for another place, and at no other time. Calls come and
go, and each new one starts from the place. So dropping the calls, with the batches that they brought, is always safe.

Python runs signal handlers only at calls and loops. Each move makes all its changes after its last call, so Ctrl-C
finds it either done or not begun.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from enum import Enum
from typing import Generic, NamedTuple, TypeVar

from riffle._wire.checkpoint import at_step
from riffle._wire.errors import RiffleError
from riffle.v1 import riffle_pb2 as pb
from riffle.v1.checkpoint_pb2 import Checkpoint

B = TypeVar("B")  # a batch


class State(Enum):
    DETACHED = "no calls go on from the place"
    OPENED = "the calls were opened at the place, and can be started"
    WAITING = "a span is on its way, and the calls are of no use unless it is received"
    READING = "the buffered batches go on from the place, and the calls from the last of those"
    CLOSED = "only the place is left"


DETACHED, OPENED, WAITING, READING, CLOSED = State

# For each move, the states that allow it and where it leads from them.
MOVES = {
    "attach": {DETACHED: OPENED},
    "jump": {DETACHED: OPENED},
    "wait": {OPENED: WAITING, READING: WAITING},
    "receive": {WAITING: READING},
    "take": {READING: READING},
    "detach": {DETACHED: DETACHED, OPENED: DETACHED, WAITING: DETACHED, READING: DETACHED, CLOSED: CLOSED},
    "close": {DETACHED: CLOSED, OPENED: CLOSED, WAITING: CLOSED, READING: CLOSED, CLOSED: CLOSED},
}


class Place(NamedTuple):
    """Between two steps."""

    template: Checkpoint  # right in all but step and position, so that many places can share it
    step: int  # the next one
    position: int
    epoch_steps: int  # in the whole epoch; 0 if it is endless
    skip: int  # other workers' steps before this stream's next
    epochs_ended: int  # while the stream was read, whatever it has sought: a loop is over when this changes

    def checkpoint(self) -> Checkpoint:
        return at_step(self.template, self.step, self.position)


class Cursor(Generic[B]):
    """Adapters read its attributes. Only its stream makes moves, since each goes with a change to the calls."""

    def __init__(self, request: pb.Open, opened: pb.Opened) -> None:
        self.request, self.opened = request, opened  # the stream's arguments, and the answer to its last jump
        self.source_names = _names(opened)
        self.state = DETACHED
        self.place = _place_at(opened.checkpoint, opened.epoch_steps, request.worker, 0)
        self.base = opened.checkpoint  # the earliest checkpoint from which every step since can be worked out
        self.jumps = 0
        self.rewinds = False  # an evaluation that has begun starts again in the next loop
        self.buffered: deque[tuple[B, Place]] = deque()  # batches that the loop has not taken, and the place after each

    @property
    def epoch_steps(self) -> int:
        return self.place.epoch_steps

    @property
    def epochs_ended(self) -> int:
        return self.place.epochs_ended

    @property
    def global_batch(self) -> int:
        """The samples in a step of all ranks. With a batch size for each source, in one step of each."""
        return self.request.world_size * (sum(self.request.batch_sizes.values()) or self.request.batch_size)

    def attach(self) -> None:
        """New calls were opened at the place."""
        self.state = self._after("attach")

    def jump(self, opened: pb.Opened, *, new_base: bool, ends_epoch: bool = False) -> None:
        """New calls were opened elsewhere."""
        place = _place_at(opened.checkpoint, opened.epoch_steps, self.request.worker, self.epochs_ended + ends_epoch)
        self.state, self.place, self.opened, self.source_names = self._after("jump"), place, opened, _names(opened)
        self.base = opened.checkpoint if new_base else self.base
        self.jumps, self.rewinds = self.jumps + 1, False

    def wait(self) -> None:
        """The next span is asked for."""
        assert not self.buffered, "the next span follows the last buffered batch, not the place"
        self.state = self._after("wait")

    def receive(self, span: pb.Span, steps: Sequence[tuple[B, Place]]) -> None:
        """`steps` pairs the span's batches with `places_after`. It is empty if other workers' steps end the epoch."""
        place = self.place if steps else self._end_of_epoch(span)
        self.state, self.buffered, self.place = self._after("receive"), deque(steps), place

    def take(self) -> B:
        """The caller must hand the batch to the loop without another call, or Ctrl-C could lose it."""
        self.state = self._after("take")
        batch, self.place = self.buffered[0]
        del self.buffered[0]
        return batch

    def detach(self, place: Place | None = None) -> None:
        """The calls are given up. `place` is one that this stream or a copy of it has stood at."""
        self.state, self.buffered, self.place = self._after("detach"), deque(), place or self.place

    def close(self) -> None:
        self.state, self.buffered = self._after("close"), deque()

    def check_open(self) -> None:
        if self.state is CLOSED:
            raise RiffleError("the stream is closed. Open another with resume=stream.checkpoint().")

    def places_after(self, span: pb.Span) -> list[Place]:
        """The place after each step of the next span."""
        template = span.checkpoint if span.HasField("checkpoint") else self.place.template
        stride, first = self.request.workers or 1, span.first_step
        rest = span.epoch_steps or self.epoch_steps, stride - 1, self.epochs_ended
        places = [Place(template, first + number * stride + 1, end, *rest) for number, end in enumerate(span.ends)]
        if span.ends_epoch and places:
            places[-1] = self._end_of_epoch(span)
        return places

    def _end_of_epoch(self, span: pb.Span) -> Place:
        return _place_at(span.checkpoint, span.epoch_steps, self.request.worker, self.epochs_ended + 1)

    def _after(self, move: str) -> State:
        if self.state not in MOVES[move]:
            self.check_open()
            raise RiffleError(f"a stream cannot {move} while {self.state.name}. Use it from one thread at a time.")
        return MOVES[move][self.state]


def _names(opened: pb.Opened) -> tuple[str, ...]:
    return tuple(source.name for source in opened.sources)


def _place_at(checkpoint: Checkpoint, epoch_steps: int, skip: int, epochs_ended: int) -> Place:
    return Place(checkpoint, checkpoint.step, checkpoint.position, epoch_steps, skip, epochs_ended)
