"""Checks the arguments of a stream, and makes its Open."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from riffle._wire.errors import RecipeError
from riffle.v1 import riffle_pb2 as pb

_LAST = {"short": pb.LAST_SHORT, "pad": pb.LAST_PAD, "drop": pb.LAST_DROP}


def whole_number(name: str, value: Any, least: int = 0, most: int = (1 << 31) - 1) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not least <= number <= most:
        raise RecipeError(f"{name} is {value!r}. Give a whole number from {least:,} to {most:,}.")
    return number


def text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise RecipeError(f"{name} is {value!r}. Give a name.")
    return value.encode("utf-8", "backslashreplace").decode()


def basic_request(recipe: pb.RecipeRef, split: str, seed: int | None, evaluation: bool) -> pb.Open:
    seed = None if seed is None else whole_number("seed", seed, -(1 << 63), (1 << 63) - 1)
    request = pb.Open(
        recipe=recipe, split=text("split", split), seed=seed, evaluation=bool(evaluation), world_size=1, batch_size=1
    )
    request.understands.extend([pb.FEATURE_FILLERS_ANYWHERE, pb.FEATURE_ORIGINS])
    return request


def set_steps(request: pb.Open, batch_size: int | Mapping[str, int], last: str, single_source: bool) -> None:
    if last not in _LAST:
        raise RecipeError(f'last is {last!r}. Use "short", "pad" or "drop".')
    request.last, request.single_source = _LAST[last], bool(single_source)
    if isinstance(batch_size, Mapping) and batch_size:
        for name, size in batch_size.items():
            request.batch_sizes[text("a key of batch_size", name)] = whole_number(f"batch_size[{name!r}]", size, 1)
    else:
        request.batch_size = whole_number("batch_size", batch_size, 1)
