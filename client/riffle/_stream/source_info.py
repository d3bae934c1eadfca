"""What a stream tells of its sources."""

from __future__ import annotations

from typing import NamedTuple

from riffle.v1.checkpoint_pb2 import Checkpoint
from riffle.v1.riffle_pb2 import Opened


class SourceInfo(NamedTuple):
    name: str
    size: int  # samples in one pass. This and `rows` are 0 with `scan: lazy`
    share: float  # of samples, or of real tokens under `by: tokens`
    shards: int
    rows: int
    tokens: int | None  # None where nothing needed them counted


def describe_sources(opened: Opened, checkpoint: Checkpoint) -> list[SourceInfo]:
    weights = {state.key: state.weight for state in checkpoint.phase.sources}
    rates = [sum(weights[key] for key in (each.key, *each.more_keys)) * each.sample_size for each in opened.sources]
    total = sum(rates)
    tokens = [each.tokens if each.HasField("tokens") else None for each in opened.sources]
    return [
        SourceInfo(each.name, each.samples, rate / total, each.shards, each.rows, count)
        for each, rate, count in zip(opened.sources, rates, tokens, strict=True)
    ]
