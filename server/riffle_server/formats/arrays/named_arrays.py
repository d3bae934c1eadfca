"""Which arrays of a file are its columns. A file may also hold scalars and side tables, such as class names."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from riffle_server.formats.base import Ambiguous, Format, Piece, ScanWarning
from riffle_server.formats.options import list_option
from riffle_server.formats.tensors import cut_rows
from riffle_server.recipe.node import some

Shapes = Mapping[str, tuple[tuple[int, ...], int]]  # by name: the shape, and the bytes of one value

SPLIT_WORD = re.compile(r"(?<![a-z])(?:train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?|eval)(?![a-z])", re.I)
_MOST_NAMED = 100
_SLIGHT = 8  # an array whose rows are this many times smaller than another's has no say in where pieces end


def names_option(format: Format, option: str) -> list[str]:
    """The names that a recipe gave: one, a list, or none."""
    value = format.options.get(option)
    names = [] if value is None else [value] if isinstance(value, str) else list_option(format, option)
    return [name.strip("/") for name in names]


def is_named(name: str, names: Sequence[str]) -> bool:
    """Whether `names` has this array, or a group that holds it."""
    return any(name == wanted or name.startswith(f"{wanted}/") for wanted in names)


def check_names(names: Sequence[str], present: Sequence[str], path: str, option: str) -> None:
    """Raises for a name that is none of those `present` in the file."""
    for wanted in names:
        if not any(is_named(name, [wanted]) for name in present):
            raise Ambiguous(
                f"{path} has no array of rows named {wanted!r}. It has: {some(present, 40) or 'none'}. "
                f"Correct the format's option `{option}`."
            )


def choose_columns(
    arrays: Shapes, names: Sequence[str], path: str, option: str, whole: str = "file"
) -> tuple[list[str], list[ScanWarning]]:
    """The arrays of one length. If there are `names`, `arrays` has only what they ask for.

    `whole` says what holds the arrays: a file or one of its groups, where the format can take that for one sample.
    """
    shapes = {name: facts for name, facts in arrays.items() if facts[0]}
    for wanted in names:
        if not any(is_named(name, [wanted]) for name in shapes):
            raise Ambiguous(f"{path} has no array of rows named {wanted!r}. Correct the format's option `{option}`.")
    by_length = defaultdict(list)
    for name, (shape, _) in shapes.items():
        by_length[shape[0]].append(name)
    chosen = max(by_length.values(), key=lambda group: _weight(shapes, group), default=[])
    others = [group for group in by_length.values() if group is not chosen]
    parts = "" if names else _parts(list(shapes), option, may_be_groups=option == "datasets" and whole == "file")
    as_one = f"If each {whole} is one sample, set `sample: {whole}`." if whole else ""

    if others and (names or not all(_is_side_table(shapes, group, chosen) for group in others)):
        lengths = "; ".join(f"{rows:,} rows in {', '.join(group[:5])}" for rows, group in list(by_length.items())[:5])
        fix = parts or f"Name the columns in the format's options, as in {_naming(option, chosen)}. {as_one}"
        raise Ambiguous(f"the arrays in {path} differ in length: {lengths}. {fix}".strip())
    warnings = []
    if left_out := [] if names else sorted(arrays.keys() - set(chosen)):
        text = (
            f"Left out, as not having the columns' number of rows: {some(left_out, 5)}. To read other arrays or end "
            "this warning, name the columns in the format's options, as in "
            f"{_naming(option, chosen or left_out)}. {as_one}"
        )
        warnings.append(ScanWarning(text.strip(), left_out[0]))
    if parts:
        text = f"Its arrays are read side by side, as columns. {parts} If they are columns, list them in `{option}`."
        warnings.append(ScanWarning(text))
    return chosen, warnings


def cut_at_chunks(rows: int, arrays: Sequence[tuple[int, int]], stored_bytes: int, other_bytes: int = 0) -> list[Piece]:
    """Pieces that end where chunks do. `arrays` has the bytes of a row and the rows of a chunk, for each."""
    widest = max(other_bytes, *(row_bytes for row_bytes, _ in arrays))
    steps = [chunk_rows for row_bytes, chunk_rows in arrays if row_bytes * _SLIGHT >= widest] or [1]
    common, row_bytes = math.lcm(*steps), other_bytes + sum(row_bytes for row_bytes, _ in arrays)
    return cut_rows(rows, row_bytes, stored_bytes, common if common <= _SLIGHT * max(steps) else max(steps))


def _parts(names: Sequence[str], option: str, may_be_groups: bool) -> str:
    """How to read these arrays, if their names suggest splits or episodes. Otherwise nothing."""
    siblings = defaultdict(set)  # by a parent and a name below its groups: the groups that have it
    for parts in (name.split("/") for name in names if may_be_groups):
        for depth, group in enumerate(parts[:-1]):
            siblings[tuple(parts[:depth]), tuple(parts[depth + 1 :])].add(group)
    for (above, _), found in sorted(siblings.items(), key=lambda item: (len(item[0][0]), item[0])):
        groups, parent = sorted(found), "".join(f"{part}/" for part in above)
        stems = {re.sub(r"\d+", "*", group) for group in groups}
        if len(splits := [group for group in groups if SPLIT_WORD.search(group)]) > 1:
            first = json.dumps(parent + min(splits, key=lambda group: "train" not in group.lower()))
            return f"Groups {some(splits, 5)} look like splits: read one with the format's option `groups: {first}`."
        if len(groups) > 2 or len(stems) < len(groups):
            pattern = json.dumps(parent + (min(stems) if len(stems) == 1 else "*"))
            return (
                f"Its groups look like episodes: read their rows in turn with the format's option `groups: {pattern}`."
            )
    by_split = defaultdict(list)
    for name in names:
        if word := SPLIT_WORD.search(name):
            by_split[word[0].lower()].append(name)
    if len(by_split) < 2:
        return ""
    one = by_split[min(by_split, key=lambda word: "train" not in word)]
    return f"Their names look like splits: read one with the format's option {_naming(option, one)}."


def _naming(option: str, names: Sequence[str]) -> str:
    return f"`{option}: {json.dumps(names[:_MOST_NAMED], ensure_ascii=False)}`"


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
