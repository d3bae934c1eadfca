"""Gives a file its format and its companions."""

from __future__ import annotations

from collections.abc import Callable

from riffle import DataError, RecipeError
from riffle_server.catalog.listing.finder import Finder, Found
from riffle_server.formats.base import Format
from riffle_server.formats.registry import (
    ADDED_FORMATS,
    format_by_content,
    format_by_name,
    format_class,
    how_to_name_a_format,
    is_built_in,
)
from riffle_server.recipe.paths import folder_of, last_part, shown
from riffle_server.recipe.values import FormatChoice
from riffle_server.storage.files import FileInfo

Lookup = Callable[[str], FileInfo | None]


class UnknownFormat(RecipeError):
    pass


class Recognizer:
    def __init__(self, finder: Finder, choice: FormatChoice) -> None:
        self.finder = finder
        self.stated = choice.name
        self.pairs = choice.name in (None, "megatron")  # whether a .bin and an .idx belong together
        self._options, self._as_released = choice.options, choice.as_released
        self._formats: dict[str, Format] = {}
        self._npy_by_folder: dict[str, str] = {}

    def guess(self, file: FileInfo) -> str | None:
        """The format that a file's name gives. Token files pose as .npy, so one of those is read in each folder."""
        name = format_by_name(file.path)
        if self._as_released and name in ADDED_FORMATS and is_built_in(name):
            return None
        if name != "npy" or self.stated:
            return name
        folder = folder_of(file.path)
        if folder not in self._npy_by_folder and file.size:
            self._npy_by_folder[folder] = "npy" if self.by_content(file) == "npy" else "tokens"
        return self._npy_by_folder.get(folder, "npy")

    def by_content(self, file: FileInfo) -> str | None:
        return format_by_content(self.finder.storage.file(file))

    def outright(self, file: FileInfo) -> Found:
        """The shard that a file is, or is half of, when a path names it alone."""
        if self.pairs and file.path.lower().endswith(".bin"):
            if index := other_half(file, self.finder.stat):
                file = index
            elif self.stated:
                raise missing_index(file)
        name = self.stated or self.guess(file) or self.by_content(file)
        if name is None:
            raise unknown_format(file.path, f"{shown(file.path)} cannot be told from its name")
        companions = self.companions(file, name, self.finder.stat)
        if name == "megatron" and not companions:
            raise missing_tokens(file)
        return Found(folder_of(file.path), last_part(file.path), file, name, companions, is_named=True)

    def companions(self, file: FileInfo, name: str, lookup: Lookup) -> dict[str, FileInfo]:
        if name == "megatron":
            return {"bin": tokens} if (tokens := other_half(file, lookup)) else {}
        if name not in self._formats:
            found = format_class(name)
            # Files of several formats may pass through here before one is chosen; options are checked after that.
            self._formats[name] = found(
                {key: value for key, value in self._options.items() if key in found.option_names}
            )
        paths = self._formats[name].companions(file.path)
        return {role: companion for role, path in paths.items() if (companion := lookup(path))}


def other_half(file: FileInfo, lookup: Lookup) -> FileInfo | None:
    """The .idx of a .bin, or the .bin of an .idx."""
    suffix = ".idx" if file.path.lower().endswith(".bin") else ".bin"
    return lookup(file.path[:-4] + suffix) or lookup(file.path[:-4] + suffix.upper())


def unknown_format(path: str, subject: str) -> UnknownFormat:
    if last_part(path).lower().endswith((".xlsx", ".xls", ".xlsm", ".xlsb", ".ods")):
        return UnknownFormat(f"{shown(path)} is a spreadsheet, which Riffle does not read. Save it as CSV.")
    return UnknownFormat(f"the format of {subject} or content. {how_to_name_a_format()}")


def missing_tokens(index: FileInfo) -> DataError:
    path = shown(index.path)
    return DataError(f"{path} is a Megatron index, but its tokens in {path[:-4]}.bin are missing. Restore that file.")


def missing_index(tokens: FileInfo) -> DataError:
    path = shown(tokens.path)
    return DataError(
        f"{path} lacks its Megatron index {path[:-4]}.idx. Restore that file, or if the tokens never had an index, "
        "give them a source of their own with `format: {name: tokens, dtype: ...}`."
    )
