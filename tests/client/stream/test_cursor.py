"""The cursor under random moves, against a list of all steps. Messages are made here, so there is no socket."""

import itertools
import random

import pytest

from riffle import RiffleError
from riffle._stream.cursor import CLOSED, DETACHED, MOVES, OPENED, READING, WAITING, Cursor, State
from riffle.v1 import riffle_pb2 as pb
from riffle.v1.checkpoint_pb2 import Checkpoint

BATCH = 4


class Run:
    """Epochs of uneven lengths, as a server would tell of them to one worker. A batch is its step's number."""

    def __init__(self, rng):
        self.rng = rng
        self.lengths = [rng.randint(1, 9) for _ in range(700)]
        self.firsts = [0, *itertools.accumulate(self.lengths)]
        self.epochs = [epoch for epoch, length in enumerate(self.lengths) for _ in range(length)]
        self.workers = rng.randint(1, 4)
        self.worker = rng.randrange(self.workers)
        self.request = pb.Open(batch_size=BATCH, world_size=1, worker=self.worker, workers=self.workers)

    def checkpoint(self, step):
        epoch = self.epochs[step]
        return Checkpoint(step=step, position=step * BATCH, epoch=epoch, epoch_step=self.firsts[epoch])

    def opened(self, step):
        return pb.Opened(checkpoint=self.checkpoint(step), epoch_steps=self.lengths[self.epochs[step]])

    def own_steps(self, start):
        """The reference: the steps that this worker owes a loop from `start` on."""
        for first, end in itertools.pairwise([start, *(first for first in self.firsts if first > start)]):
            yield from range(first, end)[self.worker :: self.workers]

    def spans(self, start, skip):
        """What a call sends that was opened at `start`."""
        for end in (first for first in self.firsts if first > start):
            steps, has_ended = list(range(start + skip, end, self.workers)), False
            while not has_ended:
                count = max(1, min(self.rng.randint(1, 3), len(steps) - 1))  # an epoch's last step comes alone
                taken, steps = steps[:count], steps[count:]
                span = pb.Span(first_step=min(taken, default=0), ends=[(step + 1) * BATCH for step in taken])
                if has_ended := not taken or taken[-1] == end - 1:
                    span.checkpoint.CopyFrom(self.checkpoint(end))
                    span.ends_epoch, span.epoch_steps = True, self.lengths[self.epochs[end]]
                yield span, taken
            start, skip = end, self.worker


@pytest.mark.parametrize("seed", range(40))
def test_lost_calls_jumps_and_steps_back_neither_repeat_nor_skip_a_batch(seed):
    rng = random.Random(seed)
    run = Run(rng)
    cursor = Cursor(run.request, run.opened(0))
    owed, step, ended, taken = run.own_steps(0), 0, 0, 0
    for _ in range(400):
        chance, before = rng.random(), cursor.place
        if chance < 0.1:
            cursor.detach()
        elif chance < 0.13:
            step = rng.randrange(100)
            cursor.detach()
            cursor.jump(run.opened(step), new_base=False)
            owed, before = run.own_steps(step), cursor.place
        elif cursor.state is DETACHED:
            cursor.attach()
        elif cursor.state is OPENED:
            call = run.spans(cursor.place.step, cursor.place.skip)
            cursor.wait()
        elif cursor.state is WAITING:
            span, batches = next(call)
            cursor.receive(span, list(zip(batches, cursor.places_after(span), strict=True)))
            step = step if batches else run.firsts[run.epochs[step] + 1]
        elif not cursor.buffered:
            cursor.wait()
        elif chance < 0.2:  # the loop never got this one
            cursor.take()
            cursor.detach(before)
        else:
            step, taken = cursor.take() + 1, taken + 1
            assert step - 1 == next(owed)
        ended += run.epochs[step] - before.template.epoch
        assert cursor.place.checkpoint() == run.checkpoint(step)
        assert (cursor.epoch_steps, cursor.epochs_ended) == (run.lengths[run.epochs[step]], ended)
        assert cursor.base == run.checkpoint(0)
    assert taken > 10


def make(cursor, move, run):
    span, batches = next(run.spans(0, 0))
    match move:
        case "jump":
            cursor.jump(run.opened(5), new_base=True)
        case "receive":
            cursor.receive(span, list(zip(batches, cursor.places_after(span), strict=True)))
        case _:
            getattr(cursor, move)()


@pytest.mark.parametrize(("state", "move"), list(itertools.product(State, MOVES)))
def test_a_move_leads_where_the_table_says_or_is_refused_and_changes_nothing(state, move):
    run = Run(random.Random(0))
    cursor = Cursor(run.request, run.opened(0))
    way = ["attach", "wait", "receive"]
    for each in {DETACHED: [], OPENED: way[:1], WAITING: way[:2], READING: way, CLOSED: [*way, "close"]}[state]:
        make(cursor, each, run)
    while move == "wait" and cursor.buffered:
        cursor.take()
    before = vars(cursor).copy()
    if state in MOVES[move]:
        make(cursor, move, run)
        assert cursor.state is MOVES[move][state]
        assert cursor.state is READING or not cursor.buffered
    else:
        with pytest.raises(RiffleError, match="is closed" if state is CLOSED else f"cannot {move}"):
            make(cursor, move, run)
        assert vars(cursor) == before
