"""The three workloads: what a batch holds, and the seeded data that every loader reads."""

import shutil
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

WEIGHTS = {"web": 0.6, "code": 0.3, "books": 0.1}
TEXT_SHARDS = {"web": 28, "code": 14, "books": 6}
TEXT_ROWS = 1_000_000
TOKENS = 500_000_000
SEQUENCE_LENGTH = 2048
END_OF_DOCUMENT = 50256
ROW_SHAPE = (10, 12, 64, 64)
SEED = 7
RECIPE_NAME = "bench"


@dataclass(frozen=True)
class Workload:
    batch_size: int
    unit: str
    write: Callable[[Path], None]
    touch: Callable[[Any], int]  # checks and reads one batch, the same way for every loader; returns its samples


def made_once(folder: Path, write: Callable[[Path], object]) -> Path:
    """Fills `folder` unless it exists. It gets its name last, so an interrupted run leaves no half of it."""
    if not folder.exists():
        partial = folder.with_name(folder.name + ".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        write(partial)
        partial.rename(folder)
    return folder


def _zipf_urn(kinds: int) -> np.ndarray:
    """About four million numbers below `kinds`. A uniform draw from them gives n with a chance of 1 / (n + 1)."""
    chance = 1 / np.arange(1, kinds + 1)
    return np.repeat(np.arange(kinds, dtype=np.int32), np.rint(chance * 4e6 / chance.sum()).astype(int))


def _write_text(folder: Path) -> None:
    """Rows of 0.5 to 1.5 KiB of made-up words, the common ones short, which compress as prose does."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    random, kinds = np.random.default_rng([SEED, 0]), 50_000
    urn = _zipf_urn(kinds)
    sizes = np.rint(random.normal(1.5 + np.log(np.arange(1, kinds + 1)) / 2)).clip(1, 12).astype(int)
    spellings = random.integers(ord("a"), ord("z") + 1, (kinds, 12), dtype=np.uint8)
    words = pa.array([letters[:size].tobytes().decode() for letters, size in zip(spellings, sizes, strict=True)])
    per_row = round(1024 / (sizes[urn].mean() + 1))
    first_id = 0
    for source, shards in TEXT_SHARDS.items():
        (folder / source).mkdir()
        edges = first_id + np.linspace(0, round(TEXT_ROWS * WEIGHTS[source]), shards + 1).astype(int)
        for shard in range(shards):
            ids = np.arange(edges[shard], edges[shard + 1])
            starts = np.r_[0, random.integers(per_row // 2, per_row * 3 // 2, len(ids), endpoint=True).cumsum()]
            rows = pa.LargeListArray.from_arrays(starts, words.take(random.choice(urn, starts[-1])))
            table = pa.table({"id": ids, "text": pc.binary_join(rows, " ")})
            pq.write_table(table, folder / source / f"{shard:05d}.parquet", row_group_size=5000, compression="zstd")
        first_id = edges[-1]


def _write_tokens(folder: Path) -> None:
    """A Megatron pair for each source. Documents have lognormal lengths with a mean of 700 tokens."""
    random, urn = np.random.default_rng([SEED, 1]), _zipf_urn(END_OF_DOCUMENT).astype(np.uint16)
    for source, weight in WEIGHTS.items():
        total = round(TOKENS * weight)
        ends = (700 * random.lognormal(-0.5, 1, total // 500)).clip(2).astype(np.int64).cumsum()
        lengths = np.diff(np.r_[0, ends[ends < total], total])
        with (folder / f"{source}.bin").open("wb") as file:
            for some in np.array_split(lengths, 50):
                tokens = random.choice(urn, some.sum())
                tokens[some.cumsum() - 1] = END_OF_DOCUMENT
                tokens.tofile(file)
        write_megatron_index(folder / f"{source}.idx", lengths)


def write_megatron_index(path: Path, lengths: np.ndarray) -> None:
    """For documents of uint16 tokens."""
    count, version, uint16_code = len(lengths), 1, 8
    header = struct.pack("<9sQBQQ", b"MMIDIDX", version, uint16_code, count, count + 1)
    tables = lengths.astype("<i4"), (2 * (lengths.cumsum() - lengths)).astype("<i8"), np.arange(count + 1)
    path.write_bytes(header + b"".join(table.tobytes() for table in tables))


def _write_arrays(folder: Path) -> None:
    """Sixteen HDF5 shards of about 50 rows of 1 MB."""
    import h5py

    random = np.random.default_rng([SEED, 2])
    edges = np.r_[0, random.integers(45, 55, 16, endpoint=True).cumsum()]
    for shard in range(16):
        ids = np.arange(edges[shard], edges[shard + 1])
        with h5py.File(folder / f"{shard:05d}.h5", "w") as file:
            file.create_dataset("id", data=ids)
            file.create_dataset("x", data=random.integers(10_000, size=(len(ids), *ROW_SHAPE), dtype=np.uint16))


def _checked(values: Any, shape: tuple[int, ...], dtype: type) -> np.ndarray:
    array = np.asarray(values)
    if array.shape != shape or array.dtype != dtype:
        raise ValueError(f"expected {np.dtype(dtype)} of shape {shape}, but got {array.dtype} of shape {array.shape}")
    return array


def _touch_text(batch: Any) -> int:
    texts, ids = batch["text"], _checked(batch["id"], (TEXT.batch_size,), np.int64)
    if type(texts) is not list or type(texts[0]) is not str or len(texts) != len(ids):
        raise ValueError(f"expected a list of {len(ids)} str, but got {texts!r:.80}")
    ids.sum()
    sum(map(len, texts))
    return len(ids)


def _touch_tokens(batch: Any) -> int:
    tokens = _checked(batch["input_ids"], (PACKED.batch_size, SEQUENCE_LENGTH), np.int64)
    tokens[:, ::64].sum()
    return len(tokens)


def _touch_arrays(batch: Any) -> int:
    rows = _checked(batch["x"], (ARRAYS.batch_size, *ROW_SHAPE), np.uint16)
    rows[..., ::32, 0].sum()  # one value from every page, so that no loader wins by handing over an unread mapping
    return len(rows)


TEXT = Workload(256, "rows", _write_text, _touch_text)
PACKED = Workload(16, "sequences", _write_tokens, _touch_tokens)
ARRAYS = Workload(8, "rows", _write_arrays, _touch_arrays)
WORKLOADS = {"text": TEXT, "tokens": PACKED, "arrays": ARRAYS}


def data_of(workload: str, work: Path) -> Path:
    return made_once(work / "data" / workload, WORKLOADS[workload].write)


def recipe_for(workload: str, data: Path | str, **source_settings: Any) -> dict[str, Any]:
    """Riffle's recipe: shuffled and mixed with the default window. `data` is the workload's folder or URL."""
    if workload == "arrays":
        return {"seed": SEED, "epoch": "endless", "sources": [{"name": "arrays", "path": str(data)}]}
    ending = ".idx" if workload == "tokens" else "/"
    sources = [
        {"name": name, "path": f"{data}/{name}{ending}", "weight": weight, **source_settings}
        for name, weight in WEIGHTS.items()
    ]
    packing = {"pack": {"length": SEQUENCE_LENGTH}} if workload == "tokens" else {}
    return {"seed": SEED, "epoch": "endless", "sources": sources, **packing}
