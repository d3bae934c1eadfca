"""Finds installed stage plug-ins by name. A recipe can choose among them, but never names code."""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass, field
from typing import Any

from riffle_server.recipe.node import Node, suggestion
from riffle_server.stages.plugins.base import Plugin, RowFilter, RowMap, SampleTransform

PLUGIN_GROUP = "riffle.stages"
KINDS: dict[str, type[Any]] = {"filter": RowFilter, "map": RowMap, "transform": SampleTransform}
_BUILT_IN = {"filter": "where", "map": "template", "transform": "decode"}
_CHOICE = "the name of an installed stage, or one with options such as {name: min_words, count: 3}"


@dataclass(frozen=True, slots=True)
class StageChoice:
    name: str
    options: str  # JSON, with sorted keys
    version: int
    kind: type[Plugin] = field(compare=False, repr=False)
    place: str = field(default="", compare=False, repr=False)

    @property
    def plugin(self) -> Any:
        """Only the class and options go to a worker, so a plug-in may hold what cannot be pickled."""
        return _instance(self.kind, self.options)


Choices = tuple[StageChoice, ...]


def parse_choices(node: Node, key: str) -> Choices | None:
    if node.is_off or node.value == []:
        return None
    return tuple(_choice(member, key) for member in node.one_or_more(_CHOICE))


def _choice(node: Node, key: str) -> StageChoice:
    if node.is_list:
        raise node.expected(_CHOICE, "Conditions on columns belong under `where`.")
    named = node.entries(_CHOICE).get("name") if node.is_mapping else node
    if named is None:
        raise node.error(f"`name` is missing. Write {_CHOICE}.")
    name = named.text(_CHOICE).strip().lower()
    kind = _find(named, name, key)
    fields = node.fields(("name", *kind.option_names), _CHOICE) if node.is_mapping else dict[str, Node]()
    values = {option: each.value if each.item.is_quoted else each.plain() for option, each in fields.items()}
    values.pop("name", None)
    try:
        choice = StageChoice(name, json.dumps(values, sort_keys=True, allow_nan=False), kind.version, kind, node.place)
    except (TypeError, ValueError):
        raise node.error(
            "an option must be text, a finite number, true, false, or a list or mapping of them."
        ) from None
    try:
        choice.plugin.reads()
    except Exception as error:  # another package's code may raise anything
        raise node.error(f"the stage {name!r} does not take these options: {describe(error)}.") from None
    return choice


def describe(error: Exception) -> str:
    """A ValueError is the plug-in's own message. Of others the type tells much, as with KeyError."""
    return (str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}").rstrip(".")


def _find(node: Node, name: str, key: str) -> type[Plugin]:
    """Only the plug-in that is named is imported, so a broken one stops no other recipe."""
    from importlib.metadata import entry_points  # slow, and most runs never need it

    installed = entry_points(group=PLUGIN_GROUP)
    entries = {entry.value: entry for entry in installed if entry.name.lower() == name}
    if not entries:
        known = f"The installed ones are: {', '.join(sorted(installed.names))}. " if installed else ""
        raise node.error(
            f"no stage {name[:200]!r} is installed. {suggestion(name, installed.names)}{known}Install its package "
            f"where the server runs, or see whether the built-in `{_BUILT_IN[key]}` will do."
        )
    if len(entries) > 1:
        raise node.error(f"{' and '.join(sorted(entries))} are both called {name!r}. Uninstall one of them.")
    [(value, entry)] = entries.items()
    try:
        loaded = entry.load()
        own_key = next((each for each, kind in KINDS.items() if issubclass(loaded, kind)), None)
        if own_key is None or loaded.__abstractmethods__:
            raise TypeError("it is not a subclass of RowFilter, RowMap or SampleTransform with all their methods")
    except Exception as error:
        raise node.error(
            f"the plug-in for stage {name!r} ({value}) does not load: {describe(error)}. Repair its package."
        ) from None
    if own_key != key:
        raise node.error(f"{name!r} is a {KINDS[own_key].__name__}. Name it under `{own_key}`.")
    found: type[Plugin] = loaded
    return found


@functools.lru_cache(256)
def _instance(kind: type[Plugin], options: str) -> Plugin:
    return kind(json.loads(options))
