"""What the folders of loose files say: splits, as in train/cat/1.jpg, and classes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from riffle import RecipeError
from riffle_server.catalog.listing.finder import join, quoted
from riffle_server.catalog.listing.patterns import shared_start
from riffle_server.catalog.listing.split_names import is_bare, splits_in
from riffle_server.recipe.node import some
from riffle_server.recipe.paths import last_part, shown


def folder_splits(root: str, folders: Collection[str], is_stated: bool) -> dict[str, tuple[str, str]]:
    """For the folders that lie in a split's: that split, and the folder's name without it. Empty if none does.

    `train` and `test_tube` are also names of classes, so a word counts only where all folders have one, or where
    the folders of several splits have no other words.
    """
    sure, likely = (
        {folder: found for folder in folders if (found := _split_of(folder, bare))} for bare in (True, False)
    )
    for named in (sure, likely):
        if len(named) == len(folders):
            return named
    if len({split for split, _ in sure.values()}) > 1:
        return sure
    doubtful = [folder for folder in folders if splits_in(folder)]
    if doubtful and not is_stated and not _split_of(last_part(root), bare=True):
        parts = doubtful[0].split("/")
        example = "/".join(parts[: 1 + next(index for index, part in enumerate(parts) if splits_in(part))])
        raise RecipeError(
            f"in {shown(root)}, {example}/ may be a split or a class. If all folders are for training, write "
            f"`path: {{train: {quoted(root)}}}`. Otherwise name each split's folder, as in "
            f"`path: {{{min(splits_in(example))}: {quoted(join(root, example))}}}`."
        )
    return {}


def _split_of(folder: str, bare: bool) -> tuple[str, str] | None:
    parts = folder.split("/")
    for index, part in enumerate(parts):
        if len(named := splits_in(part)) == 1 and (is_bare(part) or not bare):
            return min(named), "/".join(parts[:index] + parts[index + 1 :])
    return None


class Classes:
    """Numbers the sorted class folders of the first split, as torchvision does. Later splits share those numbers."""

    def __init__(self, stated: Sequence[str] | None) -> None:
        self._is_stated = stated is not None
        self.names = None if stated is None else list(stated)
        self.notes: list[str] = []

    def labels(self, root: str, split: str, folders: Collection[str]) -> Mapping[str, int | None] | None:
        """By folder. None if the source has no classes."""
        parts = {folder: list(filter(None, folder.split("/"))) for folder in folders}
        above = shared_start(parts.values())
        own = {folder: "".join(each[len(above) : len(above) + 1]) for folder, each in parts.items()}
        if self.names is None:
            found = sorted(set(own.values()) - {""})
            self.names = found if len(found) > 1 else []
        if not self.names:
            return None
        known = set(self.names)
        if known.isdisjoint(own.values()):  # a small split may have only one class
            only = next((part for part in [*above, last_part(root)] if part in known), "")
            own = dict.fromkeys(own, only) if only else own
        if new := sorted(set(own.values()) - known - {""}):
            if self._is_stated:
                raise RecipeError(f"{shown(root)} has class folders that `classes` lacks: {some(new, 8)}. Add them.")
            self.notes.append(
                f'Split "{split}" of {shown(root)} has classes that training lacks: {some(new, 3)}. They get the '
                f"labels from {len(self.names):,} on. To choose the labels, list all in `format: {{classes: [...]}}`."
            )
            self.names += new
        if "" in own.values() and not self._is_stated:
            self.notes.append(
                f'Split "{split}" of {shown(root)} has files in no class folder, whose `class` and `label` are null. '
                "If that is meant, list the classes in `format: {classes: [...]}`, or set `classes: false` there."
            )
        numbers = {name: number for number, name in enumerate(self.names)}
        return {folder: numbers.get(name) for folder, name in own.items()}
