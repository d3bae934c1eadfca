"""Hugging Face: a Trainer that reads streams, and `prepare` for loops that use Accelerate."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from riffle._adapters.extras import extra

with extra("riffle.hf", "hf"):
    import torch  # noqa: F401  (or its absence would be blamed on the wrong extra)

    from riffle._adapters.accelerate import prepare

if TYPE_CHECKING:
    from riffle._adapters.trainer import Trainer

__all__ = ["Trainer", "prepare"]


def __getattr__(name: str) -> Any:
    """Transformers takes seconds to import, and a loop that uses Accelerate may not need it."""
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with extra("riffle.hf", "hf"):
        from riffle._adapters.trainer import Trainer
    return Trainer
