"""Turns a batch of tokens into the arguments of a causal language model of Transformers.

The batch is first reduced to its documents: the real tokens and their labels end to end, with no filler or padding.
Those are then laid out in rows or in one flat sequence. A document's first token is never a target, so no loss crosses
from one document to the next.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from riffle._batch.batch import Batch
from riffle._batch.tensors import as_tensors
from riffle._wire.errors import DataError, RecipeError
from riffle._wire.packed import IGNORED_LABEL, PackedColumns

TOKEN_COLUMNS = frozenset({"input_ids", "labels", "loss_mask", "attention_mask", "position_ids", "segment_ids"})


def causal_lm(batch: Batch, flatten: bool = False) -> dict[str, Any]:
    """The keyword arguments under which a causal model computes the same loss as on each document alone.

    `flatten=True` gives the padding-free form, which flash attention needs for packed sequences.
    """
    if not isinstance(batch, Batch):
        raise RecipeError(
            f"causal_lm was given a {type(batch).__name__}, which does not say whether its labels are shifted or which "
            "rows are fillers. Give it the riffle.Batch, as in riffle.torch.DataLoader(stream, riffle.hf.causal_lm)."
        )
    documents = Documents(batch)
    return documents.flat() if flatten else documents.rows()


def is_packed(batch: Batch) -> bool:
    return isinstance(batch._part.table.columns, PackedColumns)


def packed_length(batch: Batch, adapter: str) -> int:
    if not is_packed(batch):
        raise RecipeError(
            f"{adapter} needs sequences of one length. Add `pack: {{length: N, shift: true}}` to the recipe."
        )
    return int(batch["input_ids"].shape[1])


class Documents:
    """`others` names further columns with a number for each token, which are laid out as the tokens are.

    `prefix` begins the name of each column. `truncate` narrows the mask of real tokens, for rows that are not packed.
    """

    def __init__(
        self,
        batch: Batch,
        others: Iterable[str] = (),
        prefix: str = "",
        truncate: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        if f"{prefix}input_ids" not in batch:
            raise DataError(
                f"a causal model needs the column '{prefix}input_ids', and the batch has: {', '.join(batch)}. Add "
                "`tokenize` to the recipe, or rename the column of tokens with `columns`."
            )
        grid = _Grid(batch, prefix)
        real = grid.filled & batch.valid[:, None] & (grid.column("attention_mask", 1) != 0)
        self._width = real.shape[1]
        if is_packed(batch):
            real &= batch["segment_ids"] != 0
        elif truncate is not None:
            real = truncate(real)
            self._width = real.sum(axis=1).max(initial=1)
        labels = _labels(grid)
        columns, start, stop = batch._part.table.columns, batch._part.start, batch._part.stop
        continues = columns.last_label_continues(start, stop) if isinstance(columns, PackedColumns) else None
        last_labels = labels[:, -1]
        if continues is not None:  # back to the tokens that they are. The last has no token, and is put back below
            labels = np.roll(labels, 1, axis=1)

        begins = grid.column("position_ids", 1) == 0
        begins[:, 0] = True
        numbers = begins.cumsum()[real.ravel()]
        self._starts = np.flatnonzero(np.diff(numbers, prepend=0))
        self.counts = real.sum(axis=1)  # of each row's real tokens
        self._tokens = {name: grid.column(name, 0)[real] for name in others}
        self._tokens |= {"input_ids": grid.tokens[real], "labels": labels[real]}
        self._tokens["labels"][self._starts] = IGNORED_LABEL
        self._tokens["position_ids"] = np.arange(len(numbers)) - self._starts.repeat(
            np.diff(self._starts, append=len(numbers))
        )
        if continues is not None:
            self._tokens["shift_labels"] = targets = np.roll(self._tokens["labels"], -1)
            continues &= real[:, -1]
            targets[self.counts.cumsum()[continues] - 1] = last_labels[continues]
        self._has_positions = f"{prefix}position_ids" in batch
        # A stored mask may leave holes within a document, which would part it.
        self._slots = real if is_packed(batch) and "attention_mask" not in batch else self._left_aligned()

    @property
    def is_shifted(self) -> bool:
        return "shift_labels" in self._tokens

    @property
    def share_rows(self) -> bool:
        return len(self._starts) > int(np.count_nonzero(self.counts))

    def rows(self, with_offsets: bool = False) -> dict[str, Any]:
        """A row for each of the batch's. `with_offsets` adds where documents begin, for flash attention."""
        if not self._has_positions:
            return self.padded()
        arrays = self._laid_out(self._slots)
        return _inputs(arrays | (_offsets(arrays["position_ids"]) if with_offsets else {}))

    def padded(self) -> dict[str, Any]:
        """For documents that have a row each. Every causal model takes this form."""
        slots = self._left_aligned()
        arrays = self._laid_out(slots)
        del arrays["position_ids"]
        slots[:, 0] = True  # attention over no token at all can give NaN
        return _inputs(arrays | {"attention_mask": slots.astype(np.int64)})

    def flat(self) -> dict[str, Any]:
        """A batch of fillers gives one token of padding, since the other ranks wait for this one's gradients."""
        count = self.counts.sum()
        arrays = self._laid_out(np.arange(max(count, 1))[None] < count)
        numbers = (arrays["position_ids"] == 0).cumsum(axis=1, dtype=np.int32) - 1
        return _inputs(arrays | _offsets(arrays["position_ids"]) | {"seq_idx": numbers})

    def with_targets(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The real tokens end to end, the label that each predicts, and their positions."""
        tokens = self._tokens
        targets = tokens["shift_labels"] if self.is_shifted else np.roll(tokens["labels"], -1)
        return tokens["input_ids"], targets, tokens["position_ids"]

    def _left_aligned(self) -> np.ndarray:
        slots: np.ndarray = np.arange(self._width) < self.counts[:, None]
        return slots

    def _laid_out(self, slots: np.ndarray) -> dict[str, Any]:
        """Padding has position 0, so each of its tokens is a document without a target."""
        arrays = {}
        for name, values in self._tokens.items():
            arrays[name] = np.full(slots.shape, IGNORED_LABEL if name.endswith("labels") else 0, values.dtype)
            arrays[name][slots] = values
        return arrays


class _Grid:
    """A batch's columns as arrays of (rows, tokens), whether it is packed or ragged."""

    def __init__(self, batch: Batch, prefix: str) -> None:
        self._batch, self._prefix = batch, prefix
        lengths = np.maximum(self._read(f"{prefix}input_ids")[0], 0)
        self._lengths, self.filled = lengths, np.arange(lengths.max(initial=1)) < lengths[:, None]
        self.tokens = _whole_numbers("input_ids", self.column("input_ids", 0))

    def column(self, name: str, default: Any) -> np.ndarray:
        """As in `pack`, `default` stands in where the batch or a row lacks the column."""
        if (name := self._prefix + name) not in self._batch:
            return np.broadcast_to(default, self.filled.shape)
        lengths, values = self._read(name)
        if (wrong := (lengths >= 0) & (lengths != self._lengths)).any():
            row = wrong.argmax()
            raise DataError(
                f"a sample of source {self._batch.source[row]!r} has {self._lengths[row]} tokens, but its {name!r} has "
                f"{lengths[row]} values. Store one for each token, or leave the column out with `columns`."
            )
        if values.size == self.filled.size:
            return values.reshape(self.filled.shape)
        grid = np.full(self.filled.shape, default, np.result_type(values if values.size else np.int64, np.int64))
        grid[self.filled & (lengths >= 0)[:, None]] = values
        return grid

    def _read(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The length of each row, -1 for a null, and all their values."""
        rows = self._batch[name]
        if np.ma.isMaskedArray(rows):
            rows = self._batch.arrow.column(name).to_pylist()
        if isinstance(rows, np.ndarray) and rows.ndim == 2:
            return np.full(len(rows), rows.shape[1]), rows.ravel()
        if all(row is None or isinstance(row, list | np.ndarray) for row in rows):
            values = np.array(list(itertools.chain.from_iterable(row for row in rows if row is not None)))
            if values.ndim == 1 and values.dtype.kind in "biuf":
                return np.array([-1 if row is None else len(row) for row in rows], np.int64), values
        raise DataError(
            f"column {name!r} must hold a number for each token, and no null among them. Leave it out with `columns`, "
            "or build the model's inputs in a `transform`."
        )


def _labels(grid: _Grid) -> np.ndarray:
    mask = grid.column("loss_mask", True)
    if mask.dtype.kind == "f" and not np.isin(mask, (0, 1)).all():
        raise DataError(
            "column 'loss_mask' holds weights other than 0 and 1, which a causal model's own loss cannot apply. "
            "Store 0 and 1, or pass a `transform` and compute the loss yourself."
        )
    return np.where(mask, _whole_numbers("labels", grid.column("labels", grid.tokens)), IGNORED_LABEL)


def _whole_numbers(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f" and (values != np.floor(values)).any():
        raise DataError(f"column {name!r} holds fractions, where a causal model needs IDs of tokens. Store those.")
    return values.astype(np.int64, copy=False)


def _offsets(position_ids: np.ndarray) -> dict[str, Any]:
    offsets = np.append(np.flatnonzero(position_ids == 0), position_ids.size).astype(np.int32)
    longest = int(np.diff(offsets).max())
    return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": longest, "max_length_k": longest}


def _inputs(arrays: dict[str, Any]) -> dict[str, Any]:
    """With a cache, or a mask of padding, a model no longer tells documents apart by their positions."""
    return as_tensors(arrays, None) | {"use_cache": False}
