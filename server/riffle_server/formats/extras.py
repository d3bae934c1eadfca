"""The libraries that only some formats need."""

from __future__ import annotations

from importlib.util import find_spec

from riffle import RecipeError


def require_extra(extra: str, module: str, kind: str) -> None:
    """Without importing it, which only worker processes do."""
    if find_spec(module) is None:
        raise RecipeError(f'reading {kind} needs {module}. Install it: pip install "riffle-data[{extra}]"')
