"""Hugging Face: a Trainer that reads streams, `prepare` for Accelerate, and `causal_lm` for a model's arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from riffle._adapters.extras import check_version as _check_version
from riffle._adapters.extras import extra

with extra("riffle.hf", "hf"):
    import torch  # noqa: F401  (or its absence would be blamed on the wrong extra)

    from riffle._adapters.causal_lm import causal_lm

    _check_version("riffle.hf", "accelerate")
    from riffle._adapters.accelerate import prepare

if TYPE_CHECKING:
    from riffle._adapters.trainer import Trainer

__all__ = ["Trainer", "causal_lm", "prepare"]


def __getattr__(name: str) -> Any:
    """Transformers takes seconds to import, and a loop that uses Accelerate may not need it."""
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with extra("riffle.hf", "hf"):
        _check_version("riffle.hf", "transformers")
        from riffle._adapters.trainer import Trainer
    return Trainer
