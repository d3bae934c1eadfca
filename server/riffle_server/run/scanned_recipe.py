"""One split of one recipe as it was scanned: its sources, their shares, and the columns that batches have."""

from __future__ import annotations

import json
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from riffle import RecipeError
from riffle._wire.columns import as_array
from riffle_server.catalog.bucketing import bucket_edges
from riffle_server.catalog.catalog import Found
from riffle_server.catalog.index import records
from riffle_server.catalog.index.clips import conform_clips
from riffle_server.catalog.index.row_ids import FirstRowIds, first_row_ids
from riffle_server.catalog.index.snapshot import Snapshot
from riffle_server.catalog.lazy.row_bytes import check_named_bytes
from riffle_server.catalog.lazy.snapshot import LazySnapshot
from riffle_server.catalog.leaves import leaves_of
from riffle_server.catalog.runners.tasks import Progress
from riffle_server.catalog.weights import Shares, Stated, Weigher
from riffle_server.formats.schema import WRITTEN_AS_TEXT, TypeConflict, conform, join_schemas
from riffle_server.order import constants
from riffle_server.order.keys import Ints, hash_one, key
from riffle_server.order.runs import NOTHING, Runs
from riffle_server.order.shares import normalised
from riffle_server.order.timeline import Weighting
from riffle_server.order.window import ROW_BITS, ROW_MASK, UNSHUFFLED
from riffle_server.recipe.values import Group, Recipe, Source
from riffle_server.run.paces import windows_at_once
from riffle_server.run.sample_sizes import MEASURED_ROWS, SampleSize, measure
from riffle_server.run.seen import Seen
from riffle_server.stages.clips import ClipsStage
from riffle_server.stages.columns import ColumnsStage
from riffle_server.stages.editing.loose_files import LooseFiles
from riffle_server.stages.editing.names import written_name
from riffle_server.stages.editing.row_set import RowSet
from riffle_server.stages.registry import STAGES
from riffle_server.stages.rows import ROW_ID, Mask, shards_and_rows
from riffle_server.stages.samples import SampleBatch, SampleContext, SampleStage
from riffle_server.stages.tokens.packer import Packer, as_companion, narrowest_type, packed_schema
from riffle_server.storage.access import Storage
from riffle_server.storage.file_list import FileList, FileListInfo
from riffle_server.storage.secrets import redact_path


