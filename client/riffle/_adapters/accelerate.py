"""Gives a loader what Accelerate's own prepared loaders have, but for dividing and reading ahead."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import GradientState
from accelerate.utils import gather_object, recursively_apply, send_to_device

from riffle._adapters.fillers import WithoutFillers
from riffle._batch.batch import Batch
from riffle._stream.stream import Stream, cursor_of
from riffle._wire.errors import RecipeError, RiffleError
from riffle.torch import DataLoader, IterableDataset

log = logging.getLogger("riffle")

_MICRO_BATCH = "train_micro_batch_size_per_gpu"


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
    refuse_sequence_parallelism(accelerator)
    check_rank(loader.stream, accelerator)
    prepared = PreparedLoader(loader, accelerator, accelerator.device if accelerator.device_placement else None)
    if not cursor_of(loader.stream).request.evaluation:
        accelerator.register_for_checkpointing(loader)
        if not isinstance(loader.dataset.transform, WithoutFillers):
            loader.dataset.transform = WithoutFillers(loader.dataset.transform, keeps_copies=True)
        accelerator.backward = functools.partial(_backward, accelerator)
        # Accelerate would take it from a loader that it prepares itself.
        if (deepspeed := accelerator.deepspeed_plugin) is not None and deepspeed.is_auto(_MICRO_BATCH):
            deepspeed.deepspeed_config[_MICRO_BATCH] = prepared._largest
    # Its own can only cut fillers off the end of a step, and any rank's batch may have some.
    accelerator.gather_for_metrics = functools.partial(_gather_for_metrics, accelerator)
    return prepared


def refuse_sequence_parallelism(accelerator: Accelerator) -> None:
    if (layout := accelerator.parallelism_config) is not None and layout.sp_size > 1:
        raise RecipeError("sequence parallelism would read the stream ahead of its checkpoints. Set sp_size to 1.")


def _processes_per_rank(accelerator: Accelerator) -> int:
    if (deepspeed := accelerator.deepspeed_plugin) is not None:
        return int(deepspeed.get_value("tensor_parallel.autotp_size") or 1)
    layout = accelerator.parallelism_config
    return int(layout.tp_size * layout.cp_size) if layout else 1


def check_rank(stream: Stream, accelerator: Accelerator, model_parallel_size: int = 1) -> None:
    """Neighbouring processes that share one copy of the model are one data-parallel rank."""
    processes_per_rank = max(model_parallel_size, _processes_per_rank(accelerator))
    rank, size = accelerator.process_index // processes_per_rank, accelerator.num_processes // processes_per_rank
    own = cursor_of(stream).request
    if (own.rank, own.world_size) != (rank, size):
        raise RecipeError(
            f"the stream is rank {own.rank} of {own.world_size}, but this process trains as "
            f"rank {rank} of {size}, so samples would be lost or repeated. Open it with rank={rank}, "
            f"world_size={size}, or check how the processes were launched."
        )


class PreparedLoader:
    """Has the attributes of its loader too."""

    remainder = 0  # Accelerate reads this, and `end_of_dataloader`, at which `accumulate` steps

    def __init__(self, loader: DataLoader, accelerator: Accelerator, device: Any) -> None:
        self._loader, self._accelerator, self._device = loader, accelerator, device
        request = cursor_of(loader.stream).request
        self._largest = max([request.batch_size, *request.batch_sizes.values()])
        self._is_schedule_checked = request.evaluation
        self.end_of_dataloader = False

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        if not self._is_schedule_checked:  # by now the scheduler is prepared, whichever came first
            self._is_schedule_checked = True
            _warn_of_hurried_schedule(self._accelerator)
        stream, gradients = self._loader.stream, GradientState()
        items, epochs_ended = self._loader._loop(), cursor_of(stream).epochs_ended
        self.end_of_dataloader = False
        gradients._add_dataloader(self)
        try:
            for item in items:
                self.end_of_dataloader = cursor_of(stream).epochs_ended != epochs_ended
                if isinstance(fillers := self._loader.dataset.transform, WithoutFillers):
                    item = fillers.or_stand_in(item, stream)
                tensors = item.torch() if isinstance(item, Batch) else item
                yield tensors if self._device is None else send_to_device(tensors, self._device)
        finally:
            gradients._remove_dataloader(self)

    def _gather(self, data: Any, as_objects: bool = False) -> Any:
        """The rows of all processes for this step's samples, without fillers, though their batches differ in size."""
        accelerator, count = self._accelerator, int(self._loader._extent.valid.sum())
        counts = accelerator.gather(torch.tensor([count], device=accelerator.device)).tolist()
        if set(counts) == {self._largest}:
            return Accelerator.gather_for_metrics(accelerator, data, as_objects)
        if as_objects or not _is_all_tensors(data):
            valid = self._loader._extent.valid
            return gather_object(list(itertools.compress(data, valid)) if len(data) >= len(valid) else data[:count])
        return recursively_apply(self._gather_rows, data, counts)

    def _gather_rows(self, tensor: torch.Tensor, counts: list[int]) -> Any:
        if tensor.ndim == 0:
            return self._accelerator.gather(tensor)
        valid = torch.from_numpy(self._loader._extent.valid)
        if len(tensor) < (count := int(valid.sum())):
            raise RiffleError(f"a tensor to gather has {len(tensor)} rows for {count} samples. Give one for each.")
        # With fewer rows than the batch, it has had its fillers taken out already.
        rows = tensor[: len(valid)][valid] if len(tensor) >= len(valid) else tensor[:count]
        most = max(*counts, 1)  # with `buckets` that may be far below the batch size
        padded = torch.cat([rows, rows.new_zeros(most - len(rows), *rows.shape[1:])])
        parts = self._accelerator.gather(padded).split(most)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def _backward(accelerator: Accelerator, loss: torch.Tensor, **options: Any) -> Any:
    loader = GradientState().active_dataloader
    fillers = loader.dataset.transform if isinstance(loader, PreparedLoader) else None
    is_stand_in = isinstance(fillers, WithoutFillers) and fillers.has_stood_in
    return type(accelerator).backward(accelerator, loss * 0 if is_stand_in else loss, **options)


def _warn_of_hurried_schedule(accelerator: Accelerator) -> None:
    """Nothing tells how long a schedule is meant to be, so this cannot wait for a wrong one."""
    hurried = any(each.step_with_optimizer and not each.split_batches for each in accelerator._schedulers)
    if hurried and accelerator.num_processes > 1 and accelerator.is_main_process:
        log.warning(
            "Accelerate moves a prepared scheduler %d steps for each of the optimizer's, but the length of a Riffle "
            "loader counts one rank's steps, before and after `prepare`. A schedule sized from it ends early. Pass "
            "Accelerator(step_scheduler_with_optimizer=False), and step the scheduler when accelerator.sync_gradients "
            "is true; or multiply the schedule's steps by accelerator.num_processes.",
            accelerator.num_processes,
        )


def _gather_for_metrics(accelerator: Accelerator, input_data: Any, use_gather_object: bool = False) -> Any:
    loader = accelerator.gradient_state.active_dataloader
    if isinstance(loader, PreparedLoader):
        return loader._gather(input_data, use_gather_object)
    return Accelerator.gather_for_metrics(accelerator, input_data, use_gather_object)


def _is_all_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
