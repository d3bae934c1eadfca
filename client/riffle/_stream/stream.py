"""The stream: batches for one rank, and the place from which they go on.

The place moves when the loop receives a batch, and at no other time. Calls to the server come and go; each new one
starts from that place.
"""

from __future__ import annotations

import logging
import sys
import time
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from riffle._batch.batch import Batch, Labels
from riffle._batch.span import steps_of
from riffle._stream import arguments as _arguments
from riffle._stream import callers as _callers
from riffle._stream import commits as _commits
from riffle._stream.source_info import SourceInfo, describe_sources
from riffle._transport.call import Received
from riffle._transport.connection import Connection, again
from riffle._transport.server import PRIVATE, Server, server_for
from riffle._wire import checkpoint as _checkpoint
from riffle._wire.errors import CheckpointError, RecipeError, RiffleError
from riffle._wire.recipe import RecipeArgument, recipe_reference
from riffle.v1 import riffle_pb2 as pb
from riffle.v1.checkpoint_pb2 import Checkpoint

log = logging.getLogger("riffle")

_NOT_INDEXED = (
    "a stream has no indexes. In place of PyTorch's DataLoader use riffle.torch.DataLoader, and in place of "
    "transformers.Trainer use riffle.hf.Trainer. For one step, call batch_at; for single samples, use riffle.Dataset."
)


