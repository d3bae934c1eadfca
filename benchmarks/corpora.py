"""The seeded data that scenarios read besides the workloads. Each corpus is written once, and then kept."""

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.workloads import SEED, TEXT_ROWS, WEIGHTS, data_of, made_once, write_megatron_index

LABELS, LINE_BYTES = 48, 1024
ROWS_PER_LABEL = 10 * (256 << 20) // LINE_BYTES // LABELS  # together, ten times the default window
MANY_SOURCES = 1000
SPARSE_FILES, SPARSE_FILE_TOKENS = 10_000, 10**8
HUGE_SHAPE = (10, 12, 384, 384)
HUGE_HDF5_ROWS = (5,) * 12 + (4,) * 8  # in each file; 92 rows of float32 are 6.06 GiB
HUGE_PARQUET_ROWS = 50
FEW_SHARDS, MANY_SHARDS = 2_000, 20_000
EQUAL_BLOCKS, EQUAL_BLOCK_ROWS = 512, 1000
CLASSES, CLASS_SHARDS, CLASS_SHARD_ROWS = 100, 32, 32_000
UTTERANCES = 100_000
RAW_SHARDS, RAW_SHARD_BYTES, RAW_LARGE_FILES = (2, 20), 64 * 10**6, 4


def _sorted_by_label(folder: Path, work: Path) -> None:
    for label in range(LABELS):
        frame = len(json.dumps({"label": label, "text": ""})) + 1
        line = json.dumps({"label": label, "text": "x" * (LINE_BYTES - frame)}) + "\n"
        (folder / f"{label:05d}.jsonl").write_text(line * ROWS_PER_LABEL)


def _linked_text(folder: Path, work: Path, times: int) -> None:
    for shard in data_of("text", work).glob("*/*.parquet"):
        (folder / shard.parent.name).mkdir(exist_ok=True)
        for copy in range(times):
            (folder / shard.parent.name / f"{copy}-{shard.name}").hardlink_to(shard)


