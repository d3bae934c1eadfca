"""A loader for trainers that count out their own epochs.

Trainer and Lightning measure an epoch once, and take that many batches each time round. A stream's epochs may differ in
length, and a run may resume at another batch size. So this one never runs dry: wherever the trainer draws the line, the
next batch is the stream's next.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from riffle._adapters.fillers import WithoutFillers
from riffle._stream.stream import cursor_of
from riffle.torch import DataLoader


class ContinuousLoader:
    def __init__(self, loader: DataLoader) -> None:
        assert isinstance(loader.dataset.transform, WithoutFillers)
        self.loader, self.fillers = loader, loader.dataset.transform
        self.epoch_steps = cursor_of(loader.stream).epoch_steps  # 0 if it is endless

    def __len__(self) -> int:
        if not self.epoch_steps:
            raise TypeError("a stream with `epoch: endless` has no length")
        return self.epoch_steps

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield from self.one_epoch()

    def one_epoch(self) -> Iterator[Any]:
        return map(self.fillers.or_stand_in, self.loader._loop(), itertools.repeat(self.loader.stream))

    def state(self) -> dict[str, Any]:
        stream = self.loader.stream
        return stream.state_dict() | {"epoch_steps": self.epoch_steps, "global_batch": cursor_of(stream).global_batch}

    def resume(self, state: Mapping[str, Any]) -> None:
        """The trainer's epochs keep their length, so that gradients are accumulated over the same batches."""
        stream = self.loader.stream
        if state.get("checkpoint") != stream.checkpoint():
            stream.load_state_dict(state)
        cursor = cursor_of(stream)
        saved_steps = state.get("epoch_steps") if state.get("global_batch") == cursor.global_batch else None
        self.epoch_steps = saved_steps if saved_steps and cursor.epoch_steps else cursor.epoch_steps
