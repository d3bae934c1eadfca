"""What TRL's trainers are given for a batch, in place of what their collators would make."""

from __future__ import annotations

import functools
import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from riffle._adapters.causal_lm import Documents
from riffle._adapters.trainer_inputs import CausalModel
from riffle._batch.batch import Batch
from riffle._wire.packed import IGNORED_LABEL

log = logging.getLogger("riffle")

PAIRS = "riffle_pairs"  # among the inputs of DPO: how many of the pairs count


@dataclass(frozen=True, slots=True)
class Truncation:
    """TRL's settings of the same names."""

    max_length: int | None
    truncation_mode: str

    def __call__(self, real: np.ndarray) -> np.ndarray:
        numbers = real.cumsum(axis=1)
        lengths = numbers[:, -1:]
        if self.max_length is None or lengths.max() <= self.max_length:
            return real
        _warn_of_truncation(self.max_length)
        kept = numbers > lengths - self.max_length if self.truncation_mode == "keep_end" else numbers <= self.max_length
        narrowed: np.ndarray = real & kept
        return narrowed


def sft_inputs(model: CausalModel, truncation: Truncation, is_training: bool, batch: Batch) -> dict[str, Any]:
    return model.inputs(Documents(batch, truncate=truncation), is_training)


def dpo_inputs(truncation: Truncation, batch: Batch) -> dict[str, Any]:
    """The chosen sequences and then the rejected ones, without fillers and pairs that have no token to learn.

    If that leaves none, a made-up pair stands in, since the other ranks wait for this one's gradients.
    """
    sides = [Documents(batch, prefix=prefix, truncate=truncation).padded() for prefix in ("chosen_", "rejected_")]
    for side in sides:
        side["completion_mask"] = (side["labels"] != IGNORED_LABEL).long()
    counted = sides[0]["completion_mask"].any(dim=1) | sides[1]["completion_mask"].any(dim=1)
    names = ("input_ids", "attention_mask", "completion_mask")
    if not counted.any():
        return {name: torch.ones(2, 2, dtype=torch.long) for name in names} | {PAIRS: 0}
    rows = {name: [*sides[0][name][counted], *sides[1][name][counted]] for name in names}
    return {name: pad_sequence(rows[name], batch_first=True) for name in names} | {PAIRS: int(counted.sum())}


@functools.cache
def _warn_of_truncation(max_length: int) -> None:
    log.warning(
        "Some samples have more than %d tokens, and are cut to that `max_length` of the trainer's config. Those that "
        "are left with no token to learn count in no loss. Raise it, or set it to None.",
        max_length,
    )
