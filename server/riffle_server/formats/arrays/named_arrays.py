"""Which arrays of a file are its columns. A file may also hold scalars and side tables, such as class names."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from riffle import DataError, RecipeError

Shapes = Mapping[str, tuple[tuple[int, ...], int]]  # by name: the shape, and the bytes of one value


def names_option(value: Any, format_name: str, option: str) -> list[str]:
    """The names that a recipe gave: one, a list, or none."""
    names = [] if value is None else [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise RecipeError(f"option {option} of format {format_name} is {value!r}. Give a list of names, as in [x, y].")
    return [name.strip("/") for name in names]


def is_named(name: str, names: Sequence[str]) -> bool:
    """Whether `names` has this array, or a group that holds it."""
    return any(name == wanted or name.startswith(f"{wanted}/") for wanted in names)


def check_names(names: Sequence[str], present: Sequence[str], path: str, option: str) -> None:
    """Raises for a name that is none of those `present` in the file."""
    for wanted in names:
        if not any(is_named(name, [wanted]) for name in present):
            listed = ", ".join(present[:40]) + " and more" * (len(present) > 40)
            raise DataError(
                f"{path} has no array of rows named {wanted!r}. It has: {listed or 'none'}. "
                f"Correct the format's option `{option}`."
            )


def choose_columns(shapes: Shapes, names: Sequence[str], path: str, format_name: str, option: str) -> list[str]:
    """The arrays of one length. `shapes` has no scalars, and if there are `names`, only what they ask for."""
    for wanted in names:
        if not any(is_named(name, [wanted]) for name in shapes):
            raise DataError(f"{path} has no array of rows named {wanted!r}. Correct the format's option `{option}`.")
    by_length = defaultdict(list)
    for name, (shape, _) in shapes.items():
        by_length[shape[0]].append(name)
    if len(by_length) < 2:
        return list(shapes)

    chosen = max(by_length.values(), key=lambda group: _weight(shapes, group))
    if not names and all(_is_side_table(shapes, group, chosen) for group in by_length.values() if group is not chosen):
        return chosen
    lengths = "; ".join(f"{rows:,} rows in {', '.join(group[:5])}" for rows, group in list(by_length.items())[:5])
    raise DataError(
        f"the arrays in {path} differ in length: {lengths}. Name the ones that are columns, as in "
        f"`format: {{name: {format_name}, {option}: [{', '.join(chosen[:20])}]}}`."
    )


def _weight(shapes: Shapes, group: Sequence[str]) -> int:
    """The bytes in these arrays. An empty one counts as one row, so that a shard may have no rows."""
    return sum(max(shapes[name][0][0], 1) * math.prod(shapes[name][0][1:]) * shapes[name][1] for name in group)


def _is_side_table(shapes: Shapes, group: Sequence[str], chosen: Sequence[str]) -> bool:
    rows, other_rows = shapes[chosen[0]][0][0], shapes[group[0]][0][0]
    largest = shapes[max(chosen, key=lambda name: _weight(shapes, [name]))][0]
    last_names = {name.rpartition("/")[2] for name in chosen}
    looks_like_a_split = any(
        name.rpartition("/")[2] in last_names or (len(largest) > 1 and shapes[name][0][1:] == largest[1:])
        for name in group
    )
    looks_like_a_broken_column = abs(rows - other_rows) * 10 <= rows
    is_slight = other_rows > 0 and _weight(shapes, group) * 10 <= _weight(shapes, chosen)
    return (len(group) < len(chosen) or is_slight) and not looks_like_a_split and not looks_like_a_broken_column
