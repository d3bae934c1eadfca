"""Chooses the datasets of an HDF5 file that are columns, and notes how each can be read."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from riffle import DataError, RecipeError
from riffle_server.formats.arrays.hdf5_chunks import can_undo
from riffle_server.formats.arrays.hdf5_files import load_h5py
from riffle_server.formats.arrays.named_arrays import check_names, choose_columns, is_named
from riffle_server.formats.base import Ambiguous, ScanWarning
from riffle_server.formats.limits import MAX_COLUMNS, MAX_ROW_BYTES
from riffle_server.formats.tensors import dtype_to_json
from riffle_server.storage.files import File

SMALL_CHUNK_BYTES = 4 << 10
MAX_SMALL_CHUNKS = 4096  # h5py is the quicker for more than this

Links = dict[str, tuple[bytes, int]]  # by name: a link's path in the file, and its type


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


class Choice(NamedTuple):
    """The options that say which datasets are read, and as what."""

    names: Sequence[str]  # of datasets or groups, below each of `groups`
    groups: Sequence[str]  # patterns. With none, the file is one table
    sample: str


def find_tables(root: Any, file: File, choice: Choice) -> tuple[dict[str, dict[str, Dataset]], list[ScanWarning]]:
    """The columns of each chosen group of the open file, or else of its root, whose name is empty."""
    links: list[tuple[bytes, int]] = []
    root.id.links.visit(lambda name, info: links.append((name, info.type)), info=True)
    if len(links) > MAX_COLUMNS:
        raise DataError(f"{file.path} has over {MAX_COLUMNS:,} datasets and groups. Store samples as rows of a few.")
    named = {link.decode("utf-8", "backslashreplace"): (link, kind) for link, kind in sorted(links)}
    tables, warnings = {}, []
    for group, members in (_in_groups(named, choice.groups, file) if choice.groups else {"": named}).items():
        tables[group], found = _find_columns(root, file, group, members, choice)
        warnings += found
    return tables, list(dict.fromkeys(warnings))


def _in_groups(links: Links, patterns: Sequence[str], file: File) -> dict[str, Links]:
    """What lies below each group that a pattern matches. Groups come in order, with demo_2 before demo_10."""
    groups: dict[str, Links] = defaultdict(dict)
    for pattern in patterns:
        wanted, is_found = pattern.split("/"), False
        for name, link in links.items():
            *group, below = name.split("/", len(wanted))
            if len(group) == len(wanted) and all(map(fnmatchcase, group, wanted)):
                groups["/".join(group)][below], is_found = link, True
        if not is_found:
            present = sorted({name.rpartition("/")[0] for name in links} - {""}, key=lambda name: name.count("/"))
            raise Ambiguous(
                f"{file.path} has no group that matches {pattern!r}. It has: {', '.join(present[:20]) or 'none'}. "
                "Correct the format's option `groups`."
            )
    order = sorted(groups, key=lambda name: (re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name))
    return {name: groups[name] for name in order}


def _find_columns(
    root: Any, file: File, group: str, links: Links, choice: Choice
) -> tuple[dict[str, Dataset], list[ScanWarning]]:
    """Those that the choice names, or else the clear choice."""
    h5py, names = load_h5py(), choice.names
    prefix, place = (f"{group}/", f"group {group!r} of {file.path}") if group else ("", file.path)
    check_names(names, list(links), place, "datasets")
    found = {}
    for name, (link, kind) in links.items():
        if kind == h5py.h5l.TYPE_SOFT or (names and not is_named(name, names)):
            continue  # a soft link is a second name, and could lead through another file
        if kind != h5py.h5l.TYPE_HARD:
            raise _elsewhere(file, prefix + name)
        member = h5py.h5o.open(root.id, link)
        if isinstance(member, h5py.h5d.DatasetID) and member.shape is not None:
            found[name] = member
    one_row = () if choice.sample == "row" else (1,)
    shapes = {name: ((*one_row, *member.shape), member.dtype.itemsize) for name, member in found.items()}
    chosen, warnings = choose_columns(shapes, names, place, "datasets", "group" if group else "file")
    datasets = {name: _describe(h5py.Dataset(found[name]), prefix + name, file, root.userblock_size) for name in chosen}
    if one_row:
        datasets = {name: replace(it, shape=shapes[name][0], chunk_rows=1) for name, it in datasets.items()}
    return datasets, warnings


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
    if shape and not dtype.hasobject and dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True):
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
    layout |= {"path": name, "rows": shape[0] if shape else None}
    return Dataset(shape, dtype, max(min(chunks[0], shape[0]), 1) if chunks else 1, layout)


def _elsewhere(file: File, name: str) -> Ambiguous:
    return Ambiguous(
        f"{name!r} in {file.path} is kept in other files, which are never read in its place. Copy its data into the "
        "file, or leave it out by naming the others: `format: {name: hdf5, datasets: [NAME, ...]}`."
    )
