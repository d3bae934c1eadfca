"""Tokens for people to check: as text with the loss marked, and how many of them carry loss."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow.compute as pc

from riffle._wire.packed import SEGMENT_LENGTHS
from riffle_server.catalog.index.snapshot import Snapshot
from riffle_server.catalog.lazy.estimates import Estimate
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.stages.rows import TOKENS
from riffle_server.stages.tokenize import TokenizeStage
from riffle_server.stages.tokens.tokenizer import Tokenizer

_BLOCKS_READ = 16
_CONTEXT = 8  # tokens. Some decoders drop a space at the start of whatever they are given


@dataclass(frozen=True, slots=True)
class Loss:
    too_long: int | None  # documents that no sequence holds; None if they were not counted
    share: float | None  # of the tokens that are delivered, those that carry loss; None without a mask
    is_estimate: bool


def loss_by_source(scanned: ScannedRecipe, estimates: Mapping[int, Estimate]) -> dict[str, Loss]:
    """For the sources of which there is something to say."""
    found = {}
    for number, (source, snapshot) in enumerate(zip(scanned.sources, scanned.snapshots, strict=True)):
        blocks = len(snapshot.block_samples)
        chosen = np.unique(np.linspace(0, blocks - 1, min(blocks, _BLOCKS_READ)).astype(int)).tolist()
        if number in estimates:
            blocks, chosen = estimates[number].blocks, estimates[number].sample
        share = _loss_share(scanned, number, chosen)
        if share is not None or snapshot.too_long:
            found[source.name] = Loss(snapshot.too_long, share, len(chosen) < blocks)
    return found


def _loss_share(scanned: ScannedRecipe, source: int, blocks: Sequence[int]) -> float | None:
    snapshot, columns = scanned.snapshots[source], scanned.columns(single_source=True)[source]
    names = snapshot.companions if scanned.recipe.pack else snapshot.reader.pieces.pipeline.tokenized
    masks, trained, tokens = [name for name in names if name.endswith("loss_mask")], 0, 0
    for block in blocks if masks else ():
        for batch in scanned.read(source, block, columns, None):
            for values in (batch[name].flatten() for name in masks):
                trained += int(np.count_nonzero(values.to_numpy(zero_copy_only=False)))
                tokens += pc.sum(batch[SEGMENT_LENGTHS].flatten()).as_py() if scanned.recipe.pack else len(values)
    return trained / tokens if tokens else None


def tokenizer_of(snapshot: Snapshot) -> Tokenizer | None:
    stages = snapshot.reader.pieces.pipeline.stages
    return next((stage.tokenizer for stage in stages if isinstance(stage, TokenizeStage)), None)


def as_text(row: Mapping[str, Any], tokenizer: Tokenizer, shift: bool) -> dict[str, str]:
    """For each column of tokens in a sample, its text without the padding. What carries loss stands in ⟦ and ⟧."""
    found = {}
    for name in (name for name in row if name.endswith(TOKENS) and row[name]):
        ids, mask = row[name], row.get(name.replace(TOKENS, "loss_mask"))
        mask = [False, *mask] if shift and mask else mask or [False] * len(ids)  # with `shift` it is that of the labels
        is_real = row.get("segment_ids") or [True] * len(ids)
        pairs = [(token, bool(counts)) for token, counts, real in zip(ids, mask, is_real, strict=False) if real]
        text, before = "", list[int]()
        for counts, run in groupby(pairs, lambda pair: pair[1]):
            tokens = [token for token, _ in run]
            words = tokenizer.decode(before + tokens)[len(tokenizer.decode(before)) :]
            text += f"⟦{words}⟧" if counts else words
            before = (before + tokens)[-_CONTEXT:]
        found[f"{name}_text"] = text
    return found
