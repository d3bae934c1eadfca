"""Gives a loader what Accelerate's own prepared loaders have, but for dividing and reading ahead."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from accelerate import Accelerator
from accelerate.state import GradientState
from accelerate.utils import send_to_device

from riffle._batch import Batch
from riffle._errors import RecipeError
from riffle._stream import Stream
from riffle.torch import DataLoader, IterableDataset
from riffle.v1 import riffle_pb2 as pb


def prepare(accelerator: Accelerator, loader: DataLoader | IterableDataset | Stream) -> PreparedLoader:
    """Takes the place of `accelerator.prepare(loader)`.

    The result yields tensors on the accelerator's device, and `save_state` and `load_state` keep its place.
    """
    if isinstance(loader, Stream):
        loader = DataLoader(loader)
    elif isinstance(loader, IterableDataset):
        loader = DataLoader(loader.stream, loader.transform)
    elif not isinstance(loader, DataLoader):
        raise RecipeError(f"prepare was given a {type(loader).__name__}. Pass a riffle.torch.DataLoader or a Stream.")
    layout, request = accelerator.parallelism_config, loader.stream._request
    check_rank(loader.stream, accelerator, layout.tp_size * layout.cp_size if layout else 1)
    if not request.evaluation:
        accelerator.register_for_checkpointing(loader)
    elif request.world_size > 1 and request.last != pb.LAST_PAD:
        raise RecipeError(
            'Accelerate can only gather batches of one size. Give the evaluation stream last="pad", and '
            "gather_for_metrics will leave the fillers out."
        )
    # An evaluation that takes one source at a time has fillers at the end of each.
    device = accelerator.device if accelerator.device_placement else None
    return PreparedLoader(loader, device, trims_every_step=request.evaluation and request.single_source)


def check_rank(stream: Stream, accelerator: Accelerator, processes_per_rank: int) -> None:
    """Neighbouring processes that share one copy of the model are one data-parallel rank."""
    rank, size = accelerator.process_index // processes_per_rank, accelerator.num_processes // processes_per_rank
    if (stream._request.rank, stream._request.world_size) != (rank, size):
        raise RecipeError(
            f"the stream is rank {stream._request.rank} of {stream._request.world_size}, but this process trains as "
            f"rank {rank} of {size}, so samples would be lost or repeated. Open it with rank={rank}, "
            f"world_size={size}, or check how the processes were launched."
        )


class PreparedLoader:
    """Has the attributes of its loader too."""

    def __init__(self, loader: DataLoader, device: Any, trims_every_step: bool = False) -> None:
        self._loader, self._device, self._trims_every_step = loader, device, trims_every_step
        # Accelerate reads these two. At the end, `accumulate` steps and `gather_for_metrics` keeps `remainder` samples.
        self.end_of_dataloader, self.remainder = False, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        stream, gradients = self._loader.stream, GradientState()
        items = self._loader._loop()
        epochs_ended, position = stream._epochs_ended, stream.position
        self.end_of_dataloader = False
        gradients._add_dataloader(self)
        try:
            for item in items:
                self.remainder = self._loader._extent.end - position
                self.end_of_dataloader = stream._epochs_ended != epochs_ended or self._trims_every_step
                tensors = item.torch() if isinstance(item, Batch) else item
                yield tensors if self._device is None else send_to_device(tensors, self._device)
                position = stream.position
        finally:
            gradients._remove_dataloader(self)
