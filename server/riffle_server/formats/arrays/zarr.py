"""Zarr stores of versions 2 and 3. A store is a shard, and its arrays that share a first dimension are the columns.

The files that a piece needs are found here, and decoded in a worker. A piece's `start` and `stop` are row numbers.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from riffle import DataError, RecipeError
from riffle_server.formats.arrays.named_arrays import check_names, choose_columns, cut_at_chunks, is_named, names_option
from riffle_server.formats.base import Ambiguous, Format, Piece, Scan, ScanWarning, Shard
from riffle_server.formats.extras import require_extra
from riffle_server.formats.limits import MAX_COLUMNS, MAX_ROW_BYTES, READ_BATCH_BYTES
from riffle_server.formats.options import bad_option, choice_option
from riffle_server.formats.tensors import batch_rows, spans
from riffle_server.order.constants import DIGEST_SAMPLE_BYTES
from riffle_server.storage.files import File
from riffle_server.storage.shard_folder import ShardFolder
from riffle_server.workers.pool import POOL

EPISODE = "episode"  # the column that `episode_ends` gives
LONE = "array"  # the column of a store that is one array
_MAX_METADATA_BYTES = 64 << 20
_REQUESTS_AT_ONCE = 16


class _Array(NamedTuple):
    folder: str  # empty, or ending in a slash
    metadata: dict[str, Any]  # without attributes
    attributes: Mapping[str, Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.metadata["shape"])

    @property
    def first_dimension(self) -> object:
        """Its name, as xarray writes it."""
        return (self.metadata.get("dimension_names") or self.attributes.get("_ARRAY_DIMENSIONS") or [None])[0]


class Zarr(Format):
    name = "zarr"
    option_names = ("arrays", "episode_ends", "absent_chunks")

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self._names, self._absent = names_option(self, "arrays"), choice_option(self, "absent_chunks", "warn", "fill")
        self._ends = names_option(self, "episode_ends")
        if len(self._ends) > 1:
            raise bad_option(self, "episode_ends", "the name of one array")

    def scan(self, shard: Shard) -> Scan:
        store = _store(shard)
        arrays = _find_arrays(store)
        check_names(self._names, list(arrays), store.path, "arrays")
        texts = {name: json.dumps(array.metadata) for name, array in arrays.items()}
        facts = POOL.run(_describe, (texts, store.path), shard=store.path)
        chosen, warnings = self._choose(arrays, facts, store.path)
        layouts, digest = {}, hashlib.sha256()
        for name in self._ends + chosen:
            if name not in arrays or "fault" in facts[name]:
                raise Ambiguous(
                    facts.get(name, {}).get("fault", f"{store.path} has no array {name!r} of episode ends.")
                )
            layouts[name] = {"folder": arrays[name].folder, "metadata": texts[name], "shape": arrays[name].shape}
            layouts[name] |= {key: facts[name][key] for key in ("files", "chunks", "key")}
            digest.update(texts[name].encode())
        rows = arrays[chosen[0]].shape[0]
        sizes = {name: math.prod(arrays[name].shape[1:]) * facts[name]["item_bytes"] for name in chosen}
        steps = [(sizes[name], max(min(facts[name]["chunks"][0], rows), 1)) for name in chosen]
        stored = sum(info.size for info in store.members.values())
        try:
            pieces = cut_at_chunks(rows, steps, max(stored, 1 << 30))  # absent chunks take no room
        except ValueError as error:
            raise DataError(f"{store.path} cannot be read as Zarr: {error}. Write it again.") from None
        for name in chosen:
            warnings += self._examine(store, name, arrays[name], layouts[name], digest)
        schema = pa.schema({name: facts[name]["type"] for name in chosen})
        if self._ends:
            digest.update(self._episode_ends(store, layouts, rows, chosen).tobytes())
            schema = schema.append(pa.field(EPISODE, pa.int64()))
        return Scan.of(schema, pieces, {"arrays": layouts, "rows": rows}, digest.digest(), warnings=warnings)

    def read(self, shard: Shard, scan: Scan, piece: Piece, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        store, layouts = _store(shard), scan.details["arrays"]
        stored = {name: layouts[name] for name in columns if not (self._ends and name == EPISODE)}
        for start, stop in spans(piece.start, piece.stop, batch_rows(piece, 8 * READ_BATCH_BYTES)):
            found = _read(store, stored, start, stop) if stored else {}
            if len(stored) < len(columns):
                ends = self._episode_ends(store, layouts, scan.details["rows"], ())
                found[EPISODE] = pa.array(ends.searchsorted(np.arange(start, stop), "right"), pa.int64())
            batch, length = pa.record_batch(found), batch_rows(piece)
            yield from (batch.slice(first, length) for first in range(0, len(batch), length))

    def _choose(
        self, arrays: Mapping[str, _Array], facts: Mapping[str, Any], path: str
    ) -> tuple[list[str], list[ScanWarning]]:
        names = [name for name in arrays if is_named(name, self._names) or not self._names]
        shapes = {name: (arrays[name].shape, facts[name].get("item_bytes", 1)) for name in names}
        for name in self._ends:
            shapes.pop(name, None)
        largest = max(shapes, key=lambda name: math.prod(shapes[name][0]) * shapes[name][1], default=None)
        if not self._names and largest and (dimension := arrays[largest].first_dimension):
            # Coordinates such as latitude are no columns, even if they happen to be as long.
            shapes = {name: it if arrays[name].first_dimension == dimension else ((), 1) for name, it in shapes.items()}
        try:
            chosen, warnings = choose_columns(shapes, self._names, path, "arrays", whole="")
        except Ambiguous as error:
            raise Ambiguous(f"{error}{self._offer(arrays)}") from None
        if not chosen:
            raise DataError(f"{path} has no array of rows. Write or copy it again.")
        return chosen, [warning._replace(text=warning.text + self._offer(arrays)) for warning in warnings]

    def _offer(self, arrays: Mapping[str, _Array]) -> str:
        name = next((name for name in arrays if name.endswith("episode_ends") and not self._ends), None)
        return f" For a column {EPISODE!r}, set the format's option `episode_ends: {json.dumps(name)}`." if name else ""

    def _examine(
        self, store: ShardFolder, name: str, array: _Array, layout: Mapping[str, Any], digest: Any
    ) -> Iterator[ScanWarning]:
        """Also adds samples of the array's files to the digest, which has the names and sizes of all."""
        key = re.compile(re.escape(array.folder + layout["key"]).replace(r"\{\}", "[0-9]+"))
        files = sorted(filter(key.fullmatch, store.members))
        for file in map(store.member, dict.fromkeys([files[0], files[len(files) // 2], files[-1]] if files else [])):
            digest.update(file.read(0, min(file.size, DIGEST_SAMPLE_BYTES)))
        expected = math.prod(-(-size // step) for size, step in zip(array.shape, layout["files"], strict=True))
        if len(files) < expected and self._absent == "warn":
            yield ScanWarning(
                f"Some chunks of {name} have no file, and are read as its fill value. Zarr stores them that way, "
                "but an unfinished copy looks the same. If it is whole, set the format's option `absent_chunks: fill`.",
                name,
            )
        if not self._names and any(key in array.attributes for key in ("scale_factor", "add_offset")):
            text = f"{name} comes as it is stored, without its scale_factor and add_offset. To end this warning, name "
            yield ScanWarning(f"{text}the columns in the format's option `arrays`.", name)

    def _episode_ends(self, store: ShardFolder, layouts: Mapping[str, Any], rows: int, columns: Sequence[str]) -> Any:
        [name] = self._ends

        def read() -> Any:
            shape = layouts[name]["shape"]
            column = _read(store, {name: layouts[name]}, 0, shape[0])[name] if shape else pa.nulls(0)
            ends = column.to_numpy().astype("<i8") if pa.types.is_integer(column.type) else np.array([-1])
            if (np.diff(ends, prepend=0) < 0).any() or (ends[-1] if len(ends) else 0) != rows:
                raise Ambiguous(
                    f"array {name!r} of {store.path} does not hold where episodes end: rising row numbers, the last of "
                    f"them {rows:,}. Correct the format's option `episode_ends`."
                )
            return ends

        if EPISODE in columns:
            raise Ambiguous(f"{store.path} has a column {EPISODE!r} already. Remove the option `episode_ends`.")
        return store.memo(f"zarr ends {name} {rows}", read, lambda ends: ends.nbytes)


def _store(shard: Shard) -> ShardFolder:
    require_extra("zarr", "zarr", "Zarr stores")
    if not isinstance(shard.file, ShardFolder):
        raise RecipeError(
            f"{shard.file.path} is a file. Name the folder of a Zarr store, and unzip one that is zipped."
        )
    return shard.file


def _find_arrays(store: ShardFolder) -> dict[str, _Array]:
    names = sorted(name for name in store.members if name.rpartition("/")[2] in ("zarr.json", ".zarray"))
    if len(names) > MAX_COLUMNS:
        raise DataError(f"{store.path} has over {MAX_COLUMNS:,} arrays and groups. Store samples as rows of a few.")
    arrays = {}
    for name in names:
        folder, metadata = name[: name.rfind("/") + 1], _json(store.member(name))
        attributes = metadata.pop("attributes", None) or {}
        if name.endswith(".zarray") and f"{folder}.zattrs" in store.members:
            attributes = _json(store.member(f"{folder}.zattrs"))
        if metadata.get("node_type") != "group":
            shape = metadata.get("shape")
            if not (isinstance(shape, list) and all(type(size) is int and size >= 0 for size in shape)):
                raise DataError(f"{store.member(name).path} is damaged: it states no shape. Write or copy it again.")
            arrays[folder.rstrip("/") or LONE] = _Array(folder, metadata, attributes)
    return arrays


def _json(file: File) -> dict[str, Any]:
    try:
        if isinstance(document := json.loads(file.read(0, min(file.size, _MAX_METADATA_BYTES)).to_pybytes()), dict):
            return document
    except (ValueError, RecursionError):
        pass
    raise DataError(f"{file.path} is damaged: it is not Zarr's metadata. Write or copy it again.")


def _read(store: ShardFolder, layouts: Mapping[str, Any], start: int, stop: int) -> dict[str, pa.Array]:
    """A file that is one chunk is fetched here, beside the others. One of many chunks is read by range."""
    chunks: dict[str, dict[str, Any]] = {}
    for name, layout in layouts.items():
        if math.prod(layout["chunks"]) > 4 * MAX_ROW_BYTES:
            raise DataError(f"array {name!r} of {store.path} has chunks of over 4 GiB. Write it with smaller ones.")
        step, *others = layout["files"]
        across = (range(-(-size // each)) for size, each in zip(layout["shape"][1:], others, strict=True))
        keys = itertools.starmap(
            layout["key"].format, itertools.product(range(start // step, -(-stop // step)), *across)
        )
        folder = layout["folder"]
        chunks[name] = {key: store.member(folder + key) for key in keys if folder + key in store.members}
    whole = [(name, key) for name, it in layouts.items() if it["files"] == it["chunks"] for key in chunks[name]]
    files = [chunks[name][key] for name, key in whole]
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "zarr") as pool:
        fetched = (map if all(file.is_local for file in files) else pool.map)(lambda it: it.read(0, it.size), files)
        for (name, key), data in zip(whole, fetched, strict=True):
            chunks[name][key] = data
    work = {name: (layout["metadata"], chunks[name]) for name, layout in layouts.items()}
    return POOL.run(_decode, (work, start, stop, store.path), shard=store.path)


def _describe(metadata: Mapping[str, str], path: str) -> dict[str, dict[str, Any]]:
    from riffle_server.formats.arrays.zarr_library import describe

    return describe(metadata, path)


def _decode(work: Mapping[str, Any], start: int, stop: int, path: str) -> dict[str, pa.Array]:
    from riffle_server.formats.arrays.zarr_library import read_rows

    return {name: read_rows(metadata, chunks, start, stop, name, path) for name, (metadata, chunks) in work.items()}
