"""Turns the `recipe` argument into what a server is told."""

from __future__ import annotations

import datetime
import hashlib
import json
import os
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from riffle._wire.errors import RecipeError
from riffle.v1 import riffle_pb2 as pb

RecipeArgument = str | os.PathLike[str] | Mapping[str, Any]
RECIPE_SUFFIXES = (".yaml", ".yml", ".json")
_MAX_RECIPE_BYTES = 16 << 20  # a larger .json file is data


def recipe_digest(text: bytes) -> bytes:
    return hashlib.sha256(text.replace(b"\r", b"")).digest()


def recipe_reference(recipe: RecipeArgument, private: bool) -> pb.RecipeRef:
    if isinstance(recipe, Mapping):
        if not private:
            raise RecipeError(
                "a shared server opens only the recipes that it serves, so a dict cannot be sent to it. "
                'Save it as YAML in the served folder and give its name, or use server="local".'
            )
        return pb.RecipeRef(json=json.dumps(recipe, default=_plain), path=str(Path.cwd()))
    if not isinstance(recipe, str | os.PathLike):
        raise RecipeError(f"recipe is a {type(recipe).__name__}. Give a recipe file, a dict, or the path to data.")
    name = os.fspath(recipe)
    if "://" in name and private:
        return pb.RecipeRef(path=name)
    path = Path(posixpath.expanduser(name))  # a `~` that names no user stays, as in a shell
    if private:
        return pb.RecipeRef(path=str(path.absolute()), text=_text_of(path))
    candidates = (_text_of(Path(f"{path}{suffix}")) for suffix in ("", *RECIPE_SUFFIXES[:2]))
    text = next(filter(None, candidates), None)
    # Of a path to a file of ours, only the last part can be a name at the server.
    name = path.name if text and (path.is_absolute() or ".." in path.parts) else name.removeprefix("./")
    return pb.RecipeRef(name=name, local_digest=text and recipe_digest(text))


def _text_of(path: Path) -> bytes | None:
    try:
        is_recipe = path.suffix.lower() in RECIPE_SUFFIXES and path.stat().st_size <= _MAX_RECIPE_BYTES
        return path.read_bytes() if is_recipe else None
    except (OSError, ValueError):
        return None


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    raise RecipeError(f"the recipe holds a {type(value).__name__}. Use only text, numbers, paths, lists and dicts.")
