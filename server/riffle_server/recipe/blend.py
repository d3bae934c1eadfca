"""Megatron's blend list: weights and paths in turn, or paths alone."""

from dataclasses import replace

from riffle_server.recipe.document import Item
from riffle_server.recipe.node import Node, parse_number

_BLEND = 'weights and paths in turn, such as "30 web 70 code"'


def blend_sources(node: Node) -> list[Node]:
    """The sources that a blend stands for, as if each had been written out."""
    words = _words(node)
    numeric = [parse_number(word.text) is not None for word in words]
    pairs = len(words) % 2 == 0
    if not any(numeric):
        sources = [{"path": word} for word in words]
    elif pairs and all(numeric[::2]):
        sources = [{"weight": weight, "path": path} for weight, path in zip(words[::2], words[1::2], strict=True)]
    elif pairs and all(numeric[1::2]):
        sources = [{"path": path, "weight": weight} for path, weight in zip(words[::2], words[1::2], strict=True)]
    else:
        raise node.error(
            f"{sum(numeric)} weights and {len(words) - sum(numeric)} paths do not pair up. Write {_BLEND}. "
            "A path that holds spaces needs the list form, and one that is a number needs ./ before it."
        )
    listed = [Item(source, line=source["path"].line) for source in sources]
    return replace(node, item=replace(node.item, value=listed)).members(_BLEND)


def _words(node: Node) -> list[Item]:
    if not node.is_list:
        words = [word for word in node.text(_BLEND).split() if word != "\\"]  # as pasted from a shell script
        return [Item(word, word, node.item.line) for word in words]
    found = []
    for member in node.members(_BLEND):
        for word in member.one_or_more(_BLEND):
            parts = word.text(_BLEND).split(maxsplit=1)
            weighted = len(parts) == 2 and not member.is_list and parse_number(parts[0]) is not None
            found += [Item(part, part, word.item.line) for part in parts] if weighted else [word.item]
    return found