class ScannedRecipe:
    """Sources are numbered in the recipe's order, and leaves, subsets and blocks through all sources.

    Without `partition` and `buckets`, each source is one leaf and one subset. Threads may share it.
    """

    def __init__(
        self, recipe: Recipe, split: str, found: Found, evaluation: bool = False, progress: Progress | None = None
    ) -> None:
        self.recipe, self.split, self.evaluation = recipe, split, evaluation
        self.sources, self.snapshots = found.sources, found.snapshots
        self.bucket_edges = bucket_edges(recipe, found.snapshots)  # the upper one of each
        if self.bucket_edges:
            self.recipe = replace(recipe, bucket_edges=self.bucket_edges[:-1])
            self.snapshots = tuple(snapshot.in_buckets(self.bucket_edges[:-1]) for snapshot in found.snapshots)
        self.leaves = leaves_of(self.sources, self.snapshots)
        self.subsets = [subset for leaf in self.leaves for subset in leaf.subsets]
        self._first_subsets = np.searchsorted([each.source for each in self.subsets], range(len(self.sources) + 1))
        self.weigher = Weigher(recipe, found, self.leaves)
        self.sizes = np.array([subset.samples for subset in self.subsets], np.int64)
        self.first_blocks = np.cumsum([0, *(snapshot.block_count for snapshot in self.snapshots)])
        self.lazy = {number: each for number, each in enumerate(self.snapshots) if isinstance(each, LazySnapshot)}
        if self.first_blocks[-1] >> (ROW_BITS - 1):
            raise RecipeError(
                f"{recipe.name}: its lazy sources may have more blocks than Riffle can number. Raise "
                "`shuffle: {window: ...}` to 32MiB or more, or read fewer files."
            )
        self.seen = Seen(found, self.snapshots, self.subsets, evaluation, progress or Progress())
        self.shares = self._each_in_turn() if evaluation else self.weigher.shares()
        self.schedule = [] if evaluation else self.weigher.schedule()
        self.sample_stages = list(_sample_stages(found, evaluation))
        self.changing_stages = [stage for stage in self.sample_stages if stage.changes_samples]
        self.makes_fillers = any(stage.makes_fillers for stage in self.sample_stages)
        self.withheld = [self._withheld(source) for source in range(len(self.sources))]
        self._shards = {each.key: each for each in found.shards}
        loaded = (each.value for by_source in found.loaded.values() for each in by_source.values())
        self.row_sets = list(dict.fromkeys(each for each in loaded if isinstance(each, RowSet)))
        self.notes = [*found.notes, *(note for stage in self.sample_stages for note in stage.notes)]
        self.notes += [*self.weigher.notes, *self.seen.notes]
        if empty := [source.name for source in self.sources if source.name in self.shares.left_out]:
            self.notes.append(f"Left out, because `where` or `splits` leaves no rows: {', '.join(empty)}.")
        self._small_source_rows = lru_cache(16)(lambda source: list(self._rows(source, 0, False)))

    def _withheld(self, source: int) -> Runs:
        rows = Runs.union(stage.withheld(source) for stage in self.sample_stages) if self.sample_stages else NOTHING
        clips = ClipsStage.of(self.sources[source])
        return clips.holding(rows) if clips else rows

    @cached_property
    def identity(self) -> bytes:
        """Equal for two servers exactly when they would give the same batches."""
        recipe = replace(
            self.recipe, name="", top=_without_places(self.recipe.top), notes=(), accept_changes=frozenset()
        )
        fingerprints = [snapshot.identity for snapshot in self.snapshots]
        edits = [self.edits_digest.hex()] if self.edits_digest else []
        return bytes.fromhex(records.digest_of(recipe, self.split, self.evaluation, fingerprints, *edits))

    @cached_property
    def edits_digest(self) -> bytes:
        """Of what shapes batches besides the recipe and the snapshots, such as the rows of a ban. It may be empty."""
        digests = [stage.digest for stage in self.sample_stages if stage.digest is not None]
        digests += [(number, digest.hex()) for number, digest in self.seen.digests.items()]
        return bytes.fromhex(records.digest_of(digests))[:8] if digests else b""

    def changed_row_set(self) -> str | None:
        """The path of one whose file now holds other entries."""
        return next((redact_path(each.file.path) for each in self.row_sets if each.is_outdated()), None)

    @cached_property
    def first_row_ids(self) -> FirstRowIds:
        """For each block of rows: the ID of its first, if the others follow and none is withheld.

        Other blocks have -1 here, and the column ROW_ID.
        """
        found = []
        for snapshot, withheld in zip(self.snapshots, self.withheld, strict=True):
            if isinstance(snapshot, LazySnapshot):
                found.append(np.empty(0, np.int64))
                continue
            firsts = first_row_ids(snapshot.part_rows, snapshot.reader.blocks)[snapshot.block_numbers]
            found.append(np.where(withheld.count(firsts, firsts + snapshot.block_samples), -1, firsts))
            if snapshot.members is not None:  # its rows are sorted
                found[-1][:] = -1
        return FirstRowIds(found, self.first_blocks)

    @cached_property
    def shard_names(self) -> tuple[pa.Array, Ints]:
        """Those of all sources, and where each source's begin."""
        own = [self._shards[source.key] for source in self.sources]
        names = [written_name(name) for each in own for name in each.names[: len(each.rows)]]
        return pa.array(names, pa.string()), np.cumsum([0, *(len(each.rows) for each in own)])

    @cached_property
    def loose_files(self) -> dict[int, LooseFiles]:
        """By source, for those that have them."""
        own = (self._shards[source.key] for source in self.sources)
        return {number: LooseFiles(each) for number, each in enumerate(own) if each.file_lists}

    @cached_property
    def shards_by_byte(self) -> Mask:
        """For each of `shard_names`, whether the IDs of its rows hold their first bytes, and not their numbers."""
        own = [self._shards[source.key] for source in self.sources]
        return np.array([number in each.by_byte for each in own for number in range(len(each.rows))], bool)

    def window(self, source: int) -> int:
        """The blocks that a source's shuffle holds at once, in a run that starts now."""
        shuffle, snapshot = self.sources[source].shuffle, self.snapshots[source]
        blocks = snapshot.block_count
        if self.evaluation or not shuffle.enabled:
            return UNSHUFFLED
        if shuffle.window == "all":
            return max(blocks, 1)
        size = shuffle.window or min(constants.WINDOW_BYTES, constants.ALL_WINDOWS_BYTES // self._all_windows)
        least = 1 if shuffle.window else constants.MIN_DEFAULT_WINDOW
        fitting = size * blocks // max(snapshot.size, 1)
        if source in self.lazy:  # its window counts bytes as they are read, since no others are known
            fitting = size // self.lazy[source].counter.extents.block_bytes
        return max(1, min(blocks, max(least, fitting)))

    def window_bytes(self, source: int, window: int) -> int:
        """That the windows of all its members hold together."""
        snapshot = self.snapshots[source]
        if source in self.lazy:
            return min(max(window, 1) * snapshot.largest_block, snapshot.size)
        blocks = min(math.ceil(max(window, 1) * self.windows_at_once[source]), len(snapshot.block_samples))
        return blocks * snapshot.size // max(len(snapshot.block_samples), 1)

    @cached_property
    def windows_at_once(self) -> list[float]:
        """For each source, the most under any weights that the recipe states."""
        weights = [each.weighting.weights for each in (self.shares, *(shares for _, shares in self.schedule))]
        return [
            max(windows_at_once(snapshot, self.subsets[own], each[own]) for each in weights)
            for snapshot, own in zip(self.snapshots, map(self.subsets_of, range(len(self.sources))), strict=True)
        ]

    @cached_property
    def _all_windows(self) -> int:
        return sum(map(math.ceil, self.windows_at_once))

    def subsets_of(self, source: int) -> slice:
        return slice(*self._first_subsets[source : source + 2].tolist())

    def subset_at(self, address: int) -> int:
        """The subset to which a sample belongs."""
        source, block = self.locate(address >> ROW_BITS)
        snapshot, own = self.snapshots[source], self.subsets_of(source)
        if (members := snapshot.members) is None:
            return int(own.start)
        entries = members.in_block(int(snapshot.block_numbers[block]))
        member = members.entries.members[entries][
            members.samples[entries].cumsum().searchsorted(address & ROW_MASK, "right")
        ]
        return bisect_left(self.subsets, member, own.start, own.stop, key=lambda subset: subset.member or 0)

    def is_mapped(self, source: int) -> bool:
        """Whether its blocks are views of its files. Others are copies, which no later write to a file can reach."""
        return self.sources[source].shuffle.window == "all" and self.snapshots[source].is_mappable

    def sample_bytes(self, source: int) -> int:
        return self.snapshots[source].sample_bytes

    @cached_property
    def staged_sizes(self) -> list[SampleSize]:
        """For each source, of its samples in the sample stages. The first look reads and decodes some."""

        def read(source: int, block: int) -> Iterator[tuple[Ints, pa.RecordBatch]]:
            for ids, rows in self._rows(source, block, False):
                kept = ~self.withheld[source].contains(ids)
                if ClipsStage.of(self.sources[source]):  # only a few are measured, and each would be copied
                    kept &= kept.cumsum() <= MEASURED_ROWS
                yield ids[kept], conform(rows.filter(as_array(kept)), self._own_columns[source])

        def blocks(source: int) -> int:
            if self.recipe.pack or all(each.of(self.sources[source]) is None for each in self.changing_stages):
                return 0
            return 1 if source in self.lazy else self.snapshots[source].block_count

        return measure(self.changing_stages, list(map(blocks, range(len(self.sources)))), read)

    def after_stages(self, columns: pa.Schema) -> pa.Schema:
        """What the sample stages make of these columns."""
        nothing = np.empty(0, np.int64)
        samples = SampleBatch(pa.RecordBatch.from_pylist([], columns), nothing, nothing, nothing, nothing > 0)
        for stage in self.changing_stages:
            samples = stage.apply(samples)
        return samples.rows.schema

    def origin(self, source: int, row_id: int) -> str:
        """For messages: a row's own file, or else its place in its shard."""
        shards, (shard, row) = self._shards[self.sources[source].key], map(int, shards_and_rows(np.array(row_id)))
        file = self.snapshots[source].listed[shard].file
        if isinstance(file, FileListInfo):
            return FileList(file, Storage(self.sources[source].storage).file).members(row, row + 1)[0].path
        return shards.place(shard, row)

    def sample_size(self, leaf: int) -> float:
        """What one sample counts for in shares."""
        return self.leaves[leaf].real_tokens / max(self.leaves[leaf].samples, 1) if self.weigher.by == "tokens" else 1.0

    def locate(self, block: int) -> tuple[int, int]:
        """A block's source, and its number there."""
        block &= ~self.seen.repacked
        source = bisect_right(self.first_blocks, block) - 1  # NumPy's search would give up Python's lock
        return source, block - int(self.first_blocks[source])

    def packing_key(self, seed: int, source: int, block: int, pass_number: int) -> int | None:
        """What permutes a block's documents in one pass; None where they stay in order."""
        if self.evaluation or not self.sources[source].shuffle.enabled:
            return None
        if self.snapshots[source].members is not None:  # its members share the block, in whichever passes they are
            pass_number = 0
        return hash_one(hash_one(key(seed, "pack", self.sources[source].key), pass_number), block)

    def columns(self, single_source: bool) -> list[pa.Schema]:
        """For each source, the columns of a batch that holds its samples."""
        return self._own_columns if single_source else self._all_columns

    def read(
        self, source: int, block: int, columns: pa.Schema, packing_key: int | None, repacked: bool = False
    ) -> Iterator[pa.RecordBatch]:
        """A block's samples, with those of `columns` that its source has. `repacked` leaves out what `seen` names."""
        snapshot, pack, withheld = self.snapshots[source], self.snapshots[source].reader.pack, self.withheld[source]
        number = snapshot.number_of(block)
        if withheld and source in self.lazy:
            check_named_bytes(self.lazy[source], block, withheld)
        if pack is None:
            own = set(snapshot.schema.names)
            schema = pa.schema(field for field in columns if field.name in own)
            rows: Iterable[tuple[Ints, pa.RecordBatch]] = self._rows(source, block, self.is_mapped(source))
            in_schema = conform_clips if ClipsStage.of(self.sources[source]) else conform
            if self.first_row_ids[self.first_blocks[source] + block] >= 0:
                return (in_schema(batch, schema) for _, batch in rows)
            marked = ((np.where(withheld.contains(ids), ~ids, ids), batch) for ids, batch in rows)
            return (in_schema(batch, schema).append_column(ROW_ID, as_array(ids)) for ids, batch in marked)
        # A small source may make thousands of passes, and each packs anew.
        small = len(snapshot.block_samples) == 1 and snapshot.size <= constants.BLOCK_BYTES
        rows = self._small_source_rows(source) if small else self._rows(source, block, False)
        ids, batches = zip(*rows, strict=True)
        holes = withheld.contains(np.concatenate(ids)) if withheld else None
        absent = self.seen.rows[source].contains(np.concatenate(ids)) if repacked else None
        unfinished, members = snapshot.reader.unfinished(number), snapshot.reader.member_rows(number)
        return Packer(pack, snapshot.reader.eos, columns).pack(batches, unfinished, packing_key, holes, members, absent)

    def _rows(self, source: int, block: int, mapped: bool) -> Iterator[tuple[Ints, pa.RecordBatch]]:
        snapshot = self.snapshots[source]
        names = (
            (snapshot.token_column or "", *snapshot.companions) if self.recipe.pack else tuple(snapshot.schema.names)
        )
        for ids, arrays in snapshot.reader.rows(snapshot.number_of(block), names, mapped):
            yield ids, pa.RecordBatch.from_arrays(arrays, names)

    @cached_property
    def _all_columns(self) -> list[pa.Schema]:
        return [self._join(list(zip(self.sources, self.snapshots, strict=True)))] * len(self.sources)

    @cached_property
    def _own_columns(self) -> list[pa.Schema]:
        return [self._join([pair]) for pair in zip(self.sources, self.snapshots, strict=True)]

    def _join(self, sources: list[tuple[Source, Snapshot]]) -> pa.Schema:
        pack = self.recipe.pack
        try:
            schema = join_schemas((source.name, self._to_join(snapshot)) for source, snapshot in sources)
        except TypeConflict as conflict:
            raise RecipeError(self._rename_advice(conflict)) from None
        if pack is None:
            return schema
        ids = [
            pack.pad,
            *(each for _, snapshot in sources for each in (*snapshot.token_bounds, snapshot.reader.eos or 0)),
        ]
        return packed_schema(pack, narrowest_type(min(ids), max(ids)), schema)

    def _to_join(self, snapshot: Snapshot) -> pa.Schema:
        if self.recipe.pack is None:
            return pa.schema(map(_as_typed, snapshot.schema))
        return pa.schema(as_companion(snapshot.schema.field(name)) for name in snapshot.companions)

    def _rename_advice(self, conflict: TypeConflict) -> str:
        (first, first_type), (second, second_type) = conflict.sides
        source, snapshot = next(
            pair for pair in zip(self.sources, self.snapshots, strict=True) if pair[0].name == second
        )
        kept = ColumnsStage.of(source) or [(name, name) for name in snapshot.schema.names]
        renamed = [(f"{second.rpartition('/')[2]}_{new}" if new == conflict.column else new, old) for new, old in kept]
        return (
            f'{source.place}: column {conflict.column!r} is {first_type} in source "{first}", but {second_type} in '
            f'"{second}", and one batch cannot hold both. Rename it in "{second}" with '
            f"`columns: {{{', '.join(f'{_in_yaml(new)}: {_in_yaml(old)}' for new, old in renamed)}}}`, "
            "or use single_source=True."
        )

    def _each_in_turn(self) -> Shares:
        sizes = [leaf.samples for leaf in self.leaves]
        if not any(sizes):
            raise RecipeError(f'{self.recipe.name}: `where` and `splits` leave no rows in split "{self.split}".')
        empty = tuple(leaf.name for leaf in self.leaves if not leaf.samples)
        asked = tuple(normalised([Fraction(size) for size in sizes]))
        return Shares(asked, Weighting(tuple(self.seen.sizes.tolist())), (Stated(0.0, b""),) * len(sizes), empty)


def _sample_stages(found: Found, evaluation: bool) -> Iterator[SampleStage[Any]]:
    for kind in STAGES:
        if issubclass(kind, SampleStage) and any(kind.of(source) is not None for source in found.sources):
            schemas = [snapshot.schema for snapshot in found.snapshots]
            yield kind(SampleContext(found.sources, schemas, found.shards, found.loaded[kind.key], evaluation))


def _in_yaml(name: str) -> str:
    return name if name.isidentifier() and name.lower() != "null" else json.dumps(name, ensure_ascii=False)


def _as_typed(field: pa.Field) -> pa.Field:
    """Within a source a column of digits may turn out to be text. Between sources its type is settled."""
    marks = {name: value for name, value in (field.metadata or {}).items() if name != WRITTEN_AS_TEXT}
    return field.with_metadata(marks) if marks else field.remove_metadata()


def _without_places(group: Group) -> Group:
    def strip(member: Source | Group) -> Any:
        if isinstance(member, Group):
            return _without_places(member)
        member = replace(member, as_released=False)  # so that an open stream rides out an upgrade of its server
        fields = records.plain(replace(member, name="", paths={}, storage={}, expect_rows=None, expect_tokens=None))
        stages = fields.pop("stages")
        # Release 1.0 had a field for each stage, under these names, and `pack` in the recipe alone.
        names = {"template": "templates"}
        own = (each for each in STAGES if each.key in stages and each.key != "pack")
        return fields | {names.get(each.key, each.key): each.without_paths(stages[each.key]) for each in own}

    return replace(group, name="", members=tuple(map(strip, group.members)))
