"""Lists of sources and groups: their names, paths and weights."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from riffle_server.recipe.blend import blend_sources
from riffle_server.recipe.mixing import parse_mix
from riffle_server.recipe.node import Fields, Node, normal_name
from riffle_server.recipe.paths import absolute_paths, shown
from riffle_server.recipe.settings import Settings
from riffle_server.recipe.splits import by_split
from riffle_server.recipe.values import Group, Mix, Source

LIST_KEYS = ("sources", "datasets", "blend")

_MEMBER_KEYS = ("name", "path", "weight", "target_proportion", "scale", "expect", "config", *LIST_KEYS, "mix")
_SOURCE = "a path, or a source such as {name: web, path: web/}"
_PATH = "a file, folder, pattern or manifest, a list of them, or paths by split"

Paths = Mapping[str | None, tuple[str, ...]]


@dataclass(frozen=True, slots=True)
class _Member:
    node: Node
    fields: Fields
    name: str | None
    paths: Paths | None  # None in a group
    weight: Fraction | None


class SourceParser:
    """Parses the lists of one recipe."""

    def __init__(self, base: str) -> None:
        self.base = base
        self.notes: list[str] = []
        self.settings = Settings(base, self.notes)
        self._member_keys = (*_MEMBER_KEYS, *self.settings.keys_of("source"))
        self._places: dict[str, str] = {}  # by full name

    def group(self, node: Node, fields: Fields, inherited: Mapping[str, Any], key: str = "", name: str = "") -> Group:
        listing = fields.one_of(*LIST_KEYS)
        if listing is None:
            raise node.error("it has no sources. Add a list such as `sources: [{path: data/}]`.")
        spelling, listed = listing
        nodes = blend_sources(listed) if spelling == "blend" else listed.members(f"a list, each member {_SOURCE}")
        members = [self._member(member) for member in nodes]
        mix = self._mix(listed, members, fields.given("mix"))
        settings = self.settings.inherit(inherited, fields)

        built: list[Source | Group] = []
        for index, (member, own_name) in enumerate(zip(members, _shown_names(members), strict=True)):
            full_key = f"{key}/{member.name or f'#{index}'}" if key else member.name or f"#{index}"
            full_name = f"{name}/{own_name}" if name else own_name
            if full_name in self._places:
                raise member.node.error(f"the name {full_name!r} is taken by {self._places[full_name]}. Rename one.")
            self._places[full_name] = member.node.place
            if member.paths is None:
                built.append(self.group(member.node, member.fields, settings, full_key, full_name))
            else:
                built.append(self._source(member, member.paths, settings, full_key, full_name))
        return Group(key, name, tuple(built), mix, _weight(fields), _scale(fields), node.place)

    def _member(self, node: Node) -> _Member:
        if node.is_mapping:
            fields = node.fields(self._member_keys, _SOURCE)
        else:
            node.text(_SOURCE)
            fields = Fields(path=node)
        content = fields.one_of("path", *LIST_KEYS)
        if content is None:
            raise node.error("it has no `path`. Add one, or make it a group with `sources` of its own.")
        is_source = content[0] == "path"
        for key in () if is_source else ("expect", "config"):
            if misplaced := fields.given(key):
                raise misplaced.error(f"`{key}` belongs to one source. Move it beside a `path`.")
        name = _name(named) if (named := fields.given("name")) else None
        return _Member(node, fields, name, self._paths(content[1]) if is_source else None, _weight(fields))

    def _paths(self, node: Node) -> Paths:
        def resolved(entry: Node) -> tuple[str, ...]:
            texts = (member.text(_PATH) for member in entry.one_or_more(_PATH))
            return tuple(path for text in texts for path in absolute_paths(text.rstrip("\n"), self.base))

        if node.is_mapping:
            return {split: resolved(entry) for split, entry in by_split(node, _PATH).items()}
        return {None: resolved(node)}

    def _mix(self, listed: Node, members: Sequence[_Member], mix: Node | None) -> Mix:
        weights = [member.weight for member in members if member.weight is not None]
        if not weights:
            return parse_mix(mix) if mix else Mix()
        if mix:
            raise mix.error(
                f"the rule {parse_mix(mix).rule} ignores the weights of these sources. Remove them or `mix`."
            )
        for member in members:
            if member.weight is None:
                raise member.node.error("it has no weight, but others in its list do. Give all a weight, or none.")
        total = sum(weights)
        if total == 0:
            raise listed.error("all weights are 0. Give at least one source a weight above 0.")
        if abs(total - 1) > 1e-9 and any(member.fields.given("target_proportion") for member in members):
            self.notes.append(f"{listed.place}: the proportions sum to {float(total):.10g}, so they were scaled to 1.")
        return Mix("weights")

    def _source(self, member: _Member, paths: Paths, inherited: Mapping[str, Any], key: str, name: str) -> Source:
        expect = member.fields.given("expect")
        counts = expect.fields(("rows", "tokens"), "{rows: 7473, tokens: 1361845}") if expect else Fields()
        settings, mix = self.settings.inherit(inherited, member.fields), member.fields.given("mix")
        if mix and not settings.get("partition"):
            raise mix.error("`mix` belongs beside a list of `sources`, or a `partition`. Move it there.")
        if mix and settings["partition"].weights:
            raise mix.error(f"the rule {parse_mix(mix).rule} ignores the partition's weights. Remove them or `mix`.")
        return Source(
            key,
            name,
            paths,
            member.weight,
            _scale(member.fields),
            mix=parse_mix(mix) if mix else Mix(),
            config=config.text("a config's name") if (config := member.fields.given("config")) else None,
            expect_rows=counts["rows"].integer() if "rows" in counts else None,
            expect_tokens=counts["tokens"].integer() if "tokens" in counts else None,
            place=member.node.place,
            **self.settings.source_arguments(settings),
        )


def _name_from_path(path: str, parts: int = 1) -> str:
    name = "/".join([part for part in shown(path).split("://")[-1].split("/") if part][-parts:])
    return normal_name(name.encode(errors="replace").decode()) or "data"


def _name(node: Node) -> str:
    name = normal_name(node.text("a name"))
    if (
        not name
        or any(part.startswith("#") for part in name.split("/"))
        or name != name.encode(errors="replace").decode()
    ):
        raise node.expected("a name that is text and does not start with #")
    return name


def _weight(fields: Fields) -> Fraction | None:
    weight = fields.one_of("weight", "target_proportion")
    return weight[1].number() if weight else None


def _scale(fields: Fields) -> Fraction:
    return scale.number(positive=True) if (scale := fields.given("scale")) else Fraction(1)


def _shown_names(members: Sequence[_Member]) -> list[str]:
    """A source with no name takes as many of its path's last parts as tell it apart, or else a number too."""
    names = [member.name or f"group{index + 1}" for index, member in enumerate(members)]
    paths = {
        index: (member.paths.get("train") or next(iter(member.paths.values())))[0]
        for index, member in enumerate(members)
        if member.name is None and member.paths is not None
    }
    unclear = list(paths)
    for parts in range(1, 5):
        for index in unclear:
            names[index] = _name_from_path(paths[index], parts)
        origins = Counter(name for name, _ in {(name, paths.get(index)) for index, name in enumerate(names)})
        unclear = [index for index in unclear if origins[names[index]] > 1]
    taken = {member.name for member in members}
    for index, member in enumerate(members):
        while member.name is None and names[index] in taken:
            names[index] += f"-{index + 1}"
        taken.add(names[index])
    return names
