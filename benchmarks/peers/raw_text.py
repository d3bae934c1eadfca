"""Ways to get tokens from `.jsonl.zst` shards with no preparation. Each yields the number of tokens that it has made.

`python -m benchmarks.peers.raw_text LOADER FOLDER TOKENIZER TOKENS SECONDS` runs one until it has made so many tokens
or taken so long, and prints what it did.
"""

import io
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tokenizers

ROWS_AT_ONCE, SHUFFLE_BUFFER_ROWS = 1000, 10_000


def encoder(path):
    """Gives arrays, which is quicker than lists."""
    encode = tokenizers.Tokenizer.from_file(path).compile().encode_batch
    return lambda texts: [np.from_dlpack(each.ids_dlpack) for each in encode(texts, add_special_tokens=False)]


def bare_loop():
    """It neither shuffles nor packs. The library spreads each batch over all cores."""
    import zstandard

    def run(folder, encode):
        for shard in sorted(Path(folder).glob("*.zst")):
            with zstandard.open(shard) as file:
                lines = io.BufferedReader(file, 1 << 20)
                while texts := [json.loads(line)["text"] for line in itertools.islice(lines, ROWS_AT_ONCE)]:
                    yield sum(map(len, encode(texts)))

    return run


def datasets_streaming():
    """Shuffled, and not packed."""
    import datasets

    def run(folder, encode):
        stream = datasets.load_dataset("json", data_files=f"{folder}/*.zst", split="train", streaming=True)
        for batch in stream.shuffle(seed=0, buffer_size=SHUFFLE_BUFFER_ROWS).iter(ROWS_AT_ONCE):
            yield sum(map(len, encode(batch["text"])))

    return run


def zephon():
    """Shuffled within shards, and not packed. It first counts all rows, and keeps decompressed copies of shards."""
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    def run(folder, encode):
        def tokenizer(texts, **_):
            return {"input_ids": encode(texts)}

        sources = [Dataset.from_path("text", folder)]
        work = StaticMixtureWorkSource(sources, MixtureSpec({"text": 1}), seed=0, shuffle_within_shard=True)
        pipeline = Pipeline(work).fetch(max_batch=16_384)
        pipeline = pipeline.tokenize(tokenizer, field="text", add_attention_mask=False, special_tokens="none")
        for batch in pipeline.batch(ROWS_AT_ONCE):
            yield sum(len(record.payload["input_ids"]) for record in batch.records)

    return run


def main(loader, folder, tokenizer, most_tokens, most_seconds):
    run = globals()[loader]()  # imports are not timed
    with tempfile.TemporaryDirectory(dir=Path(folder).parent) as own:  # Zephon writes beside the shards
        for shard in Path(folder).iterdir():
            (Path(own) / shard.name).hardlink_to(shard)
        start, first, tokens = time.monotonic(), 0.0, 0
        for count in run(own, encoder(tokenizer)):
            seconds = time.monotonic() - start
            first, tokens = first or seconds, tokens + count
            if tokens >= int(most_tokens) or seconds - first >= float(most_seconds):
                break
        print(json.dumps({"first": first, "seconds": seconds, "tokens": tokens}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
