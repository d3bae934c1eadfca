"""Small corpora for `scan: lazy`, whose windows make blocks of 4 KiB."""

import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

WINDOW = {"window": "32KiB"}  # 8 blocks
KINDS = ("jsonl", "jsonl.zst", "json.gz", "parquet", "one-group.parquet")


def rows_of(first, count):
    """A row's text starts with a word of its own, `w` and its id."""
    rows = []
    for number in range(first, first + count):
        rng = random.Random(number)
        words = [f"w{number}", *(f"w{rng.randrange(5000)}" for _ in range(rng.randrange(1, 40)))]
        rows.append({"id": number, "score": number % 5, "text": " ".join(words)})
    return rows


def write_shard(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        group = len(rows) if "one-group" in path.name else 20
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=max(group, 1), compression="none")
    else:
        compress = {".zst": zstandard.ZstdCompressor(write_checksum=True).compress, ".gz": gzip.compress}
        path.write_bytes(compress.get(path.suffix, bytes)("".join(json.dumps(row) + "\n" for row in rows).encode()))
    return path


def write_corpus(folder, kind, shards=6, rows=150):
    """Returns all rows."""
    for shard in range(shards):
        write_shard(folder / f"part-{shard:02}.{kind}", rows_of(shard * rows, rows))
    return rows_of(0, shards * rows)


def write_tokenizer(folder):
    """Word `wN` is token N + 1, and 0 ends a document."""
    vocabulary = {"</s>": 0} | {f"w{number}": number + 1 for number in range(5000)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "</s>"}
    (folder / "tokenizer.json").write_text(json.dumps({"model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}))
    return str(folder / "tokenizer.json")


def tokens_of(text):
    return [int(word[1:]) + 1 for word in text.split()]


def recipe_of(folder, **keys):
    """`keys` are the source's, but for those that only a recipe has."""
    top = {key: keys.pop(key) for key in ("pack", "on_error", "epoch", "ban", "accept_changes", "by") if key in keys}
    return {"scan": "lazy", "shuffle": WINDOW, "sources": [{"name": "web", "path": str(folder), **keys}], **top}
