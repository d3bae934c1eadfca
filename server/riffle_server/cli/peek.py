"""`riffle peek`"""

from __future__ import annotations

import asyncio
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import click
import pyarrow as pa

from riffle._wire.table import SpanTable
from riffle_server.blocks.store import BlockStore
from riffle_server.cli.options import with_resources
from riffle_server.cli.output import json_line, print_lines, print_notes
from riffle_server.cli.plain import for_json, plain_rows, shortened
from riffle_server.cli.reading import scan, seed_option, split_option
from riffle_server.delivery.payload import PayloadReader
from riffle_server.delivery.producer import GatheredTable, SpanProducer
from riffle_server.delivery.spans import ConsumerId, Span
from riffle_server.inspect.tokens import as_text, tokenizer_of
from riffle_server.run.run_order import Geometry, StreamState
from riffle_server.run.seeker import Seeker
from riffle_server.service.access.recipes import recipe_at
from riffle_server.service.state import Resources
from riffle_server.stages.scan import ScanStage
from riffle_server.stages.tokenize import TokenizeStage

_SPAN_BYTES = 1 << 20


@click.command()
@click.argument("recipe")
@click.option("-n", "count", type=click.IntRange(0), default=5, show_default=True, help="At most this many samples.")
@click.option("--all", "everything", is_flag=True, help="One epoch, or every sample once if the epoch is endless.")
@click.option("--in-order", is_flag=True, help="Unshuffled, one source after another.")
@click.option("--full", is_flag=True, help="Do not shorten long values on a terminal.")
@click.option("--text", is_flag=True, help="Add tokens as text.  [default: for chat and pairs, and on a terminal]")
@split_option
@seed_option
@with_resources
def peek(
    recipe: str,
    count: int,
    everything: bool,
    in_order: bool,
    full: bool,
    text: bool,
    split: str,
    seed: int | None,
    resources: Resources,
) -> None:
    """Print samples as JSON Lines, in the stream's order.

    RECIPE is a recipe file or a path to data. Bytes are shown in base64. Dates, decimals and numbers that are not
    finite are shown as text. On a terminal, long values are shortened.
    """
    parsed, catalog = recipe_at(recipe), resources.catalog()
    if everything and parsed.epoch == "endless":
        if any(map(ScanStage.of, parsed.sources)):
            in_order = True  # a lazy order has no end, and an evaluation scans in full
        else:
            parsed = replace(parsed, epoch="each_once")
    stream_state = Seeker(scan(catalog, parsed, split, in_order)).start(Geometry(), seed)
    shorten = sys.stdout.isatty() and not full
    has_chat = any((tokenize := TokenizeStage.of(source)) and tokenize.chat for source in parsed.sources)
    store, left = BlockStore(resources.memory, catalog.cache), math.inf if everything else count
    asyncio.run(_print_samples(store, stream_state, left, shorten, text or has_chat or sys.stdout.isatty()))


async def _print_samples(store: BlockStore, stream_state: StreamState, left: float, shorten: bool, text: bool) -> None:
    run_order, mark = stream_state.run_order, stream_state.mark
    tokenizers = [tokenizer_of(snapshot) if text else None for snapshot in run_order.scanned_recipe.snapshots]
    pack = run_order.scanned_recipe.recipe.pack

    def line(row: dict[str, Any], leaf: int) -> str:
        tokenizer = tokenizers[run_order.scanned_recipe.leaves[leaf].source]
        texts = as_text(row, tokenizer, bool(pack and pack.shift)) if tokenizer else {}
        return _line(texts | (shortened(row) if shorten else row))

    producer = SpanProducer(store, run_order, mark, ConsumerId(), _as_received)
    producer.start(0, int(max(1, min(left, _SPAN_BYTES // run_order.mean_sample_bytes(mark)))), prefetch=False)
    try:
        while left > 0:
            samples, sources, ends_epoch = await producer.next()
            rows = plain_rows(samples.slice(0, int(min(left, len(samples)))))
            print_lines(map(line, rows, sources))
            left = 0 if ends_epoch else left - len(rows)
    finally:
        producer.close()


def _as_received(span: Span, tables: Sequence[GatheredTable]) -> tuple[pa.RecordBatch, list[int], bool]:
    """The span's samples, without fillers; their sources; and whether they end the epoch."""
    (table,) = tables
    print_notes(table.bad_samples)
    payload = PayloadReader(table.payload or ())
    data = bytearray(payload.left)
    payload.read_into(memoryview(data))
    received = SpanTable.from_part(bytes(data), table.sources)
    samples, sources = received.columns.arrow(0, len(table.sources)), table.sources
    if received.valid is not None:
        samples, sources = samples.filter(received.valid), sources[received.valid]
    return samples, sources.tolist(), span.ends_epoch


def _line(row: dict[str, Any]) -> str:
    try:
        return json_line(row)
    except (TypeError, ValueError):  # few rows need the walk
        return json_line(for_json(row))