def _text_in_small_shards(folder: Path, work: Path) -> None:
    rows = TEXT_ROWS // MANY_SOURCES
    for source in WEIGHTS:
        (folder / source).mkdir()
        table = pq.read_table(data_of("text", work) / source)
        for number in range(len(table) // rows):
            pq.write_table(
                table.slice(number * rows, rows), folder / source / f"{number:03d}.parquet", compression="zstd"
            )


def _trillion_tokens(folder: Path, work: Path) -> None:
    """Real indexes of documents with a mean of 100,000 tokens. The tokens are holes, which read as zeros."""
    random = np.random.default_rng([SEED, 3])
    for number in range(SPARSE_FILES):
        ends = np.unique(random.integers(1, SPARSE_FILE_TOKENS, 999))
        write_megatron_index(folder / f"{number:05d}.idx", np.diff(np.r_[0, ends, SPARSE_FILE_TOKENS]))
        (folder / f"{number:05d}.bin").touch()
        os.truncate(folder / f"{number:05d}.bin", 2 * SPARSE_FILE_TOKENS)


def _marked(row: np.ndarray, number: int) -> np.ndarray:
    """A huge row has its id as its first and last value."""
    row = row.copy()
    row.flat[[0, -1]] = number
    return row


def _huge_hdf5(folder: Path, work: Path) -> None:
    import h5py

    row, first = np.random.default_rng([SEED, 4]).random(HUGE_SHAPE, np.float32), 0
    for shard, rows in enumerate(HUGE_HDF5_ROWS):
        with h5py.File(folder / f"{shard:05d}.h5", "w") as file:
            file["id"] = np.arange(first, first + rows)
            column = file.create_dataset("x", (rows, *HUGE_SHAPE), np.float32)
            for number in range(rows):
                column[number] = _marked(row, first + number)
        first += rows


def _huge_parquet(folder: Path, work: Path) -> None:
    row, ids = np.random.default_rng([SEED, 5]).integers(256, size=HUGE_SHAPE, dtype=np.uint8), range(HUGE_PARQUET_ROWS)
    rows = pa.chunked_array(
        [pa.FixedShapeTensorArray.from_numpy_ndarray(_marked(row, one).reshape(1, *HUGE_SHAPE)) for one in ids]
    )
    pq.write_table(pa.table({"id": list(ids), "x": rows}), folder / "00000.parquet", row_group_size=HUGE_PARQUET_ROWS)


def _small_shards(folder: Path, work: Path, suffix: str) -> None:
    """Shards of 45 to 55 rows of 16 floats. The smaller of the two folders links to the larger one's first shards."""
    import h5py

    random, first = np.random.default_rng([SEED, 6]), 0
    few, many = folder / str(FEW_SHARDS), folder / str(MANY_SHARDS)
    few.mkdir()
    many.mkdir()
    for number, rows in enumerate(random.integers(45, 55, MANY_SHARDS, endpoint=True).tolist()):
        path, ids, values = (
            many / f"{number:05d}{suffix}",
            np.arange(first, first + rows),
            random.random((rows, 16), "f"),
        )
        if suffix == ".h5":
            with h5py.File(path, "w") as file:
                file["id"], file["x"] = ids, values
        else:
            pq.write_table(pa.table({"id": ids, "x": pa.FixedSizeListArray.from_arrays(values.ravel(), 16)}), path)
        if number < FEW_SHARDS:
            (few / path.name).hardlink_to(path)
        first += rows


def _equal_blocks(folder: Path, work: Path) -> None:
    """Row groups of 1 MB of random bytes, which cost a link much and the cores little."""
    random, shards = np.random.default_rng([SEED, 7]), 8
    for shard, ids in enumerate(np.split(np.arange(EQUAL_BLOCKS * EQUAL_BLOCK_ROWS), shards)):
        values = pa.Array.from_buffers(pa.binary(1024), len(ids), [None, pa.py_buffer(random.bytes(1024 * len(ids)))])
        plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        pq.write_table(pa.table({"id": ids, "x": values}), folder / f"{shard}.parquet", EQUAL_BLOCK_ROWS, **plain)


def _skewed_classes(folder: Path, work: Path) -> None:
    """1,000 MiB of random bytes. Class n has a share of 1 / (n + 1), so the rarest has two rows in a row group."""
    random, chance = np.random.default_rng([SEED, 8]), 1 / np.arange(1, CLASSES + 1)
    for shard, ids in enumerate(np.split(np.arange(CLASS_SHARDS * CLASS_SHARD_ROWS), CLASS_SHARDS)):
        values = pa.Array.from_buffers(pa.binary(1024), len(ids), [None, pa.py_buffer(random.bytes(1024 * len(ids)))])
        table = pa.table({"id": ids, "label": random.choice(CLASSES, len(ids), p=chance / chance.sum()), "x": values})
        pq.write_table(table, folder / f"{shard:02d}.parquet", 1000, compression="none", use_dictionary=["label"])


def _utterances(folder: Path, work: Path) -> None:
    """Durations in seconds: log-normal about a median of 6, and cut to between 0.5 and 30, as for speech."""
    durations = np.random.default_rng([SEED, 9]).lognormal(np.log(6), 0.6, 2 * UTTERANCES).round(2)
    durations = durations[(durations >= 0.5) & (durations <= 30)][:UTTERANCES]
    pq.write_table(pa.table({"id": np.arange(UTTERANCES), "duration": durations}), folder / "utterances.parquet")


def _raw_text(folder: Path, work: Path) -> None:
    """One `.jsonl.zst` shard of the text, linked into folders of several sizes, and a BPE tokenizer trained on it."""
    import tokenizers
    import zstandard

    shard, size, texts = folder / "shard", 0, []
    tables = (pq.ParquetFile(path) for path in sorted(data_of("text", work).glob("*/*.parquet")))
    with shard.open("wb") as file, zstandard.ZstdCompressor(write_checksum=True).stream_writer(file) as writer:
        for batch in (batch for table in tables for batch in table.iter_batches(1000)):
            size += writer.write("".join(f"{json.dumps(row)}\n" for row in batch.to_pylist()).encode())
            texts += batch["text"].to_pylist()
            if file.tell() >= RAW_SHARD_BYTES:
                break
    tokenizer, sample = tokenizers.ByteLevelBPETokenizer(), texts[:10_000]
    tokenizer.train_from_iterator(sample, 32_000, show_progress=False, special_tokens=["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    sample = texts[::20]
    tokens = sum(map(len, tokenizer.encode_batch(sample))) * sum(map(len, texts)) // sum(map(len, sample))
    (folder / "facts.json").write_text(json.dumps({"bytes": size, "tokens": tokens}))
    with (large := folder / "joined").open("wb") as file:
        file.writelines([shard.read_bytes()] * -(-(10**9) // RAW_SHARD_BYTES))  # frames that follow each other
    for name, count, path in [*((str(count), count, shard) for count in RAW_SHARDS), ("large", RAW_LARGE_FILES, large)]:
        (folder / name).mkdir()
        for number in range(count):
            (folder / name / f"{number:05d}.jsonl.zst").hardlink_to(path)


CORPORA: dict[str, Callable[[Path, Path], None]] = {
    "sorted-by-label": _sorted_by_label,
    "text-five-times": partial(_linked_text, times=5),
    "text-ten-times": partial(_linked_text, times=10),
    "text-in-small-shards": _text_in_small_shards,
    "trillion-tokens": _trillion_tokens,
    "equal-blocks": _equal_blocks,
    "skewed-classes": _skewed_classes,
    "utterances": _utterances,
    "raw-text": _raw_text,
    "huge-hdf5": _huge_hdf5,
    "huge-parquet": _huge_parquet,
    "small-hdf5": partial(_small_shards, suffix=".h5"),
    "small-parquet": partial(_small_shards, suffix=".parquet"),
}


def corpus(name: str, work: Path) -> Path:
    return made_once(work / "data" / name, lambda folder: CORPORA[name](folder, work))
