"""The stream: batches for one rank. It makes the calls to the server, and its cursor keeps track of them."""

from __future__ import annotations

import logging
import sys
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from riffle._batch.batch import Batch, Provenance
from riffle._batch.span import steps_of
from riffle._stream import arguments, commits, ranks
from riffle._stream.cursor import OPENED, READING, WAITING, Cursor, Place
from riffle._stream.reweighting import Reweighting
from riffle._stream.source_info import SourceInfo, describe_sources
from riffle._transport.call import Received
from riffle._transport.connection import Connection, again
from riffle._transport.server import PRIVATE, Server, server_for
from riffle._wire.checkpoint import decode, encode
from riffle._wire.errors import CheckpointError, RecipeError, RiffleError
from riffle._wire.recipe import RecipeArgument, recipe_reference
from riffle.v1 import riffle_pb2 as pb
from riffle.v1.checkpoint_pb2 import Checkpoint

log = logging.getLogger("riffle")

_NOT_A_DATASET = (
    "In place of PyTorch's DataLoader use riffle.torch.DataLoader, and in place of transformers.Trainer use "
    "riffle.hf.Trainer. For one step, call batch_at; for single samples, use riffle.Dataset."
)


class Stream:
    """Batches of a recipe for one rank. One `for` loop runs to the end of the current epoch.

    docs/python.md describes the arguments. A stream is for one thread at a time.
    """

    def __init__(
        self,
        recipe: RecipeArgument,
        batch_size: int | Mapping[str, int],
        *,
        server: Server | str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        split: str = "train",
        seed: int | None = None,
        resume: str | None = None,
        job: str | None = None,
        last: str = "short",
        evaluation: bool = False,
        single_source: bool = False,
    ) -> None:
        server = server_for(server)
        request = arguments.basic_request(recipe_reference(recipe, server.address == PRIVATE), split, seed, evaluation)
        arguments.set_steps(request, batch_size, last, single_source)
        is_rank_assumed = ranks.set_rank(request, rank, world_size)
        request.job = "" if job is None else arguments.text("job", job)
        if server.address == PRIVATE:
            ranks.warn_of_private_servers(request)
        self._set_up(server, has_answered=False)
        try:
            opened = self._connection.open(_starting_at(request, None if resume is None else decode(resume)))
            self._cursor: Cursor[Batch] = Cursor(request, opened)
            self._cursor.attach()
            self._log_warnings()
            self._check_ranks = ranks.GroupCheck(request, opened, is_rank_assumed).run
            self._check_ranks()
        except BaseException:
            self._finalizer()
            raise

    def _set_up(self, server: Server, has_answered: bool) -> None:
        self._connection = Connection(server, has_answered)
        self._finalizer = weakref.finalize(self, self._connection.close)
        self._loop_step = [0]  # the calls' own threads report it
        self._warned: set[str] = set()
        self._reweighting = Reweighting()

    @property
    def step(self) -> int:
        """The number of the next step."""
        return self._cursor.place.step

    @property
    def position(self) -> int:
        """The next step's first position in the global order."""
        return self._cursor.place.position

    @property
    def epoch(self) -> int:
        return self._cursor.place.template.epoch

    @property
    def sources(self) -> list[SourceInfo]:
        """Each source's name, size and present share."""
        return describe_sources(self._cursor.opened, self._cursor.place.template)

    def __len__(self) -> int:
        """The steps in the whole current epoch."""
        if not self._cursor.epoch_steps:
            raise TypeError(f"a stream with `epoch: endless` has no length. {_NOT_A_DATASET}")  # samplers ask for it
        return self._cursor.epoch_steps

    def __getitem__(self, index: object) -> NoReturn:
        """PyTorch's DataLoader indexes whatever is not its own IterableDataset."""
        raise TypeError(f"a stream has no indexes. {_NOT_A_DATASET}")

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        rank = f"rank {self._cursor.request.rank} of {self._cursor.request.world_size}"
        return f"<riffle.Stream {self._cursor.opened.job!r}, {rank}, at step {self.step} in epoch {self.epoch}>"

    def __iter__(self) -> Iterator[Batch]:
        data = sys.modules.get("torch.utils.data")
        if data is not None and data.get_worker_info() is not None and not self._cursor.request.workers:
            raise RiffleError(
                "every DataLoader worker would yield the same batches from this stream. Use riffle.torch.DataLoader, "
                "or iterate over stream.for_worker(info.id, info.num_workers)."
            )
        begin_loop(self)
        return _Loop(self)

    def checkpoint(self) -> str:
        """Resumes after the last batch that the loop received."""
        return encode(self._cursor.place.checkpoint())

    def restore(self, checkpoint: str) -> None:
        self._cursor.check_open()
        self._cursor.jump(self._open(_starting_at(self._cursor.request, decode(checkpoint))), new_base=True)
        self._log_warnings()

    def state_dict(self) -> dict[str, str]:
        return {"checkpoint": self.checkpoint()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """An empty state, which frameworks pass when nothing was saved, changes nothing."""
        if not isinstance(state_dict, Mapping) or (state_dict and "checkpoint" not in state_dict):
            raise CheckpointError('the state has no "checkpoint". Pass what `state_dict()` returned.')
        if state_dict:
            self.restore(state_dict["checkpoint"])

    def seek(self, step: int) -> None:
        """Makes `step` the next step."""
        self._cursor.check_open()
        self._cursor.jump(self._open(self._seek_request(step)), new_base=False)

    def batch_at(self, step: int) -> Batch:
        """This rank's batch of any step. The stream stays where it is."""
        self._cursor.check_open()
        request = self._seek_request(step)
        request.worker = request.workers = 0
        connection = self._connection.twin()
        try:
            while True:
                opened = connection.open(request)
                connection.start(0, once=True)
                if parts := connection.receive():
                    return _batches(parts, Cursor(request, opened))[0][0]
        finally:
            connection.close()

    def reweight(self, weights: Mapping[str, float]) -> None:
        """Changes the weights from the next step on. Every rank must call it after the same step."""
        self._cursor.check_open()
        if self._cursor.request.workers > 1:
            raise RiffleError("a worker's stream has only some of the steps. Reweight the stream that it came from.")
        if not isinstance(weights, Mapping) or not weights:
            raise RecipeError(f"reweight was given {weights!r}. Give a dict of weights by the names of sources.")
        request = self._request_from_here()
        for name, weight in weights.items():
            plain = weight.item() if hasattr(weight, "item") else weight  # NumPy's and PyTorch's numbers
            request.reweight.by_name[arguments.text("a key of reweight", name)] = str(plain)
        opened = self._open(request)
        ends_epoch = opened.checkpoint.epoch != self.epoch  # the last sources that had samples left may be at 0 now
        self._cursor.jump(opened, new_base=True, ends_epoch=ends_epoch)
        self._reweighting = self._reweighting.again_at(self.step)

    def for_worker(self, index: int, count: int) -> Stream:
        """A stream of its own that yields every `count`-th step from here on, starting with number `index`."""
        if self._cursor.request.workers > 1:
            raise RiffleError("this stream is one worker's already. Call for_worker on the stream that it came from.")
        self._check_ranks()
        state = self.__getstate__()
        request = pb.Open.FromString(state["request"])
        request.workers = arguments.whole_number("count", count, 1)
        request.worker = arguments.whole_number("index", index, 0, count - 1)
        worker = Stream.__new__(Stream)
        worker.__setstate__(state | {"request": request.SerializeToString(), "skip": request.worker})
        return worker

    def commit(self, label: str) -> None:
        """Stores the checkpoint durably at the server, under the job's name and `label`."""
        self._cursor.check_open()
        checkpoint = self._cursor.place.checkpoint()
        commits.commit(self._connection, self._cursor.request, arguments.text("label", label), checkpoint)

    def commits(self) -> dict[str, str]:
        """The job's checkpoints by label, oldest first."""
        self._cursor.check_open()
        return commits.commits(self._connection, self._cursor.request)

    def close(self) -> None:
        if self._finalizer.detach():
            self._cursor.close()
            self._connection.send(ack=pb.Ack(step=self.step))
            self._connection.close(politely=True)

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on from the same place, with calls of its own."""
        cursor, place = self._cursor, self._cursor.place
        messages = {
            "request": cursor.request,
            "opened": cursor.opened,
            "base": cursor.base,
            "place": place.checkpoint(),
        }
        return {name: message.SerializeToString() for name, message in messages.items()} | {
            "server": self._connection.server,
            "skip": place.skip,
            "epoch_steps": place.epoch_steps,
            "rewinds": cursor.rewinds,
            "counts": (place.epochs_ended, cursor.jumps),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set_up(state["server"], has_answered=True)
        self._check_ranks = lambda: None  # a copy leaves that to its original
        cursor = self._cursor = Cursor(pb.Open.FromString(state["request"]), pb.Opened.FromString(state["opened"]))
        cursor.base, cursor.rewinds = Checkpoint.FromString(state["base"]), state["rewinds"]
        epochs_ended, cursor.jumps = state.get("counts", (0, 0))  # version 1.0 did not pickle them
        at = Checkpoint.FromString(state["place"])
        cursor.detach(Place(at, at.step, at.position, state["epoch_steps"], state["skip"], epochs_ended))

    def _receive(self) -> None:
        """Buffers the next span, unless the calls are lost first."""
        cursor, connection, began = self._cursor, self._connection, time.monotonic()
        cursor.check_open()
        if cursor.state is READING and connection.has_newcomer(self._request_from_here):
            connection.hang_up()
        if self._reweighting.has_stopped(self.step):
            self._reweighting = self._reweighting._replace(interval=0)
            connection.hang_up()
        if not connection.calls or cursor.state not in (OPENED, READING):
            self._open(self._request_from_here())
            cursor.attach()
        is_started = cursor.state is READING
        try:
            cursor.wait()
            if not is_started:
                connection.start(cursor.place.skip, most_steps=self._reweighting.span_steps)
                self._loop_step = [self.step]
                for call in connection.calls:
                    call.loop_step = self._loop_step
            if parts := connection.receive():
                steps = _batches(parts, cursor)
                for call in connection.calls:
                    call.acknowledge(self.step, time.monotonic() - began)
                cursor.receive(parts[0].span, steps)
        finally:
            if cursor.state is WAITING:
                cursor.detach()
                connection.hang_up()

    def _open(self, request: pb.Open) -> pb.Opened:
        """If the server refuses, the stream goes on from its place."""
        self._cursor.detach()
        return self._connection.open(request)

    def _log_warnings(self) -> None:
        for warning in self._cursor.opened.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning("%s", warning)

    def _request_from_here(self) -> pb.Open:
        return again(self._cursor.request, self._cursor.place.checkpoint(), self._cursor.opened)

    def _seek_request(self, step: int) -> pb.Open:
        cursor, step = self._cursor, arguments.whole_number("step", step, 0, 1 << 62)
        request = again(cursor.request, cursor.place.checkpoint() if step >= self.step else cursor.base, cursor.opened)
        request.seek_step = step
        return request


class _Loop(Iterator[Batch]):
    """Runs to the end of the epoch. A generator would end at an error, and a loop that caught it would stop short."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._epochs_ended = stream, stream._cursor.epochs_ended

    def __next__(self) -> Batch:
        stream, cursor = self._stream, self._stream._cursor
        while cursor.place.epochs_ended == self._epochs_ended:
            if cursor.buffered:
                batch = cursor.take()
                stream._loop_step[0] = cursor.place.step
                return batch
            stream._receive()
        raise StopIteration


# What adapters may do with a stream besides its public methods. These are functions, so that Stream gains no names.


def cursor_of(stream: Stream) -> Cursor[Batch]:
    return stream._cursor


def begin_loop(stream: Stream) -> None:
    """Every loop starts with this, whether the stream or its copies in workers will do the reading."""
    cursor = stream._cursor
    cursor.check_open()
    stream._check_ranks()
    if cursor.rewinds and stream.step:
        stream.seek(0)
    cursor.rewinds = cursor.request.evaluation


def go_to(stream: Stream, place: Place) -> None:
    """Moves the stream, without asking the server, to a place at which it or a copy of it has stood."""
    was_reading = stream._cursor.state is READING
    stream._cursor.detach(place)
    if was_reading:  # or the server would keep spans ready for it
        stream._connection.hang_up()


def _starting_at(request: pb.Open, checkpoint: Checkpoint | None) -> pb.Open:
    result = pb.Open(checkpoint=checkpoint)
    result.MergeFrom(request)
    return result


def _batches(parts: list[Received], cursor: Cursor[Batch]) -> list[tuple[Batch, Place]]:
    """The batches of the cursor's next span, and the place after each."""
    span, stride = parts[0].span, cursor.request.workers or 1
    first, epoch = span.first_step, span.epoch
    provenance = Provenance(cursor.source_names, cursor.opened.seed_key)
    return [
        (Batch(step, first + number * stride, epoch, place[:3], provenance), place)
        for number, (step, place) in enumerate(zip(steps_of(parts), cursor.places_after(span), strict=True))
    ]
