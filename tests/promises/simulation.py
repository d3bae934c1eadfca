"""Runs the real recipe parser, Navigator and SpanCutter with no files and no sockets, so that checks can be dense."""

import hashlib
from types import SimpleNamespace

import numpy as np

from riffle._wire import checkpoint as _checkpoint
from riffle_server.catalog.catalog import Found
from riffle_server.delivery.spans import ConsumerId, SpanCutter
from riffle_server.order.constants import BLOCK_BYTES
from riffle_server.order.window import ROW_BITS, ROW_MASK
from riffle_server.recipe.parse import parse_recipe
from riffle_server.run.run_order import Geometry
from riffle_server.run.saved import read_checkpoint
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.run.seeker import Seeker
from tests.promises import reference
from tests.promises.checkers import Loop, Received, Sample
from tests.promises.shapes import Job


def source(name, *blocks, window=None, tokens=1, **keys):
    """A recipe's entry. Its path spells out the samples in each block, and the tokens in a sample."""
    shuffle = {} if window is None else {"shuffle": window > 0 and {"window": f"{window}MiB"}}
    return {"name": name, "path": f"/{tokens}/{'-'.join(map(str, blocks))}", **shuffle, **keys}


def random_sources(rng, count=None):
    pairs = []
    for name in "abcdef"[: count or rng.randint(1, 5)]:
        blocks = [rng.randint(1, 12) for _ in range(rng.choice([1, 1, 2, 5]))]
        window = rng.choice([None, None, 0, 1, 2, 3])
        pairs.append((source(name, *blocks, window=window), reference.Source(name, blocks, window)))
    return pairs


def seeker(recipe, evaluation=False):
    parsed = parse_recipe(recipe, "/", "mix")
    snapshots = tuple(_snapshot(each.paths[None][0]) for each in parsed.sources)
    return Seeker(ScannedRecipe(parsed, "train", Found(parsed.sources, snapshots, ()), evaluation))


def _snapshot(path):
    _, tokens, blocks = path.split("/")
    sizes = np.array([int(size) for size in blocks.split("-") if int(size)], np.int64)
    return SimpleNamespace(
        block_samples=sizes,
        samples=int(sizes.sum()),
        real_tokens=int(sizes.sum()) * int(tokens),
        size=len(sizes) * BLOCK_BYTES,
        shard_count=len(sizes),
        block_count=len(sizes),
        sample_bytes=max(1, len(sizes) * BLOCK_BYTES // max(int(sizes.sum()), 1)),
        identity=path,
        reader=SimpleNamespace(shards=()),
        fingerprint=hashlib.sha256(path.encode()).digest()[:12],
        is_token_files=False,
        token_column=None,
        members=None,
        rows=int(sizes.sum()),
        tokens=None,
    )


def geometry(job):
    by_source = job.batch_size if isinstance(job.batch_size, dict) else {}
    return Geometry(
        job.world_size, 1 if by_source else job.batch_size, job.last == "drop", job.single_source, by_source
    )


def place(seeker, job=None, checkpoint=None):
    if checkpoint is None:
        return seeker.start(geometry(job or Job()))
    return seeker.resume(geometry(job or Job()), read_checkpoint(_checkpoint.decode(checkpoint)))


def checkpoint_of(stream_state):
    return _checkpoint.encode(stream_state.run_order.checkpoint(stream_state.mark, stream_state.anchor))


def run(stream_state, job, steps, span_steps=4, ranks=None):
    """For each rank, a loop with the next `steps` batches of all its workers."""
    loops = [Loop(rank, job.world_size) for rank in ranks or range(job.world_size)]
    for loop in loops:
        for worker in range(job.workers):
            consumer_id = ConsumerId(loop.rank, job.world_size, worker, job.workers, job.last == "pad")
            loop.batches += _consume(stream_state, consumer_id, stream_state.mark.step + steps, span_steps)
        loop.batches.sort(key=lambda batch: batch.step)
    return loops


def _consume(stream_state, consumer_id, end, span_steps):
    run_order = stream_state.run_order
    cutter = SpanCutter(run_order, stream_state.mark, consumer_id, consumer_id.worker, span_steps)
    while cutter.mark.step < end:
        span = cutter.next()
        template = run_order.checkpoint(span.after, stream_state.anchor)
        tables = [iter(_named(run_order, samples)) for samples in span.tables]
        for number, (position, own, rows, after) in enumerate(zip(*(c.tolist() for c in span.steps[:4]), strict=True)):
            step = span.before.step + number * consumer_id.workers
            table = tables[span.steps.tables[number] if len(span.steps.tables) else 0]
            got = [Sample(position + row if row < own else after - 1, *next(table)) for row in range(rows)]
            message = template if span.ends_epoch else _checkpoint.at_step(template, step + 1, after)
            if step < end:
                yield Received(step, span.before.epoch, got[:own], got[own:], _checkpoint.encode(message))
        if span.ends_epoch and run_order.scanned_recipe.evaluation:
            return


def _named(run_order, samples):
    scanned_recipe = run_order.scanned_recipe
    for member, address in zip(samples.sources.tolist(), samples.addresses.tolist(), strict=True):
        number, block = scanned_recipe.locate(address >> ROW_BITS)
        assert number == run_order.source_numbers[member]
        blocks = scanned_recipe.snapshots[number].block_samples.tolist()
        yield scanned_recipe.sources[number].name, sum(blocks[:block]) + (address & ROW_MASK)
