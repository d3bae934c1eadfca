"""Lance datasets. One version of a dataset is a shard, without its deleted rows.

The library runs in a worker. A piece lies in one fragment, and its `start` and `stop` are row numbers in the dataset.
"""

from __future__ import annotations

import hashlib
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import pyarrow as pa

from riffle import DataError, RecipeError
from riffle_server.formats.base import Ambiguous, Format, Piece, Scan, ScanWarning, Shard
from riffle_server.formats.columnar import stable_schema, typed_as
from riffle_server.formats.extras import require_extra
from riffle_server.formats.options import bad_option, choice_option
from riffle_server.formats.tensors import batch_rows, cut_rows
from riffle_server.storage.shard_folder import ShardFolder
from riffle_server.workers.pool import POOL

_COPY = "Write a copy, as with `lance.write_dataset(lance.dataset(old), new)`."
_FRAGMENT_BYTES = 1024  # about what the facts of one take in memory


def find_manifest(names: Iterable[str], version: int | None, path: str) -> tuple[int, str]:
    """The number and file of `version`, or of the latest. Newer writers count down from 2^64, to list it first."""
    matches = filter(None, (re.fullmatch(r"_versions/([0-9]{1,20})\.manifest", name) for name in names))
    manifests = {(1 << 64) - 1 - int(it[1]) if len(it[1]) == 20 else int(it[1]): it[0] for it in matches}
    if not manifests:
        raise DataError(f"Lance dataset {path} has no manifest in _versions. Copy it again.")
    if version is not None and version not in manifests:
        raise Ambiguous(
            f"Lance dataset {path} has no version {version}, but versions {min(manifests)} to {max(manifests)}. "
            "Correct `version`, or if a run began with it, go on with the latest by `accept_changes: [data]`."
        )
    version = max(manifests) if version is None else version
    return version, manifests[version]


class Lance(Format):
    name = "lance"
    option_names = ("version", "blobs")

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self.stated_version = self.options.get("version")
        if self.stated_version is not None and type(self.stated_version) is not int:
            raise bad_option(self, "version", "a whole number, such as 3")
        self._warns = choice_option(self, "blobs", "warn", "skip") == "warn"

    def scan(self, shard: Shard) -> Scan:
        folder = _folder(shard)
        version, name = find_manifest(folder.members, self.stated_version, folder.path)
        stored, fragments = _describe(folder, version, name)
        # Such a value may name any file or URL, and data never chooses what a server reads.
        blobs = [field.name for field in stored if _has_blobs(field)]
        schema = stable_schema(folder, pa.schema(field for field in stored if field.name not in blobs))
        least_row_bytes, pieces = sum(_fixed_bytes(field.type) for field in schema), []
        for fragment in fragments:
            size, first = _stored_bytes(folder, fragment, version), fragment["first"]
            try:
                row_bytes = max(size // max(fragment["stored_rows"], 1), least_row_bytes)
                cut = cut_rows(
                    fragment["rows"], row_bytes, max(size, 1 << 30)
                )  # its encodings can rightly pass any ratio
            except ValueError as error:
                raise DataError(f"{folder.path} cannot be read as Lance: {error}. Write it again.") from None
            pieces += [piece._replace(start=first + piece.start, stop=first + piece.stop) for piece in cut]
        text = "Left out {}, which holds Lance's blob type. The format's option `blobs: skip` ends this warning."
        warnings = [ScanWarning(text.format(column)) for column in blobs if self._warns]
        manifest = folder.member(name)
        digest = hashlib.sha256(manifest.read(0, manifest.size)).digest()
        return Scan.of(schema, pieces, {"version": version, "manifest": name}, digest, warnings=warnings)

    def read(self, shard: Shard, scan: Scan, piece: Piece, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        folder, version, manifest = _folder(shard), scan.details["version"], scan.details["manifest"]
        _, fragments = _describe(folder, version, manifest)
        fragment = fragments[bisect_right(fragments, piece.start, key=itemgetter("first")) - 1]
        files = {name: folder.member(name) for name in (manifest, *fragment["files"])}
        rows = fragment["id"], piece.start - fragment["first"], piece.rows, batch_rows(piece), list(columns)
        for data in POOL.stream(_read_rows, (files, _where(folder, version), *rows), shard=folder.path):
            yield from (typed_as(scan.schema, batch) for batch in pa.ipc.open_stream(data))


def _folder(shard: Shard) -> ShardFolder:
    require_extra("lance", "lance", "Lance datasets")
    if not isinstance(shard.file, ShardFolder):
        raise RecipeError(f"{shard.file.path} is a file. Name the folder of a Lance dataset, which holds _versions.")
    return shard.file


def _where(folder: ShardFolder, version: int) -> tuple[int, str, str]:
    return version, ascii((folder.path, folder.info.version)), folder.path


def _describe(folder: ShardFolder, version: int, manifest: str) -> tuple[pa.Schema, list[dict[str, Any]]]:
    def make() -> tuple[pa.Schema, list[dict[str, Any]]]:
        arguments = {manifest: folder.member(manifest)}, *_where(folder, version)
        schema, fragments = POOL.run(_describe_in_worker, arguments, shard=folder.path)
        first = 0
        for fragment in fragments:
            fragment["first"], first = first, first + fragment["rows"]
        return pa.ipc.read_schema(schema), fragments

    return folder.memo(f"lance {version}", make, lambda found: len(found[1]) * _FRAGMENT_BYTES)


def _stored_bytes(folder: ShardFolder, fragment: Mapping[str, Any], version: int) -> int:
    if fragment["is_elsewhere"]:
        raise Ambiguous(f"Lance dataset {folder.path} has files outside its folder, as a shallow clone does. {_COPY}")
    for name, size in fragment["files"].items():
        if name not in folder.members or size not in (None, 0, folder.members[name].size):
            raise DataError(
                f"{folder.path}/{name} is {'of another size' if name in folder.members else 'missing'}, but version "
                f"{version} of its Lance dataset lists it. Restore it."
            )
    return sum(folder.members[name].size for name in fragment["files"])


def _has_blobs(field: pa.Field) -> bool:
    name = (
        getattr(field.type, "extension_name", None) or (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    )
    return name.startswith("lance.blob") or any(_has_blobs(field.type.field(i)) for i in range(field.type.num_fields))


def _fixed_bytes(kind: pa.DataType) -> int:
    """What a value takes at least, however well it was compressed."""
    if pa.types.is_fixed_size_list(kind):
        return int(kind.list_size * _fixed_bytes(kind.value_type))
    if isinstance(kind, pa.BaseExtensionType):
        return _fixed_bytes(kind.storage_type)
    return kind.bit_width // 8 if pa.types.is_primitive(kind) else 0


def _describe_in_worker(*arguments: Any) -> tuple[pa.Buffer, list[dict[str, Any]]]:
    from riffle_server.formats.tables.lance_library import describe

    return describe(*arguments)


def _read_rows(*arguments: Any) -> Iterator[pa.Buffer]:
    from riffle_server.formats.tables.lance_library import read_rows

    return read_rows(*arguments)
