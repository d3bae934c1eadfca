"""What a mix that follows sizes takes for those of lazy sources: stated numbers, or else the bytes of files."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

from riffle import RecipeError
from riffle_server.catalog.catalog import Found
from riffle_server.catalog.lazy.snapshot import LazySnapshot
from riffle_server.catalog.leaves import Leaf
from riffle_server.recipe.values import Group, Source
from riffle_server.stages.pack import PackStage


def assumed_sizes(
    group: Group, found: Found, leaves: Sequence[Leaf], by: str, notes: list[str]
) -> dict[str, Fraction] | None:
    """By the names of the group's leaves. None if all are counted, or if no size makes a difference."""
    lazy = {at for at, snapshot in enumerate(found.snapshots) if isinstance(snapshot, LazySnapshot)}
    names = {each.name for each in group.leaves()} if lazy else set()
    own = [leaf for leaf in leaves if leaf.name in names]
    stated = {leaf.name: _stated(found.sources[leaf.source], by) for leaf in own if leaf.source in lazy}
    if not stated or (len(group.members) == 1 and group.mix.budget is None):
        return None
    counted = {leaf.name: Fraction(leaf.real_tokens if by == "tokens" else leaf.samples) for leaf in own}
    if not (lacking := [name for name, size in stated.items() if size is None]):
        return counted | {name: size for name, size in stated.items() if size is not None}
    fix = f"State `expect: {{{'tokens' if PackStage.of(found.sources[0]) else 'rows'}: N}}` in each lazy source"
    if group.mix.budget is not None or group.mix.cap is not None:
        raise RecipeError(
            f'{group.place}: this mix counts {by}, but with `scan: lazy` those of "{lacking[0]}" are not known. '
            f"{fix}, or give weights."
        )
    note = (
        f"{group.place}: with `scan: lazy` the sizes of these sources are not known, so their shares follow the bytes "
        f"of their files, whatever their compression and filters. {fix}, or give weights, to end this warning."
    )
    notes += [note] * (note not in notes)
    return {leaf.name: _bytes_of(found, leaf) for leaf in own}


def _stated(source: Source, by: str) -> Fraction | None:
    pack = PackStage.of(source)
    size = source.expect_tokens if pack else source.expect_rows
    return None if size is None else Fraction(size, pack.length if pack and by == "samples" else 1)


def _bytes_of(found: Found, leaf: Leaf) -> Fraction:
    """A member of a partition gets its part of its source's."""
    snapshot = found.snapshots[leaf.source]
    return Fraction(sum(shard.file.size for shard in snapshot.listed) * leaf.samples, max(snapshot.samples, 1))
