"""Notes where the shards of one source disagree. Joining them would hide it behind nulls and lists of any length."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import pyarrow as pa

from riffle_server.catalog.index.shards import ScannedShard
from riffle_server.formats.casting import tensor_shape
from riffle_server.recipe.values import Source

_ARRAY_FORMATS = ("hdf5", "npy", "npz")  # in tables and JSON, columns ordinarily come and go

Shape = tuple[int, ...]


def disagreements(source: Source, scanned: Sequence[ScannedShard]) -> Iterator[str]:
    shards = [shard for shard in scanned if shard.rows]
    of_arrays = all(shard.listed.format.name in _ARRAY_FORMATS for shard in shards)
    kept = {old for _, old in source.columns or ()}
    for column, by_shape in _holders(shards).items():
        if kept and column not in kept and not (source.templates or source.where):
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
