"""Finds formats by name, by a file's name and by its first bytes. A format's module is imported when it is used."""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Mapping
from dataclasses import dataclass

from riffle import RecipeError
from riffle_server.formats.base import Format, TokenFormat
from riffle_server.recipe.node import suggestion
from riffle_server.recipe.paths import last_part
from riffle_server.recipe.values import FormatChoice
from riffle_server.storage.files import File

PLUGIN_GROUP = "riffle.formats"
_MDS_ENDINGS = ("", ".gz", ".gzip", ".zst", ".zstd", ".bz2", ".br", ".snappy")
_TFRECORD_SUFFIXES = tuple(
    f".{stem}{end}" for stem in ("tfrecord", "tfrecords", "tfrec") for end in ("", ".gz", ".zlib")
)
_SHARD_NUMBER = re.compile(r"(\.(?:tfrecords?|array_record))-[0-9]+-of-[0-9]+(?=(\.gz)?$)")  # as TFDS writes it


def _or_compressed(*suffixes: str) -> tuple[str, ...]:
    endings = ("", ".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
    return tuple(suffix + ending for suffix in suffixes for ending in endings)


BUILT_IN: Mapping[str, tuple[str, tuple[str, ...]]] = {
    "parquet": ("tables.parquet:Parquet", (".parquet", ".pq", ".parq")),
    "jsonl": ("text.jsonl:JsonLines", _or_compressed(".jsonl", ".ndjson", ".jsonlines")),
    "json": ("text.json_array:Json", _or_compressed(".json")),
    "csv": ("text.csv:Csv", _or_compressed(".csv")),
    "tsv": ("text.csv:Tsv", _or_compressed(".tsv")),
    "text": ("text.plain:Text", _or_compressed(".txt", ".text", ".md")),
    "megatron": ("tokens.megatron:Megatron", (".idx",)),
    "fast_llm": ("tokens.fast_llm:FastLlm", (".fast_llm_dataset",)),
    "tokens": ("tokens.raw_tokens:RawTokens", (".bin", ".ds")),
    "hdf5": ("arrays.hdf5:Hdf5", (".h5", ".hdf5", ".hdf", ".he5")),
    "npy": ("arrays.npy:Npy", (".npy",)),
    "npz": ("arrays.npy:Npz", (".npz",)),
    "arrow": ("tables.arrow:Arrow", (".arrow", ".feather", ".ipc", ".arrows")),
    "webdataset": ("archives.webdataset:WebDataset", (*_or_compressed(".tar"), ".tgz")),
    "mds": ("archives.mds:Mds", tuple(f".mds{ending}" for ending in _MDS_ENDINGS)),
    "delta": ("tables.delta:Delta", ()),
    "files": ("loose:Files", ()),
    "tfrecord": ("records.tfrecord:TfRecord", _TFRECORD_SUFFIXES),
    "array_record": ("records.array_record:ArrayRecord", (".array_record", ".arrayrecord")),
    "zarr": ("arrays.zarr:Zarr", ()),
    "lance": ("tables.lance:Lance", ()),
}
# Release 1.0 left these to plug-ins, and one that is installed keeps the name and its suffixes.
ADDED_FORMATS = ("tfrecord", "array_record", "zarr", "lance")
_BY_SUFFIX = {suffix: name for name, (_, suffixes) in BUILT_IN.items() for suffix in suffixes}
_SIGNATURES = (
    ("parquet", rb"PAR[1E]"),
    ("hdf5", rb"\x89HDF\r\n\x1a\n"),
    ("npy", rb"\x93NUMPY"),
    ("npz", rb"PK\x03\x04.{26}[^\x00]*\.npy"),
    ("arrow", rb"ARROW1|\xff{4}...\x00\x10\x00\x00\x00"),
    ("fast_llm", rb"fast_llm_prepared_dataset"),
    ("webdataset", rb".{257}ustar[\x00 ]"),
    ("json", rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"'),
    ("tfrecord", rb"(?!\x00{4}).{4}\x00{4}.{4}[\n\x12]"),  # a length, its checksum, and how an Example starts
)


@dataclass(frozen=True, slots=True)
class _Plugins:
    classes: Mapping[str, type[Format]]
    by_suffix: Mapping[str, str]
    faults: Mapping[str, str]  # by name: a broken plug-in stops only those who need it


def find_format(choice: FormatChoice) -> Format:
    """The format that a listed shard names, with its options checked."""
    if choice.name is None:
        raise ValueError("a format is found by its name, which listing fills in")
    found, options = format_class(choice.name), dict(choice.options)
    needs_wrapper = "as_json" in options and "as_json" not in found.option_names and not issubclass(found, TokenFormat)
    if needs_wrapper:
        del options["as_json"]
    reader = found(options)
    reader.as_released = choice.as_released
    if not needs_wrapper:
        return reader
    from riffle_server.formats.json_columns import WithJsonColumns

    return WithJsonColumns(reader, choice.options)


def is_built_in(name: str | None) -> bool:
    return name in BUILT_IN and not (name in ADDED_FORMATS and name in {*_plugins().classes, *_plugins().faults})


def format_class(name: str) -> type[Format]:
    if is_built_in(name):
        return _built_in_class(name)
    plugins = _plugins()
    if name in plugins.faults:
        raise RecipeError(plugins.faults[name])
    if name not in plugins.classes:
        known = [*BUILT_IN, *plugins.classes]
        meant = _BY_SUFFIX.get(f".{name.lstrip('.')}")
        fix = f"Did you mean {meant!r}? " if meant else suggestion(name, known)
        raise RecipeError(f"there is no format {name!r}. {fix}The formats are: {', '.join(known)}.")
    return plugins.classes[name]


def built_in_suffix(path: str) -> str:
    """How the name ends, as it is spelled, if a built-in format has that suffix. Otherwise nothing."""
    return _suffix_in(path, _BY_SUFFIX)


def format_by_name(path: str) -> str | None:
    """The format that a name suggests. A .bin may yet be half of a Megatron pair, and a .npy may be bare tokens."""
    name = _BY_SUFFIX.get(built_in_suffix(_SHARD_NUMBER.sub(r"\1", path)).lower())
    if name and name not in ADDED_FORMATS:
        return name
    by_suffix = _plugins().by_suffix
    return by_suffix.get(_suffix_in(path, by_suffix).lower(), name)


def format_by_content(file: File) -> str | None:
    head = file.read(0, min(file.size, 512)).to_pybytes() if file.size else b""
    return next((name for name, signature in _SIGNATURES if re.match(signature, head, re.DOTALL)), None)


def how_to_name_a_format() -> str:
    """The fix for a file whose format cannot be told."""
    plugins = _plugins()
    fix = f"Add one to the source, as in `format: jsonl`. The formats are: {', '.join([*BUILT_IN, *plugins.classes])}."
    return " ".join([fix, *(f"Also, {fault}" for fault in plugins.faults.values())])


@functools.cache
def _built_in_class(name: str) -> type[Format]:
    module, _, attribute = BUILT_IN[name][0].partition(":")
    found: type[Format] = getattr(importlib.import_module(f"riffle_server.formats.{module}"), attribute)
    return found


def _suffix_in(path: str, known: Mapping[str, str]) -> str:
    name = last_part(path)
    dot = name.find(".")
    while dot >= 0 and name[dot:].lower() not in known:
        dot = name.find(".", dot + 1)
    return name[dot:] if dot >= 0 else ""


@functools.cache
def _plugins() -> _Plugins:
    from importlib.metadata import entry_points  # slow, and most runs never need it

    classes: dict[str, type[Format]] = {}
    faults: dict[str, str] = {}
    for entry in sorted(entry_points(group=PLUGIN_GROUP), key=lambda entry: (entry.name, entry.value)):
        name = entry.name.lower()
        if name in BUILT_IN and name not in ADDED_FORMATS:
            continue
        try:
            loaded = entry.load()
            if not (isinstance(loaded, type) and issubclass(loaded, Format)) or loaded.__abstractmethods__:
                raise TypeError("it is not a subclass of Format with `scan` and `read`")
            if classes.setdefault(name, loaded) is not loaded:
                raise TypeError("another plug-in has the same name")
        except Exception as error:  # another package's code may raise anything
            faults[name] = (
                f"the plug-in for format {name!r} ({entry.value}) does not load: {type(error).__name__}: {error}. "
                "Repair or uninstall its package."
            )
    by_suffix = {suffix.lower(): name for name, loaded in classes.items() for suffix in loaded.suffixes}
    return _Plugins(classes, by_suffix, faults)
