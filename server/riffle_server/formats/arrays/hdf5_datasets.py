"""Chooses the datasets of an HDF5 file that are columns, and notes how each can be read."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from riffle import DataError, RecipeError
from riffle_server.formats.arrays.hdf5_chunks import can_undo
from riffle_server.formats.arrays.hdf5_files import load_h5py
from riffle_server.formats.arrays.named_arrays import check_names, choose_columns, is_named
from riffle_server.formats.limits import MAX_COLUMNS, MAX_ROW_BYTES
from riffle_server.formats.tensors import dtype_to_json
from riffle_server.storage.files import File

SMALL_CHUNK_BYTES = 4 << 10
MAX_SMALL_CHUNKS = 4096  # h5py is the quicker for more than this


@dataclass(frozen=True, slots=True)
class Dataset:
    """Facts about one dataset. It holds no h5py object."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk_rows: int  # 1 where any row can be read alone
    layout: Mapping[str, Any]  # for Scan.details: has "offset" if contiguous, "chunks" if chunked, neither for h5py

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def find_datasets(root: Any, file: File, names: Sequence[str]) -> dict[str, Dataset]:
    """The columns of the open file: those that `names` asks for, or else the clear choice."""
    h5py = load_h5py()
    links: list[tuple[bytes, int]] = []
    root.id.links.visit(lambda name, info: links.append((name, info.type)), info=True)
    if len(links) > MAX_COLUMNS:
        raise DataError(f"{file.path} has over {MAX_COLUMNS:,} datasets and groups. Store samples as rows of a few.")
    named = [(link.decode("utf-8", "backslashreplace"), link, kind) for link, kind in sorted(links)]
    check_names(names, [name for name, *_ in named], file.path, "datasets")
    found = {}
    for name, link, kind in named:
        if kind == h5py.h5l.TYPE_SOFT or (names and not is_named(name, names)):
            continue  # a soft link is a second name, and could lead through another file
        if kind != h5py.h5l.TYPE_HARD:
            raise _elsewhere(file, name)
        member = h5py.h5o.open(root.id, link)
        if isinstance(member, h5py.h5d.DatasetID) and member.shape:
            found[name] = member
    shapes = {name: (member.shape, member.dtype.itemsize) for name, member in found.items()}
    chosen = choose_columns(shapes, names, file.path, "hdf5", "datasets")
    return {name: _describe(h5py.Dataset(found[name]), name, file, root.userblock_size) for name in chosen}


def _describe(dataset: Any, name: str, file: File, user_block: int) -> Dataset:
    h5py = load_h5py()
    settings = dataset.id.get_create_plist()
    if settings.get_layout() == h5py.h5d.VIRTUAL or settings.get_external_count():
        raise _elsewhere(file, name)
    filters = [settings.get_filter(place)[0] for place in range(settings.get_nfilters())]
    for code in filters:
        if not h5py.h5z.filter_avail(code):
            raise RecipeError(f"dataset {name!r} of {file.path} needs HDF5 filter {code}. Try: pip install hdf5plugin")
    shape, dtype, chunks = dataset.shape, dataset.dtype, dataset.chunks
    chunk_bytes = math.prod(chunks) * dtype.itemsize if chunks else 0
    if chunk_bytes > 4 * MAX_ROW_BYTES:
        raise DataError(f"dataset {name!r} of {file.path} has chunks of over 4 GiB. Write it with smaller ones.")

    size, layout = math.prod(shape) * dtype.itemsize, {}
    # Where the types differ, as for padded strings or 12-bit integers, h5py converts the stored bytes.
    if not dtype.hasobject and dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True):
        plain = {"dtype": dtype_to_json(dtype), "shape": list(shape[1:])}
        if not chunks:
            if dataset.id.get_storage_size() == size and (offset := dataset.id.get_offset()) is not None:
                if offset + size > file.size:
                    raise ValueError(f"dataset {name!r} ends after the file does")
                layout = {**plain, "offset": offset, "row_bytes": size // max(shape[0], 1)}
        elif (
            can_undo(filters)
            and dtype.kind in "biufc"
            and (chunk_bytes >= SMALL_CHUNK_BYTES or size <= chunk_bytes * MAX_SMALL_CHUNKS)
            and not user_block  # versions of HDF5 disagree on whether the offsets of chunks count it
            and hasattr(dataset.id, "chunk_iter")
        ):
            fill = np.array(dataset.fillvalue, dtype).tobytes().hex()
            layout = {**plain, "chunks": list(chunks), "filters": filters, "fill": fill, "item_bytes": dtype.itemsize}
    return Dataset(shape, dtype, max(min(chunks[0], shape[0]), 1) if chunks else 1, layout)


def _elsewhere(file: File, name: str) -> DataError:
    return DataError(
        f"{name!r} in {file.path} is kept in other files, which are never read in its place. Copy its data into the "
        "file, or leave it out by naming the others: `format: {name: hdf5, datasets: [NAME, ...]}`."
    )
