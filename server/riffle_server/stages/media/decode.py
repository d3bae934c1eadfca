"""`decode` turns the bytes of images and sounds into arrays, in worker processes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from riffle import DataError, RecipeError
from riffle._wire.columns import VALUES_PER_ROW, VARIES, as_array
from riffle_server.recipe.node import Node, suggestion
from riffle_server.recipe.settings import Scope
from riffle_server.recipe.values import Source
from riffle_server.stages.fields import find_field
from riffle_server.stages.media.lists import (
    BYTES,
    TEXT,
    as_binary,
    is_file_struct,
    is_present,
    item_type,
    items_of,
    struct_field,
    varies,
    with_items,
)
from riffle_server.stages.media.options import AudioOptions, Decoder, Undecodable, is_installed, parse_decoder
from riffle_server.stages.samples import SampleBatch, SampleContext, SampleStage
from riffle_server.workers.pool import POOL, WorkerFailed

Task = tuple[Decoder, int] | None  # with the seed. None for an item that is passed over
Decoded = tuple[pa.Array, dict[int, str]]  # the items, and why some could not be decoded

_WHOLE_FILES = (  # NeMo's manifests name parts of long recordings so
    'Source "{source}" has the columns `offset` and `duration`, but `decode` gives each file of {column!r} whole. If '
    "rows name parts of files, cut those in a transform. To end this warning, rename or drop `offset` with `columns`."
)


@dataclass(frozen=True, slots=True)
class Decode:
    columns: tuple[tuple[str, Decoder], ...]
    place: str = field(default="", compare=False, repr=False)


class DecodeStage(SampleStage[Decode]):
    key = "decode"
    level = "any"

    @staticmethod
    def parse(node: Node, scope: Scope) -> Decode | None:
        if node.is_off:
            return None
        entries = node.entries("columns and what they hold, such as {bytes: {image: {size: 224}}}")
        return Decode(tuple((name, parse_decoder(entry)) for name, entry in entries.items()), node.place)

    def __init__(self, context: SampleContext) -> None:
        super().__init__(context)
        self._decoders: dict[str, dict[int, Decoder]] = {}  # by column and source
        asked: dict[str, str] = {}  # the place that names each column
        for number, (source, schema) in enumerate(zip(context.sources, context.schemas, strict=True)):
            options = self.of(source) or Decode(())
            for name, decoder in options.columns:
                asked[name] = options.place
                _check(source, name, decoder, kind := _type_of(name, schema), options.place)
                if kind is not None:
                    chosen = decoder.without_chance() if context.evaluation else decoder
                    self._decoders.setdefault(name, {})[number] = chosen
                    if isinstance(decoder, AudioOptions) and {"offset", "duration"} <= set(schema.names):
                        self.notes.append(_WHOLE_FILES.format(source=source.name, column=name))
        has_all_sources = len(context.sources) == len(context.shards)
        for name in [name for name in asked if name not in self._decoders and has_all_sources]:
            known = list(dict.fromkeys(each for schema in context.schemas for each in schema.names))
            raise RecipeError(
                f"{asked[name]}: no source that it applies to has a column {name!r}. {suggestion(name, known)}"
                f"The columns are: {', '.join(known[:40])}."
            )
        for name, decoders in self._decoders.items():
            _check_alike(context, name, decoders)

    def apply(self, samples: SampleBatch) -> SampleBatch:
        stored = samples.rows
        for name in self._decoders:
            if name in stored.schema.names:
                samples = self._decode(samples, name, stored[name])
            elif nested := find_field(name, stored.schema):
                samples = self._decode(samples, name, pc.struct_field(stored[nested.column], list(nested.in_structs)))
        return samples

    def _decode(self, samples: SampleBatch, name: str, column: pa.Array) -> SampleBatch:
        column = as_binary(column)
        decoders, (items, rows) = self._decoders[name], items_of(column)
        contents = struct_field(items, "bytes") if is_file_struct(items.type) else items.cast(pa.large_binary())
        if is_file_struct(items.type):
            _refuse_paths_alone(name, items, samples.valid[rows] & ~is_present(contents))
        wanted = (samples.valid[rows] & is_present(contents)).tolist()
        sources, seeds = samples.sources[rows].tolist(), samples.seeds[rows].tolist()
        tasks = [
            (decoders[source], seed) if is_wanted else None
            for source, seed, is_wanted in zip(sources, seeds, wanted, strict=True)
        ]
        layout = next(iter(decoders.values()))
        decoded, causes = _in_workers(layout, contents, tasks, name)
        reasons = {
            int(rows[item]): f"{_file_name(samples, name, items, item, int(rows[item]))} cannot be decoded as "
            f"{layout.noun}: {cause.rstrip('.')}"
            for item, cause in causes.items()
        }
        decoded = with_items(column, decoded)
        metadata = {VALUES_PER_ROW: VARIES} if varies(decoded.type) else None
        return samples.with_column(pa.field(name, decoded.type, metadata=metadata), decoded).with_bad(reasons)


def _type_of(name: str, schema: pa.Schema) -> pa.DataType | None:
    if name in schema.names:
        return schema.field(name).type
    return nested.type if (nested := find_field(name, schema)) else None


def _check(source: Source, name: str, decoder: Decoder, kind: pa.DataType | None, place: str) -> None:
    if "pack" in source.stages:
        raise RecipeError(f"{place}: `pack` keeps only tokens, so `decode` has nothing to do. Remove one of them.")
    if not is_installed(decoder):
        raise RecipeError(
            f'{place}: decoding {decoder.noun} needs an extra on the server: pip install "riffle-data[{decoder.extra}]"'
        )
    item = item_type(as_binary(pa.nulls(0, kind)).type)
    if not (item in (*BYTES, pa.null()) or is_file_struct(item)):
        fix = f"If those are paths, add `load: {{{name}: {name}}}`." if item in TEXT else "Name another."
        raise RecipeError(f'{place}: column {name!r} of source "{source.name}" holds {kind}, not files\' bytes. {fix}')


def _check_alike(context: SampleContext, name: str, decoders: dict[int, Decoder]) -> None:
    first, decoder = next(iter(decoders.items()))
    for number, (source, schema) in enumerate(zip(context.sources, context.schemas, strict=True)):
        own = decoders.get(number)
        if _type_of(name, schema) is not None and not (
            own and (own.shape, own.dtype) == (decoder.shape, decoder.dtype)
        ):
            raise RecipeError(
                f'{source.place}: source "{source.name}" does not decode column {name!r} to the same shape as '
                f'"{context.sources[first].name}", and one column cannot hold both. Give them the same `decode`, or '
                "rename the column in one with `columns`."
            )


def _refuse_paths_alone(name: str, items: pa.Array, lack_bytes: npt.NDArray[np.bool_]) -> None:
    for path in filter(None, struct_field(items, "path").filter(lack_bytes).to_pylist()):
        raise DataError(
            f"column {name!r} holds the path {path.decode(errors='replace')!r}, but not that file's bytes. "
            f"Add `load: {{{name}: {name}}}` to the source."
        )


def _file_name(samples: SampleBatch, name: str, items: pa.Array, item: int, row: int) -> str:
    if path := samples.files.get(name, {}).get(item):
        return path
    if is_file_struct(items.type) and (stored := struct_field(items, "path")[item].as_py()):
        return f"{stored.decode(errors='replace')!r} in column {name!r}"
    if "__key__" in samples.rows.schema.names and (key := samples.rows["__key__"][row].as_py()):
        return f"column {name!r} of {key!r}"
    return f"column {name!r}"


def _in_workers(layout: Decoder, contents: pa.Array, tasks: list[Task], name: str) -> Decoded:
    if not any(tasks):
        return _as_column(layout, [None] * len(tasks)), {}
    try:
        return POOL.run(_decode_all, (layout, contents, tasks), shard=f"column {name!r}", is_one_of_many=True)
    except WorkerFailed:  # the machine may be to blame
        raise
    except DataError:  # the library crashed twice, so one of the files is the cause
        if len(tasks) == 1:
            return _as_column(layout, [None]), {0: "the library crashes on it"}
    parts = [_in_workers(layout, contents.take([item]), [task], name) for item, task in enumerate(tasks)]
    causes = {item: causes[0] for item, (_, causes) in enumerate(parts) if causes}
    return pa.concat_arrays([array for array, _ in parts]), causes


def _decode_all(layout: Decoder, contents: pa.Array, tasks: list[Task]) -> Decoded:
    arrays: list[npt.NDArray[Any] | None] = [None] * len(tasks)
    causes = {}
    for item, task in enumerate(tasks):
        if task:
            try:
                if not (data := contents[item].as_py()):
                    raise Undecodable("it is empty")
                arrays[item] = task[0].decode(data, task[1])
            except (MemoryError, ImportError):  # these say nothing of the file
                raise
            except Exception as error:  # Pillow raises many kinds for damaged files
                causes[item] = str(error) or type(error).__name__
    return _as_column(layout, arrays), causes


def _as_column(layout: Decoder, arrays: Sequence[npt.NDArray[Any] | None]) -> pa.Array:
    """One level of lists for each axis, and nulls for None."""
    blank = np.zeros([size or 0 for size in layout.shape], layout.dtype)
    filled = [blank if array is None else array for array in arrays]
    shapes = np.array([array.shape for array in filled], np.int64).reshape(len(filled), blank.ndim)
    column = as_array(np.concatenate([np.empty(0, layout.dtype), *filled], axis=None))
    for axis, size in reversed(list(enumerate(layout.shape))):
        mask = as_array(np.array([array is None for array in arrays], bool)) if axis == 0 else None
        if size:
            column = pa.FixedSizeListArray.from_arrays(column, size, mask=mask)
        else:
            lengths = shapes[:, axis].repeat(shapes[:, :axis].prod(axis=1))
            column = pa.LargeListArray.from_arrays(as_array(np.concatenate([[0], lengths.cumsum()])), column, mask=mask)
    return column