class Stream:
    """Batches of a recipe for one rank. One `for` loop runs to the end of the current epoch.

    docs/python.md describes the arguments. A stream is for one thread at a time.
    """

    __module__ = "riffle"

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
        request = _arguments.basic_request(recipe_reference(recipe, server.address == PRIVATE), split, seed, evaluation)
        _arguments.set_steps(request, batch_size, last, single_source)
        _arguments.set_rank(request, rank, world_size)
        request.job = "" if job is None else _arguments.text("job", job)
        if server.address == PRIVATE and _arguments.spans_machines(request.world_size) and request.rank == 0:
            log.warning(
                "This job spans machines, and each machine's private server reads all the data. "
                "Run `riffle serve` once, and set RIFFLE_SERVER."
            )
        self._set_up(server, request, has_answered=False)
        try:
            self._open_at(None if resume is None else _checkpoint.decode(resume))
        except BaseException:
            self._finalizer()
            raise

    def _set_up(self, server: Server, request: pb.Open, has_answered: bool) -> None:
        self._request, self._stride = request, request.workers or 1
        self._connection = Connection(server, has_answered)
        self._finalizer = weakref.finalize(self, self._connection.close)
        self._ready: deque[Batch] = deque()  # received, but not yet given to the loop
        self._ready_span = pb.Span()
        self._reading = False  # the connection's calls were started from the place, and `_ready` continues it
        self._is_open_here = False  # they were opened at the place, and can be started
        self._skip = request.worker  # steps of other workers between the place and this one's next
        self._moves = self._epochs_ended = 0  # so that loops and loaders can tell that either has happened
        self._rewinds = False  # an evaluation that has begun starts again in the next loop
        self._loop_step = [0]  # the calls' own threads report it
        self._epoch_steps = 0
        self._warned: set[str] = set()

    @property
    def step(self) -> int:
        """The number of the next step."""
        return self._place[1]

    @property
    def position(self) -> int:
        """The next step's first position in the global order."""
        return self._place[2]

    @property
    def epoch(self) -> int:
        return self._place[0].epoch

    @property
    def sources(self) -> list[SourceInfo]:
        """Each source's name, size and present share."""
        return describe_sources(self._opened, self._place[0])

    def __len__(self) -> int:
        """The steps in the whole current epoch."""
        if not self._epoch_steps:
            is_for_indexes = _callers.module_of(sys._getframe(1)) == "torch.utils.data.sampler"
            raise TypeError(_NOT_INDEXED if is_for_indexes else "a stream with `epoch: endless` has no length")
        return self._epoch_steps

    def __getitem__(self, index: object) -> NoReturn:
        """PyTorch's DataLoader indexes whatever is not its own IterableDataset."""
        raise TypeError(_NOT_INDEXED)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        rank = f"rank {self._request.rank} of {self._request.world_size}"
        return f"<riffle.Stream {self._opened.job!r}, {rank}, at step {self.step} in epoch {self.epoch}>"

    def __iter__(self) -> Iterator[Batch]:
        _callers.check_bare(sys._getframe(1))
        data = sys.modules.get("torch.utils.data")
        if data is not None and data.get_worker_info() is not None and not self._request.workers:
            raise RiffleError(
                "every DataLoader worker would yield the same batches from this stream. Use riffle.torch.DataLoader, "
                "or iterate over stream.for_worker(info.id, info.num_workers)."
            )
        self._begin_loop()
        return self._to_end_of_epoch(self._epochs_ended)

    def checkpoint(self) -> str:
        """Resumes after the last batch that the loop received."""
        return _checkpoint.encode(_checkpoint.at_step(*self._place))

    def restore(self, checkpoint: str) -> None:
        self._check_usable()
        self._open_at(_checkpoint.decode(checkpoint))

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
        self._check_usable()
        self._move(self._seek_request(step), new_base=False)

    def batch_at(self, step: int) -> Batch:
        """This rank's batch of any step. The stream stays where it is."""
        self._check_usable()
        request = self._seek_request(step)
        request.worker = request.workers = 0
        connection = self._connection.twin()
        try:
            while True:
                opened = connection.open(request)
                connection.start(0, once=True)
                if parts := connection.receive():
                    return self._batches(parts, opened.checkpoint)[0]
        finally:
            connection.close()

    def reweight(self, weights: Mapping[str, float]) -> None:
        """Changes the weights from the next step on. Every rank must call it after the same step."""
        self._check_usable()
        if self._request.workers > 1:
            raise RiffleError("a worker's stream has only some of the steps. Reweight the stream that it came from.")
        if not isinstance(weights, Mapping) or not weights:
            raise RecipeError(f"reweight was given {weights!r}. Give a dict of weights by the names of sources.")
        request, epoch = self._request_from_here(), self.epoch
        for name, weight in weights.items():
            plain = weight.item() if hasattr(weight, "item") else weight  # NumPy's and PyTorch's numbers
            request.reweight.by_name[_arguments.text("a key of reweight", name)] = str(plain)
        self._move(request)
        self._epochs_ended += self.epoch != epoch  # the last sources that had samples left may be at 0 now

    def for_worker(self, index: int, count: int) -> Stream:
        """A stream of its own that yields every `count`-th step from here on, starting with number `index`."""
        if self._request.workers > 1:
            raise RiffleError("this stream is one worker's already. Call for_worker on the stream that it came from.")
        state = self.__getstate__()
        request = pb.Open.FromString(state["request"])
        request.workers = _arguments.whole_number("count", count, 1)
        request.worker = _arguments.whole_number("index", index, 0, count - 1)
        worker = Stream.__new__(Stream)
        worker.__setstate__(state | {"request": request.SerializeToString(), "skip": request.worker})
        return worker

    def commit(self, label: str) -> None:
        """Stores the checkpoint durably at the server, under the job's name and `label`."""
        self._check_usable()
        _commits.commit(
            self._connection, self._request, _arguments.text("label", label), _checkpoint.at_step(*self._place)
        )

    def commits(self) -> dict[str, str]:
        """The job's checkpoints by label, oldest first."""
        self._check_usable()
        return _commits.commits(self._connection, self._request)

    def close(self) -> None:
        if self._finalizer.detach():
            self._connection.send(ack=pb.Ack(step=self.step))
            self._ready.clear()
            self._connection.close(politely=True)

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on from the same place, with calls of its own."""
        messages = {
            "request": self._request,
            "opened": self._opened,
            "base": self._base,
            "place": _checkpoint.at_step(*self._place),
        }
        plain = {
            "server": self._connection.server,
            "skip": self._skip,
            "epoch_steps": self._epoch_steps,
            "rewinds": self._rewinds,
        }
        return plain | {name: message.SerializeToString() for name, message in messages.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set_up(state["server"], pb.Open.FromString(state["request"]), has_answered=True)
        self._opened = pb.Opened.FromString(state["opened"])
        self._labels = _labels_of(self._opened)
        self._base = Checkpoint.FromString(state["base"])
        self._stand_at(Checkpoint.FromString(state["place"]), state["epoch_steps"])
        self._skip, self._rewinds = state["skip"], state["rewinds"]

    def _begin_loop(self) -> None:
        self._check_usable()
        if self._rewinds and self.step:
            self.seek(0)
        self._rewinds = self._request.evaluation

    def _progress(self) -> tuple[bytes, int]:
        """In a worker: what its parent needs to stand after the batch that was just taken."""
        return _checkpoint.at_step(*self._place).SerializeToString(), self._epoch_steps

    def _catch_up(self, progress: tuple[bytes, int]) -> bool:
        """Moves on by a batch that a worker took, and tells whether that ended the epoch."""
        if self._reading:
            self._ready.clear()
            self._reading = False
            self._connection.hang_up()
        self._stand_at(Checkpoint.FromString(progress[0]), progress[1])
        self._skip, self._is_open_here = self._request.worker, False
        ended = self.step == self._place[0].epoch_step
        self._epochs_ended += ended
        return ended

    def _to_end_of_epoch(self, epochs_ended: int) -> Iterator[Batch]:
        while self._epochs_ended == epochs_ended:
            if not self._ready:
                self._receive()
                continue
            # Python runs signal handlers only at calls and loops. With none from here to the yield, Ctrl-C cannot
            # come between counting a batch and handing it over.
            batch, span = self._ready[0], self._ready_span
            del self._ready[0]
            self._place, self._epoch_steps = batch._after, span.epoch_steps or self._epoch_steps
            self._skip = self._request.worker if span.ends_epoch else self._stride - 1
            self._epochs_ended += span.ends_epoch
            self._loop_step[0] = self._place[1]
            yield batch

    def _receive(self) -> None:
        self._check_usable()
        connection, began = self._connection, time.monotonic()
        if self._reading and connection.has_newcomer(self._request_from_here):
            connection.hang_up()
        if not connection.calls or not (self._reading or self._is_open_here):
            self._reading = False
            connection.open(self._request_from_here())
        # Both stay false until the span is in hand, so that an interrupt loses the calls and not the span.
        started, self._reading, self._is_open_here = self._reading, False, False
        try:
            if not started:
                connection.start(self._skip)
                self._loop_step = [self.step]
                for call in connection.calls:
                    call.loop_step = self._loop_step
            parts = connection.receive()
            if parts is None:
                return
            span = self._ready_span = parts[0].span
            self._ready.extend(self._batches(parts, self._place[0]))
            if not self._ready:  # the epoch ends with other workers' steps
                self._place = span.checkpoint, span.checkpoint.step, span.checkpoint.position
                self._epoch_steps, self._skip = span.epoch_steps, self._request.worker
                self._epochs_ended += 1
            for call in connection.calls:
                call.acknowledge(self.step, time.monotonic() - began)
            self._reading = True
        finally:
            if not self._reading:
                self._ready.clear()
                connection.hang_up()

    def _batches(self, parts: list[Received], template: Checkpoint) -> list[Batch]:
        span, stride, labels = parts[0].span, self._stride, self._labels
        first, epoch = span.first_step, span.epoch
        template = span.checkpoint if span.HasField("checkpoint") else template
        batches = [
            Batch(step, first + number * stride, epoch, (template, first + number * stride + 1, step.end), labels)
            for number, step in enumerate(steps_of(parts))
        ]
        if span.ends_epoch and batches:
            batches[-1]._after = template, template.step, template.position
        return batches

    def _open_at(self, checkpoint: Checkpoint | None) -> None:
        request = pb.Open()
        request.CopyFrom(self._request)
        if checkpoint is not None:
            request.checkpoint.CopyFrom(checkpoint)
        for warning in self._move(request).warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning("%s", warning)

    def _move(self, request: pb.Open, new_base: bool = True) -> pb.Opened:
        """If the server refuses, the stream goes on as before."""
        self._ready.clear()
        self._reading = self._is_open_here = False
        opened = self._connection.open(request)
        labels, checkpoint = _labels_of(opened), opened.checkpoint
        # No calls from here on, so that an interrupt finds the stream wholly moved or not at all.
        self._opened, self._labels, self._epoch_steps = opened, labels, opened.epoch_steps
        self._place = checkpoint, checkpoint.step, checkpoint.position
        if new_base:
            self._base = checkpoint  # the earliest place from which every step since can be worked out
        self._is_open_here, self._rewinds, self._skip = True, False, self._request.worker
        self._moves += 1
        return opened

    def _stand_at(self, checkpoint: Checkpoint, epoch_steps: int) -> None:
        self._place, self._epoch_steps = (checkpoint, checkpoint.step, checkpoint.position), epoch_steps

    def _request_from_here(self) -> pb.Open:
        return again(self._request, _checkpoint.at_step(*self._place), self._opened)

    def _seek_request(self, step: int) -> pb.Open:
        step = _arguments.whole_number("step", step, 0, 1 << 62)
        request = self._request_from_here() if step >= self.step else again(self._request, self._base, self._opened)
        request.seek_step = step
        return request

    def _check_usable(self) -> None:
        if not self._finalizer.alive:
            raise RiffleError("the stream is closed. Open another with resume=stream.checkpoint().")


def _labels_of(opened: pb.Opened) -> Labels:
    return Labels(tuple(source.name for source in opened.sources), opened.seed_key)
