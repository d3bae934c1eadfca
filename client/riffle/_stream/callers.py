"""Refuses the frameworks that would drop or repeat samples if they read a stream without their adapter.

They tell a dataset nothing about themselves, so the only sign is who is calling. A forked worker still has its parent's
stack, and a spawned one's dataset is pickled on that stack.
"""

from __future__ import annotations

import sys
import traceback
from types import FrameType

from riffle._wire.errors import RecipeError, RiffleError

_GO_BETWEENS = {"riffle", "torch", "torchdata", "multiprocessing"}


def check(evaluation: bool) -> None:
    modules = (module_of(frame) for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next((module for module in modules if module.partition(".")[0] not in _GO_BETWEENS), "")
    if caller == "accelerate.data_loader":
        raise RiffleError(
            "Accelerate has wrapped a Riffle stream, and would divide or skip its batches a second time. Use "
            "riffle.hf.Trainer in place of transformers.Trainer, or riffle.hf.prepare(accelerator, loader) in place "
            "of accelerator.prepare(loader). Leave out skip_first_batches: the stream resumes by itself."
        )
    if caller.endswith(".utilities.combined_loader") and not evaluation:
        raise RiffleError(
            "Lightning was given a loader of a Riffle stream. It would not restore the stream from a checkpoint made "
            "between epochs, nor tell it its rank. Use riffle.lightning.DataModule."
        )


def check_batching(caller: FrameType) -> None:
    """Only the direct caller counts, since a dataset of the user's in between may take the batches apart."""
    if module_of(caller) == "torch.utils.data._utils.fetch" and caller.f_locals.get("auto_collation"):
        raise RecipeError(
            "the DataLoader would make batches of the stream's batches, as its `batch_size` is 1 unless you set it. "
            "Give it batch_size=None, or use riffle.torch.DataLoader."
        )


def check_bare(caller: FrameType) -> None:
    if module_of(caller).startswith(("lightning.pytorch.", "pytorch_lightning.")):
        raise RiffleError(
            "Lightning was given a bare stream, whose batches it cannot use. Use riffle.lightning.DataModule."
        )


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))
