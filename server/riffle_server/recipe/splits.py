"""The names of splits, and the keys `splits` and `split_by`."""

import re
from fractions import Fraction
from typing import Literal

from riffle_server.recipe.node import Node, parse_number
from riffle_server.recipe.values import Splits

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
    "development": "development",  # datasets that use this word have a validation split besides
}
_MEGATRON_SPLITS = ("train", "validation", "test")
_FORMS = 'shares such as {train: 98, validation: 2}, or two or three numbers such as "969,30,1"'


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


def parse_split_by(node: Node) -> Literal["hash", "range"]:
    choices: tuple[Literal["hash", "range"], ...] = ("hash", "range")
    return node.choice(choices)


def parse_splits(node: Node) -> Splits | None:
    if node.is_off:
        return None
    if node.is_mapping:
        shares = {name: entry.number() for name, entry in by_split(node, _FORMS).items()}
        if "train" not in shares:
            raise node.error(
                "`train` has no share, so no rows would be left to train on. Give every split its share, as in "
                "{train: 0.9, validation: 0.1}."
            )
    else:
        shares = dict(zip(_MEGATRON_SPLITS, _megatron_shares(node), strict=False))
    total = sum(shares.values())
    if not total:
        raise node.error("all shares are 0. Give at least one split a share above 0.")
    normalised = tuple((name, share / total) for name, share in shares.items() if share)
    return Splits(normalised, "hash" if node.is_mapping else "range")


def _megatron_shares(node: Node) -> list[Fraction]:
    if node.is_list:
        parsed: list[Fraction | None] = [member.number() for member in node.members(_FORMS)]
    else:
        parsed = [parse_number(word) for word in re.findall(r"[^\s,;:/\[\]]+", node.text(_FORMS))]
    shares = [share for share in parsed if share is not None and share >= 0]
    # A lone 0.9 is a mistake, but a lone 1 or 100 says that all is for training.
    if len(shares) < len(parsed) or (len(shares) not in (2, 3) and shares not in ([1], [100])):
        raise node.expected(_FORMS)
    return shares
