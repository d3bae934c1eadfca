"""Refuses the frameworks that would drop, repeat or regroup samples if they read a stream without their adapter."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from riffle._wire.errors import RecipeError, RiffleError


def refuse_accelerate(dataset: object) -> None:
    """Accelerate's loaders become its active one before they start workers, or ask `dataset` for anything."""
    state = sys.modules.get("accelerate.state")
    wrapped: Any = state and state.GradientState().active_dataloader
    while type(wrapped).__module__ == "accelerate.data_loader":  # its loader, and then perhaps a dataset that divides
        wrapped = wrapped.dataset
    if wrapped is dataset:
        raise RiffleError(
            "Accelerate has wrapped a Riffle stream, and would divide or skip its batches a second time. Use "
            "riffle.hf.Trainer in place of transformers.Trainer, or riffle.hf.prepare(accelerator, loader) in place "
            "of accelerator.prepare(loader). Leave out skip_first_batches: the stream resumes by itself."
        )


def refuse_caller(caller: FrameType, evaluation: bool) -> None:
    """Lightning and PyTorch's DataLoader tell a dataset nothing about themselves, so the caller is the only sign.

    Only the direct one counts, since code of the user's in between may take the batches apart.
    """
    module = caller.f_globals.get("__name__", "")
    if module.endswith(".utilities.combined_loader") and not evaluation:
        raise RiffleError(
            "Lightning was given a loader of a Riffle stream. It would not restore the stream from a checkpoint made "
            "between epochs, nor tell it its rank. Use riffle.lightning.DataModule."
        )
    if module == "torch.utils.data._utils.fetch" and caller.f_locals.get("auto_collation"):
        raise RecipeError(
            "the DataLoader would make batches of the stream's batches, as its `batch_size` is 1 unless you set it. "
            "Give it batch_size=None, or use riffle.torch.DataLoader."
        )
