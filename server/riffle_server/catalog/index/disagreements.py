"""The warnings about a source's shards: what their scans said, and where they disagree.

Joining the shards would hide a disagreement behind nulls and lists of any length.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

import pyarrow as pa

from riffle_server.catalog.index.shards import ScannedShard
from riffle_server.formats.arrays.side_by_side import suggest_files
from riffle_server.formats.casting import tensor_shape
from riffle_server.formats.class_names import CLASSES
from riffle_server.formats.registry import is_built_in
from riffle_server.recipe.values import Source

_ARRAY_FORMATS = ("hdf5", "npy", "npz", "zarr")  # in tables and JSON, columns ordinarily come and go
_MOST_WARNINGS = 20  # of a source's scans, which may each say something else

Shape = tuple[int, ...]


def disagreements(source: Source, scanned: Sequence[ScannedShard], used: set[str]) -> Iterator[str]:
    """`used` holds the stored columns that the source reads."""
    shards = [shard for shard in scanned if shard.rows]
    of_arrays = all(shard.listed.format.name in _ARRAY_FORMATS for shard in shards)
    yield from islice(_scan_warnings(source, scanned, used), _MOST_WARNINGS)
    if advice := side_by_side_advice(shards):
        yield f'Source "{source.name}": each file gives rows of its own. {advice} If not, name their one `column`.'
    for column, by_numbering in _class_names(shards).items():
        if len(by_numbering) > 1 and _may_use(source, column, used):
            first, second, *_ = by_numbering.values()
            yield (
                f'Source "{source.name}": the classes of column `{column}` are {first}, but {second}, so one number '
                "may stand for two classes. Write the shards with one list of classes, or leave it out with `columns`."
            )
    for column, by_shape in _holders(shards).items():
        if not _may_use(source, column, used):
            continue
        start = f'Source "{source.name}": column `{column}`'
        holders = [name for names in by_shape.values() for name in names]
        if of_arrays and len(holders) < len(shards):
            yield (
                f"{start} is in only {len(holders):,} of {len(shards):,} shards, such as {holders[0]}. "
                "It is null in the rows of the others."
            )
        if len(fixed := [f"{list(shape)} in {names[0]}" for shape, names in by_shape.items() if shape]) > 1:
            yield f"{start} has rows of shape {fixed[0]}, but {fixed[1]}, so batches hold it as lists of any length."


def side_by_side_advice(shards: Sequence[ScannedShard]) -> str:
    """How to read .npy files as the columns of one table, if they look like that and no option has settled it."""
    formats = (shard.listed.format for shard in shards)
    if not all(each.name == "npy" and each.options.keys().isdisjoint({"column", "files"}) for each in formats):
        return ""
    return suggest_files({shard.listed.name: shard.rows for shard in shards})


def _class_names(shards: Sequence[ScannedShard]) -> dict[str, dict[str, str]]:
    """By column, and by each numbering of its classes: an example of that."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for shard in shards:
        if is_built_in(shard.listed.format.name):
            for column, (shown, numbering) in shard.scan.details.get(CLASSES, {}).items():
                found[column].setdefault(numbering, f"[{shown}] in {shard.listed.name}")
    return found


def _scan_warnings(source: Source, shards: Sequence[ScannedShard], used: set[str]) -> Iterator[str]:
    names: dict[str, list[str]] = defaultdict(list)
    for shard in shards:
        for text, column in shard.scan.warnings:
            if not column or _may_use(source, column, used):
                names[text].append(shard.listed.name)
    for text, (first, *others) in names.items():
        yield f'Source "{source.name}", {first}{f" and {len(others):,} more" if others else ""}: {text}'


def _may_use(source: Source, column: str, used: set[str]) -> bool:
    return "columns" not in source.stages or any(name == column or name.startswith(f"{column}.") for name in used)


def _holders(shards: Sequence[ScannedShard]) -> dict[str, dict[Shape, list[str]]]:
    """The names of shards, by column and by its shape there."""
    alike: dict[int, list[ScannedShard]] = defaultdict(list)
    for shard in shards:
        alike[id(shard.scan.schema)].append(shard)  # equal schemas are mostly one object
    holders: dict[str, dict[Shape, list[str]]] = defaultdict(lambda: defaultdict(list))
    if len(alike) > 1:
        for group in alike.values():
            names = [shard.listed.name for shard in group]
            for field in group[0].scan.schema:
                holders[field.name][_fixed_shape(field.type)] += names
    return holders


def _fixed_shape(kind: pa.DataType) -> Shape:
    if isinstance(kind, pa.FixedShapeTensorType):
        return tuple(tensor_shape(kind))
    return (kind.list_size, *_fixed_shape(kind.value_type)) if pa.types.is_fixed_size_list(kind) else ()
