"""Finds out which rank a stream is, and checks that it fits with the job's other processes."""

from __future__ import annotations

import hashlib
import logging
import os
import sys
from typing import Any

from riffle._stream.arguments import whole_number
from riffle._wire.errors import DataError, RecipeError
from riffle.v1 import riffle_pb2 as pb

log = logging.getLogger("riffle")

_IF_INDEPENDENT = "If each is meant to read everything, pass rank=0, world_size=1."
_inherited_group: Any = None  # a forked child must not use it, since it shares its parent's socket to the store


def set_rank(request: pb.Open, rank: int | None, world_size: int | None) -> bool:
    """Returns whether the stream is rank 0 of 1 only because nothing says otherwise, and no warning was given."""
    is_assumed = False
    if rank is None or world_size is None:
        found_rank, found_size, origin = _stated_rank()
        is_assumed = world_size is None and found_size is None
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
    return is_assumed and not _warn_of_other_tasks()


def warn_of_private_servers(request: pb.Open) -> None:
    local_sizes = (_number(name) for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"))
    spans_machines = any(0 < size < request.world_size for size in local_sizes) or _number("SLURM_JOB_NUM_NODES") > 1
    if spans_machines and request.world_size > 1 and request.rank == 0:
        unchecked = (
            "Without torch.distributed, nothing checks that they see the same files. If they do not, samples are "
            "repeated and lost. "
        )
        log.warning(
            "This job spans machines, and each machine's private server reads all the data. "
            "%sRun `riffle serve` once, and set RIFFLE_SERVER.",
            unchecked if _process_group() is None else "",
        )


class GroupCheck:
    """Checks a newly opened stream against torch.distributed's process group, as soon as there is one.

    Ranks compare their files through the group's store. Nobody waits there, so a rank without a stream is not missed.
    """

    def __init__(self, request: pb.Open, opened: pb.Opened, is_assumed: bool) -> None:
        self._request, self._opened, self._is_assumed = request, opened, is_assumed
        self._is_due, self._difference = True, ""

    def run(self) -> None:
        if self._is_due and (group := _process_group()) is not None:
            self._is_due = False
            if self._is_assumed and group.size() > 1:
                log.warning(
                    "This stream was opened before init_process_group, so it is rank 0 of 1, and every process gets "
                    "the same batches. Open it afterwards, or pass rank=%d, world_size=%d. %s",
                    group.rank(),
                    group.size(),
                    _IF_INDEPENDENT,
                )
            if self._request.world_size > 1 and group is not _inherited_group:
                try:
                    self._difference = self._compare_files(group)
                except RuntimeError as error:  # the store's host has ended
                    log.warning("Cannot check that all ranks see the same files (%s).", str(error).partition("\n")[0])
        if self._difference:
            raise DataError(self._difference)

    def _compare_files(self, group: Any) -> str:
        """The first rank to get here states what it sees, and each later one compares."""
        store, opened = _store_of(group), self._opened
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun keeps its store when it restarts the ranks
        stream = restart, opened.job, self._request.split, self._request.evaluation, [s.name for s in opened.sources]
        key = f"riffle/{hashlib.sha256(repr(stream).encode()).hexdigest()[:32]}"
        opening = store.add(f"{key}/opened by {group.rank()}", 1)  # files may change between one opening and the next
        fingerprints = {state.key: state.fingerprint.hex() for state in opened.checkpoint.phase.sources}
        own = [
            f"{fingerprints[source.key]} rank {group.rank()} sees {source.shards:,} shards with {source.rows:,} rows"
            for source in opened.sources
        ]
        first = store.compare_set(f"{key}/{opening}", "", "\n".join(own)).decode().splitlines()
        for source, ours, theirs in zip(opened.sources, own, first, strict=True):
            (our_fingerprint, we_see), (their_fingerprint, they_see) = ours.split(" ", 1), theirs.split(" ", 1)
            if our_fingerprint != their_fingerprint:
                return (
                    f'the ranks do not read the same data for source "{source.name}", so samples would be repeated and '
                    f"lost: {we_see}, and {they_see}. Give every machine the same files, recipe and tokenizer, or run "
                    "`riffle serve` once and set RIFFLE_SERVER."
                )
        edits = f"digest {opened.edits_digest.hex()}"
        if store.compare_set(f"{key}/{opening}/edits", "", edits).decode() != edits:
            return "the ranks do not have the same rows in `ban` or `seen`. Give every machine the same files."
        return ""


def _stated_rank() -> tuple[int | None, int | None, str]:
    if (group := _process_group()) is not None:
        return group.rank(), group.size(), "from torch.distributed"
    rank, size = (os.environ.get(name, "").strip() for name in ("RANK", "WORLD_SIZE"))
    if not all(value.isdigit() for value in (rank, size) if value):
        raise RecipeError(f"RANK is {rank!r} and WORLD_SIZE is {size!r}. Set both to whole numbers, or neither.")
    return (
        int(rank) if rank else None,
        int(size) if size else None,
        "from RANK and WORLD_SIZE" if size else "by default",
    )


def _warn_of_other_tasks() -> bool:
    """A launcher's tasks may be one job's ranks or independent runs, so its numbers are offered and not taken."""
    launchers = [  # MPI comes first: under Slurm its processes inherit the variables of the task that started them
        ("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("MPI", "PMI_RANK", "PMI_SIZE"),
        ("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ]
    if "SLURM_STEP_ID" in os.environ or _number("SLURM_PROCID"):  # sbatch sets SLURM_NTASKS too, for its one process
        launchers.append(("Slurm", "SLURM_PROCID", "SLURM_NTASKS"))
    for launcher, rank, size in launchers:
        if rank in os.environ and (tasks := _number(size)):
            if tasks > 1:
                fix = f'rank=int(os.environ["{rank}"]), world_size=int(os.environ["{size}"])'
                log.warning(
                    "%s started %d tasks, but this stream is rank 0 of 1, so all get the same batches. To divide the "
                    "data, pass %s. %s",
                    launcher,
                    tasks,
                    fix,
                    _IF_INDEPENDENT,
                )
            return tasks > 1
    return False


def _number(variable: str) -> int:
    value = os.environ.get(variable, "").strip()
    return int(value) if value.isdecimal() else 0


def _store_of(group: Any) -> Any:
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    # PyTorch 2.6 has no public way. Only past releases get here, so this name can no longer change.
    return sys.modules["torch.distributed.distributed_c10d"]._get_process_group_store(group)


def _process_group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    is_ready = distributed is not None and distributed.is_available() and distributed.is_initialized()
    return distributed.group.WORLD if distributed and is_ready else None


def _note_fork() -> None:
    global _inherited_group
    _inherited_group = _process_group()


os.register_at_fork(after_in_child=_note_fork)
