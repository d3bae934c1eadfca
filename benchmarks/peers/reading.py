"""Plain readers of the workloads' files, for conversions and for peers that leave reading to their users."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workloads import SEQUENCE_LENGTH


def shards(folder: Path | str) -> list[str]:
    return sorted(str(path) for path in Path(folder).iterdir())


def text_rows(shard: str) -> list[dict[str, Any]]:
    import pyarrow.parquet as pq

    return pq.read_table(shard).to_pylist()


def array_rows(shard: str) -> Iterator[dict[str, Any]]:
    import h5py

    with h5py.File(shard) as file:
        for number, row in zip(file["id"][:].tolist(), file["x"], strict=True):
            yield {"id": number, "x": row}


def mapped_tokens(data: Path | str, source: str) -> np.ndarray:
    return np.asarray(np.memmap(f"{data}/{source}.bin", np.uint16, "r"))  # the memmap class indexes more slowly


def fixed_cuts(tokens: np.ndarray) -> np.ndarray:
    return tokens[: len(tokens) - len(tokens) % SEQUENCE_LENGTH].reshape(-1, SEQUENCE_LENGTH)


def document_edges(data: Path | str, source: str) -> np.ndarray:
    """Document k is tokens edges[k] to edges[k + 1]."""
    index = f"{data}/{source}.idx"
    count = int(np.fromfile(index, "<u8", 1, offset=18)[0])
    return np.r_[0, np.fromfile(index, "<i4", count, offset=34).cumsum(dtype=np.int64)]


def forever(epoch: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from epoch


def worker_options(workers: int) -> dict[str, Any]:
    """For a PyTorch DataLoader, whose workers would otherwise start again in each epoch."""
    return {"num_workers": workers, "persistent_workers": workers > 0}


def digest(tokens: Any) -> str:
    return hashlib.sha256(np.asarray(tokens, np.int64).tobytes()).hexdigest()[:16]
