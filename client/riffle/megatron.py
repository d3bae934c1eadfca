"""Megatron: a data iterator for the schedules of Megatron Core and for Megatron-LM's `pretrain`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from riffle._adapters.extras import extra

with extra("riffle.megatron", "megatron"):
    from megatron.core import parallel_state

from riffle._adapters.causal_lm import Documents, packed_length
from riffle._batch.batch import Batch
from riffle._batch.tensors import as_tensors
from riffle._stream.arguments import whole_number
from riffle._stream.stream import Stream, cursor_of
from riffle._wire.errors import CheckpointError, RecipeError
from riffle._wire.packed import IGNORED_LABEL
from riffle._wire.recipe import RecipeArgument

__all__ = ["DataIterator"]


class DataIterator(Iterator[dict[str, Any]]):
    """Microbatches of a packed recipe, in the form of `GPTDataset`'s. It goes on from epoch to epoch without end.

    `consumed_samples` is the count that Megatron-LM keeps in its checkpoints. `options` are those of the Stream.
    """

    def __init__(
        self,
        recipe: RecipeArgument,
        micro_batch_size: int,
        *,
        consumed_samples: int | None = None,
        cu_seqlens: bool = False,
        **options: Any,
    ) -> None:
        if not parallel_state.model_parallel_is_initialized():
            raise RecipeError("Megatron has no data-parallel group yet. Call initialize_model_parallel first.")
        if cu_seqlens and parallel_state.get_context_parallel_world_size() > 1:
            raise RecipeError(
                "under context parallelism Megatron needs each document padded, which `pack` does not do. "
                "Leave out cu_seqlens=True."
            )
        self.stream = Stream(
            recipe,
            micro_batch_size,
            rank=parallel_state.get_data_parallel_rank(),  # without context parallelism, whose ranks share their rows
            world_size=parallel_state.get_data_parallel_world_size(),
            last="pad" if options.get("evaluation") else "drop",  # so that Megatron's count of samples is the position
            **options,
        )
        if consumed_samples is not None:
            _go_forward(self.stream, whole_number("consumed_samples", consumed_samples, 0, 1 << 62), recipe, options)
        self._form = _one_row if cu_seqlens else _rows
        self._batches = itertools.chain.from_iterable(itertools.repeat(self.stream))

    def __next__(self) -> dict[str, Any]:
        batch = next(self._batches)
        return as_tensors(self._form(batch, packed_length(batch, "riffle.megatron")), None)

    def state_dict(self) -> dict[str, str]:
        return self.stream.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.stream.load_state_dict(state_dict)


def _go_forward(stream: Stream, position: int, recipe: RecipeArgument, options: dict[str, Any]) -> None:
    for name in ("evaluation", "single_source"):
        if options.get(name):
            raise RecipeError(f"under {name}=True, consumed_samples does not say where to go on. Leave one out.")
    if (ahead := position - stream.position) < 0:
        raise CheckpointError(
            f"`resume` comes after {stream.position:,} samples, but consumed_samples is only {position:,}. "
            "Pass an earlier checkpoint."
        )
    steps, rest = divmod(ahead, cursor_of(stream).global_batch)
    if not rest:
        stream.seek(stream.step + steps)
        return
    # The samples came in batches of another size. Only a stream of single ones can seek to where they ended.
    options = options | {"job": None, "resume": stream.checkpoint()}
    with Stream(recipe, 1, rank=0, world_size=1, last="drop", **options) as single:
        single.seek(single.step + ahead)
        stream.restore(single.checkpoint())


def _rows(batch: Batch, length: int) -> dict[str, np.ndarray]:
    documents = Documents(batch)
    tokens, targets, _ = documents.with_targets()
    slots = np.arange(length) < documents.counts[:, None]
    return _laid_out(tokens, targets, slots) | {"position_ids": np.tile(np.arange(length), (len(slots), 1))}


def _one_row(batch: Batch, length: int) -> dict[str, np.ndarray]:
    """Padding comes last, as documents of at most a sequence's length."""
    tokens, targets, positions = Documents(batch).with_targets()
    size = len(batch.valid) * length
    positions = np.append(positions, np.arange(size - len(tokens)) % length)
    offsets = np.append(np.flatnonzero(positions == 0), size).astype(np.int32)
    return _laid_out(tokens, targets, np.arange(size)[None] < len(tokens)) | {
        "position_ids": positions[None],
        "cu_seqlens": offsets[None],
        "max_seqlen": np.diff(offsets).max(keepdims=True),
    }


def _laid_out(tokens: np.ndarray, targets: np.ndarray, slots: np.ndarray) -> dict[str, np.ndarray]:
    """Megatron's loss looks up every label, so one that does not count is 0."""
    counted = targets != IGNORED_LABEL
    arrays = {}
    for name, values in {"tokens": tokens, "labels": targets * counted, "loss_mask": counted.astype("f4")}.items():
        arrays[name] = np.zeros(slots.shape, values.dtype)
        arrays[name][slots] = values
    return arrays
