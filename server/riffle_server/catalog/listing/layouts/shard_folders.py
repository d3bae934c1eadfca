"""Folders that are one shard each: Zarr stores and Lance datasets."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from dataclasses import replace

from riffle_server.catalog.listing.finder import Finder, Found, join, relative_to
from riffle_server.catalog.listing.folders import is_hidden
from riffle_server.catalog.listing.layouts.tables import HIDDEN_MARKS
from riffle_server.formats.registry import is_built_in
from riffle_server.formats.tables.lance import Lance, find_manifest
from riffle_server.recipe.paths import folder_of, last_part, shown
from riffle_server.storage.files import FileInfo
from riffle_server.storage.shard_folder import ShardFolderInfo

FOLDER_FORMATS = ("zarr", "lance")

_ZARR_FILES = ("zarr.json", ".zgroup", ".zarray")
_HIDDEN_MEMBERS = (*HIDDEN_MARKS, ".zattrs", "_deletions")


def find_shard_folders(
    finder: Finder, root: str, names: Iterable[str], hidden: set[str], is_named: Callable[[str], bool]
) -> list[Found]:
    """The outermost at or below `root` that are named, given the visible files there and the hidden names among them.

    `is_named` gets a folder's relative name with a slash, or nothing for `root`.
    """
    if hidden.isdisjoint(HIDDEN_MARKS) and not any(last_part(name) == "zarr.json" for name in names):
        return []
    kinds = {}
    files = finder.storage.walk(root, skip=lambda name: is_hidden(name) and name not in _HIDDEN_MEMBERS)
    by_name = {relative_to(root, file.path): file for file in files}
    for name in by_name:
        if last_part(name) in _ZARR_FILES:
            kinds[name.removesuffix(last_part(name))] = "zarr"
        elif name.endswith(".manifest") and f"/{name}".rpartition("/")[0].endswith("/_versions"):
            kinds[name[: name.rindex("_versions/")]] = "lance"
    kinds = {folder: kind for folder, kind in kinds.items() if is_named(folder) and is_built_in(kind)}
    members: dict[str, dict[str, FileInfo]] = {}
    for name, file in by_name.items():
        if (folder := outermost(name, kinds)) is not None:
            members.setdefault(folder, {})[name[len(folder) :]] = file
    shards = []
    for folder, own in members.items():
        path = join(root, folder).rstrip("/")
        info = ShardFolderInfo.of(path, own)
        start, name = (root, folder.rstrip("/")) if folder else (folder_of(path), last_part(path))
        shards.append(Found(start, name, info, kinds[folder], is_named=not folder))
    return shards


def outermost(name: str, folders: Container[str]) -> str | None:
    """The first of the folders above a file that is among `folders`."""
    above = ("", *(name[: at + 1] for at, character in enumerate(name) if character == "/"))
    return next((folder for folder in above if folder in folders), None)


def at_version(shard: Found, options: dict[str, object], pinned: int | None, is_alone: bool) -> Found:
    """A Lance dataset at the version that `options` state, or else at the `pinned` one, or else at the latest.

    A checkpoint has room for one version, so a run keeps to it only where the dataset `is_alone` in its split.
    """
    assert isinstance(shard.file, ShardFolderInfo)
    stated, members = Lance({"version": options.get("version")}).stated_version, shard.file.members
    version, manifest = find_manifest(
        members, pinned if stated is None and is_alone else stated, shown(shard.file.path)
    )
    file = ShardFolderInfo.of(shard.file.path, members, [manifest])
    return replace(shard, file=file, options={**options, "version": version}, revision=version if is_alone else None)
