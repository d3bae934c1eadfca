"""Checks the arguments of a stream, and makes its Open."""

from __future__ import annotations

import logging
import operator
import os
import sys
from collections.abc import Mapping
from typing import Any

from riffle._wire.errors import RecipeError
from riffle.v1 import riffle_pb2 as pb

log = logging.getLogger("riffle")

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
    return pb.Open(
        recipe=recipe, split=text("split", split), seed=seed, evaluation=bool(evaluation), world_size=1, batch_size=1
    )


def set_steps(request: pb.Open, batch_size: int | Mapping[str, int], last: str, single_source: bool) -> None:
    if last not in _LAST:
        raise RecipeError(f'last is {last!r}. Use "short", "pad" or "drop".')
    request.last, request.single_source = _LAST[last], bool(single_source)
    if isinstance(batch_size, Mapping) and batch_size:
        for name, size in batch_size.items():
            request.batch_sizes[text("a key of batch_size", name)] = whole_number(f"batch_size[{name!r}]", size, 1)
    else:
        request.batch_size = whole_number("batch_size", batch_size, 1)


def set_rank(request: pb.Open, rank: int | None, world_size: int | None) -> None:
    if rank is None or world_size is None:
        found_rank, found_size, origin = _launcher()
        alone = world_size == 1
        world_size = (found_size or 1) if world_size is None else world_size
        rank = (0 if alone else found_rank) if rank is None else rank
        if rank is None and world_size != 1:
            raise RecipeError("there are several ranks, but nothing says which this is. Pass `rank`, or set RANK.")
        rank = rank or 0
        log.info("Streaming as rank %s of %s (%s).", rank, world_size, origin)
    request.world_size = whole_number("world_size", world_size, 1)
    request.rank = whole_number("rank", rank)
    if request.rank >= request.world_size:
        raise RecipeError(f"rank is {rank}, but world_size is {world_size}. Ranks count from 0, up to world_size - 1.")


def spans_machines(world_size: int) -> bool:
    local = os.environ.get("LOCAL_WORLD_SIZE", "")
    nodes = os.environ.get("SLURM_JOB_NUM_NODES", "")
    return world_size > 1 and ((local.isdigit() and int(local) < world_size) or (nodes.isdigit() and int(nodes) > 1))


def _launcher() -> tuple[int | None, int | None, str]:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size(), "from torch.distributed"
    rank, size = (os.environ.get(name, "").strip() for name in ("RANK", "WORLD_SIZE"))
    if not all(value.isdigit() for value in (rank, size) if value):
        raise RecipeError(f"RANK is {rank!r} and WORLD_SIZE is {size!r}. Set both to whole numbers, or neither.")
    return (
        int(rank) if rank else None,
        int(size) if size else None,
        "from RANK and WORLD_SIZE" if size else "by default",
    )
