"""The recipes that clients may open. They are read anew for each job, so edits and new files need no restart."""

from __future__ import annotations

import difflib
import hashlib
import json
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from riffle import RecipeError
from riffle._wire.recipe import RECIPE_SUFFIXES, recipe_digest
from riffle.v1 import riffle_pb2 as pb
from riffle_server.recipe.document import decode_text
from riffle_server.recipe.parse import is_recipe_text, parse_recipe, parse_recipe_text, recipe_for_data
from riffle_server.recipe.values import Recipe
from riffle_server.service.requests import check_name
from riffle_server.storage.secrets import redact_path

_MAX_RECIPE_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class Located:
    """A recipe that a request names. Making one reads nothing: `load` and `check` do."""

    scope: str  # what its jobs belong to
    commit_scope: str  # the same after any edit
    load: Callable[[], Recipe]
    check: Callable[[], object] = lambda: None  # raises unless the recipe exists, and is like the client's copy


class ServedRecipes:
    """Recipe files and folders of them. A name is looked up among the files found, never joined to a path."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = [path.absolute() for path in paths]
        for path in self._paths:
            if not path.exists():
                raise RecipeError(f"{path} does not exist. Name a recipe file, or a folder of them.")
            if path.is_file():
                self.locate(pb.RecipeRef(name=path.name), lambda name: True).load()
        if not any(_may_be_recipe(path) for paths in self.files().values() for path in paths):
            raise RecipeError(
                f"there is no recipe in {', '.join(map(str, self._paths))}. A recipe is a .yaml, .yml or .json file "
                "with `sources`, and a server takes no path to data. Write one, such as mix.yaml with "
                "`sources: [PATH_TO_DATA]`, and serve it or its folder."
            )

    def files(self) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for root in self._paths:
            for path in [root] if root.is_file() else sorted(root.rglob("*")):
                name = path.name if path == root else path.relative_to(root).as_posix()
                hidden = any(part.startswith(".") for part in name.split("/"))
                if path == root or (path.suffix.lower() in RECIPE_SUFFIXES and not hidden and path.is_file()):
                    found.setdefault(recipe_name(name), []).append(path)
        return found

    def locate(self, reference: pb.RecipeRef, is_visible: Callable[[str], bool]) -> Located:
        """An error suggests only recipes that `is_visible` passes."""
        if not reference.name:
            raise RecipeError("a shared server opens only the recipes that it serves. Give the name of one.")
        check_name("recipe", reference.name)
        name = recipe_name(reference.name)

        def read() -> tuple[Path, bytes]:
            return self._read(name, reference.local_digest, is_visible)

        def load() -> Recipe:
            path, text = read()
            return _parse(text, str(path.parent), name, path.name)

        return Located(name, name, load, read)

    def _read(self, name: str, local_digest: bytes, is_visible: Callable[[str], bool]) -> tuple[Path, bytes]:
        files = self.files()
        if name not in files:
            nearest = _nearest(name, list(filter(is_visible, files)))
            hint = f" Did you mean {nearest!r}?" if nearest else ""
            raise RecipeError(f"the server has no recipe {name!r}.{hint} Name one that `riffle serve` was given.")
        path, *others = dict.fromkeys(files[name])
        if others:
            raise RecipeError(f"the server has {len(others) + 1} recipes named {name!r}. Rename all but one.")
        text = _read(path)
        if local_digest and local_digest != recipe_digest(text):
            raise RecipeError(
                f"your file {path.name} differs from the server's recipe {name!r}, which is the one that would be "
                "used. Copy one over the other, or move your file away."
            )
        return path, text


class ClientRecipes:
    """A private server reads whatever its user's processes ask for."""

    def locate(self, reference: pb.RecipeRef, is_visible: Callable[[str], bool]) -> Located:
        if reference.json:  # nothing in a dict outlasts every edit, so its commits go by the job's name alone
            scope = f"recipe-{hashlib.sha256((reference.path + reference.json).encode()).hexdigest()[:12]}"
            return Located(scope, "/dict", lambda: parse_recipe(_from_json(reference.json), reference.path, "recipe"))
        if not reference.path:
            raise RecipeError("no recipe was given. Give a recipe file, a dict, or the path to data.")
        scope, commit_scope = _scope_of(reference.path), _scope_of(redact_path(reference.path))
        return Located(scope, commit_scope, lambda: recipe_at(reference.path, reference.text or None))


Recipes = ServedRecipes | ClientRecipes


def _nearest(name: str, served: Sequence[str]) -> str | None:
    """The name that ends in the most of the same parts, as a path to the file does, or else one spelled much alike."""
    parts = name.replace("\\", "/").split("/")
    for first in range(len(parts)):
        if ending := [each for each in served if f"/{each}".endswith("/".join(["", *parts[first:]]))]:
            return min(ending, key=len)
    return next(iter(difflib.get_close_matches(name, served, 1)), None)


def _scope_of(path: str) -> str:
    return f"{recipe_name(Path(redact_path(path)).name)}-{hashlib.sha256(path.encode()).hexdigest()[:12]}"


def local_path(typed: str) -> Path:
    """A `~` that names no user stays, as in a shell, where `Path.expanduser` would raise."""
    return Path(posixpath.expanduser(typed)).absolute()


def recipe_at(path: str, text: bytes | None = None) -> Recipe:
    """The recipe in the file at `path`, whose bytes may be given, or else a recipe for the data there."""
    file = local_path(path)
    suffix = file.suffix.lower()
    if text is None and suffix in RECIPE_SUFFIXES and file.is_file():
        text = _read(file, _MAX_RECIPE_BYTES)
    if text is not None and _is_recipe(text, suffix):
        return _parse(text, str(file.parent), recipe_name(file.name), file.name)
    return recipe_for_data(path)


def _may_be_recipe(path: Path) -> bool:
    """Folders of data hold such files too: dataset_info.json, or shards of JSON."""
    try:
        return _is_recipe(_read(path, _MAX_RECIPE_BYTES), path.suffix.lower())
    except RecipeError:  # whoever opens it is told why it cannot be read
        return True


def _is_recipe(text: bytes, suffix: str) -> bool:
    return is_recipe_text(text) or (suffix != ".json" and _is_meant_as_recipe(text))


def _is_meant_as_recipe(yaml: bytes) -> bool:
    """It has keys, however wrong, and is no list of paths."""
    lines = (line.strip() for line in decode_text(yaml).splitlines())
    first = next((line for line in lines if line and not line.startswith(("#", "%", "---"))), "")
    return b":" in yaml and not first.startswith(("-", "["))


_parse = lru_cache(32)(parse_recipe_text)  # every rank of a job asks for the same


def _read(path: Path, limit: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise RecipeError(f"recipe {path.name} cannot be read ({error.strerror}). Check its permissions.") from None


def _from_json(text: str) -> dict[str, object]:
    try:
        recipe: dict[str, object] = json.loads(text)
    except (ValueError, RecursionError):
        raise RecipeError("the recipe is not valid JSON.") from None
    return recipe


def recipe_name(name: str) -> str:
    """Without the suffix of a recipe file."""
    stem, dot, suffix = name.rpartition(".")
    return stem if stem and (dot + suffix).lower() in RECIPE_SUFFIXES else name
