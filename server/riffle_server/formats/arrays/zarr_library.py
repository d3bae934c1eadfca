"""What worker processes do with the `zarr` library. It sees one array at a time, and only the given files."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.storage import MemoryStore

from riffle import DataError, RiffleError
from riffle_server.formats.tensors import arrow_type, to_arrow
from riffle_server.storage.files import File

Chunks = Mapping[str, File | pa.Buffer]  # by key, below the array's folder


class _Store(MemoryStore):  # type: ignore[misc]
    """Gives an array's chunks. One that is a File is read by range."""

    def __init__(self, chunks: Chunks, is_blosc: bool) -> None:
        super().__init__(read_only=True)
        self._chunks, self._is_blosc = chunks, is_blosc

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        if (chunk := self._chunks.get(key)) is None:
            return None
        start, stop = 0, chunk.size
        if isinstance(byte_range, RangeByteRequest):
            start, stop = byte_range.start, byte_range.end
        elif isinstance(byte_range, OffsetByteRequest):
            start = byte_range.offset
        elif isinstance(byte_range, SuffixByteRequest):
            start = stop - byte_range.suffix
        if not 0 <= start < stop <= chunk.size:
            raise ValueError(f"chunk {key} is cut short")
        data = (chunk.read(start, stop) if isinstance(chunk, File) else chunk[start:stop]).to_pybytes()
        if self._is_blosc and data[12:16] != stop.to_bytes(4, "little"):
            raise ValueError(f"chunk {key} is cut short")  # Blosc would read past its end
        return prototype.buffer.from_bytes(data)


def describe(metadata: Mapping[str, str], path: str) -> dict[str, dict[str, Any]]:
    """Facts about each array, or why it cannot be read under "fault"."""
    found: dict[str, dict[str, Any]] = {}
    for name, text in metadata.items():
        try:
            with _reporting_damage(name, path):
                array = _open(text, {})
                found[name] = {
                    "type": _arrow_type(array),
                    "item_bytes": array.dtype.itemsize,
                    "chunks": array.chunks,
                    "files": array.shards or array.chunks,
                    "key": array.metadata.encode_chunk_key((0,) * array.ndim).replace("0", "{}", array.ndim),
                }
        except DataError as error:
            found[name] = {"fault": str(error)}
    return found


def read_rows(metadata: str, chunks: Chunks, start: int, stop: int, name: str, path: str) -> pa.Array:
    with _reporting_damage(name, path):
        array = _open(metadata, chunks)
        rows = np.asarray(array[start:stop])
        return to_arrow(rows.astype(object) if rows.dtype.kind == "T" else rows, _arrow_type(array))


def _open(metadata: str, chunks: Chunks) -> Any:
    document = json.loads(metadata)
    codecs = json.dumps([document.get(key) for key in ("filters", "compressor", "codecs")])
    if re.search("pickle", codecs, re.IGNORECASE):
        raise ValueError("it holds pickles, which are never loaded")
    last = document.get("compressor") or document.get("codecs", [{}])[-1]
    store = _Store(chunks, is_blosc=last.get("id", last.get("name")) == "blosc")
    with warnings.catch_warnings(action="ignore"):  # of types and codecs that other Zarr libraries may lack
        return zarr.Array.from_dict(zarr.storage.StorePath(store), document)


def _arrow_type(array: Any) -> pa.DataType:
    dtype = array.dtype
    if dtype.kind not in "OT":
        return arrow_type(dtype, array.shape[1:])
    is_text = dtype.kind == "T"
    variable = np.dtype(object, metadata={"vlen": str if is_text else bytes})
    return arrow_type(variable, array.shape[1:], pa.string() if is_text else pa.binary())


@contextmanager
def _reporting_damage(name: str, path: str) -> Iterator[None]:
    try:
        yield
    except (RiffleError, MemoryError):
        raise
    except Exception as error:  # each codec has errors of its own
        raise DataError(
            f"array {name!r} of {path} cannot be read: {str(error).rstrip('.')}. Write or copy it again, or leave it "
            "out by naming the others: `format: {name: zarr, arrays: [NAME, ...]}`."
        ) from None
