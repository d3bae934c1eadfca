"""The names of splits."""

from riffle_server.recipe.node import Node

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
    "development": "development",  # datasets that use this word have a validation split besides
}


def canonical_split(name: str) -> str:
    """The one name for a split that has several: "val" is "validation". Other names are unchanged."""
    return SPLIT_WORDS.get(name.lower(), name)


def by_split(node: Node, what: str) -> dict[str, Node]:
    """A mapping whose keys are splits, under their canonical names."""
    found: dict[str, Node] = {}
    for name, entry in node.entries(what).items():
        split = canonical_split(name)
        if split in found:
            raise entry.error(f"{name!r} is another name for {split!r}, which is already given. Rename one.")
        found[split] = entry
    return found
