"""Writes small shards, and reads streams to their end."""

import json
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet as pq

import riffle


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def lines_of(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_jsonl(path, rows):
    return write(path, lines_of(rows))


def write_parquet(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def recipe_of(path, source=None, **settings):
    """A recipe of one source, with the keys in `source`."""
    return {"sources": [{"name": "data", "path": str(path), **(source or {})}], **settings}


def batches(recipe, batch_size=1000, **options):
    with riffle.Stream(recipe, batch_size, **options) as stream:
        return list(stream)


def rows(recipe, batch_size=1000, **options):
    return [row for batch in batches(recipe, batch_size, **options) for row in batch.rows()]


def in_order(recipe, batch_size=1000, **options):
    return rows(recipe, batch_size, evaluation=True, **options)


def column(name, recipe, batch_size=1000, **options):
    return [value for batch in batches(recipe, batch_size, **options) for value in batch.arrow[name].to_pylist()]


def segments(sequence, name="input_ids"):
    """The values of each segment of a packed row, without the padding."""
    pairs = zip(sequence["segment_ids"], sequence[name], strict=True)
    return [[value for _, value in run] for number, run in groupby(pairs, lambda pair: pair[0]) if number]


def unpadded(sequences, name="input_ids"):
    return [value for sequence in sequences for segment in segments(sequence, name) for value in segment]
