"""Connects to a Ray cluster."""

from __future__ import annotations

import importlib.util
import logging
import sys
from typing import Any

from riffle._wire.errors import RecipeError, Unavailable


def check_installed() -> None:
    if not sys.modules.get("ray") and importlib.util.find_spec("ray") is None:
        raise RecipeError('Ray is not installed: pip install "riffle-data[ray]"')


def join_cluster(address: str | None = None) -> Any:
    """Gives the `ray` module, connected. It never starts a cluster: replicas would end with this program."""
    check_installed()
    import ray

    if not ray.is_initialized():
        try:
            ray.init(address or "auto", log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            cause = str(error).strip().partition(". ")[0]
            raise Unavailable(
                f"cannot join a Ray cluster ({cause}). Run this on one of its nodes, or set RAY_ADDRESS."
            ) from None
    return ray
