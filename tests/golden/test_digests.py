"""Pins the digests that checkpoints and replicas compare, as release 1.0 computed them. If one fails, fix the code."""

import json

import pytest

from riffle_server.catalog.catalog import Catalog
from riffle_server.recipe.parse import parse_recipe
from riffle_server.run.run_order import settings_digest
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.storage.cache.cache import Cache
from riffle_server.storage.state.store import Store
from tests.cases.streams import write, write_jsonl
from tests.support.token_files import write_megatron

pytest.importorskip("tokenizers")

# Written out, since a tokenizer's digest is that of its file.
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {"type": "WordLevel", "vocab": {"?": 0, "<eos>": 1, "a": 2, "b": 3}, "unk_token": "?"},
}
TOKENIZE = {"tokenizer": "tokenizer.json"}
WHERE = [[["n", ">=", 3], ["lang", "in", ["en", "de"]]], [["text", "=", None]]]
TEMPLATE = {"text": "b {text}", "other": "{{{n}}}"}
BEST_FIT = {"length": 8, "method": "best_fit", "too_long": "truncate", "shift": True, "eos": 0, "pad": 1}

# The keys of the source, and those of the recipe.
CASES = {
    "plain": ({}, {}),
    "all turned off": ({"where": [], "template": False, "columns": False, "splits": False, "tokenize": False}, {}),
    "hashed splits": ({}, {"splits": {"train": 3, "test": 1}, "shuffle": {"window": 10000}}),
    "ranges": ({"splits": {"train": 3, "test": 1}, "split_by": "range"}, {}),
    "hash stated": ({"splits": "7,2,1"}, {"split_by": "hash"}),
    "where": ({"where": WHERE, "expect": {"rows": 40}}, {}),
    "template and columns": ({"template": TEMPLATE, "columns": ["other", {"id": "n"}]}, {}),
    "tokenize": ({}, {"tokenize": TOKENIZE}),
    "tokenize a renamed column": ({"columns": {"body": "text"}, "tokenize": TOKENIZE | {"column": "body"}}, {}),
    "all": ({"where": WHERE, "template": TEMPLATE, "splits": "9,1"}, {"tokenize": TOKENIZE, "pack": BEST_FIT}),
    "tokens need no tokenizer": ({"path": "tokens"}, {"tokenize": TOKENIZE, "pack": {"length": 8, "eos": False}}),
}
# For each case: the digest of its settings, its snapshot's fingerprint, and the recipe's identity.
RELEASED = {
    "plain": "4024b475 74a46e4d161e4fbacc4ec0d4 3d8eccbe10c6ec8e2fe4a1d5170d2b0b",
    "all turned off": "4024b475 74a46e4d161e4fbacc4ec0d4 3d8eccbe10c6ec8e2fe4a1d5170d2b0b",
    "hashed splits": "881c54ee b8148dcd6f08ea7c396d2512 bb52cc89f90462cc6ea0d0aad508df4e",
    "ranges": "3d542143 389af7cda5c4ad4e82eacc8f 47d210da74a0c819e81bdb9f1307dd42",
    "hash stated": "ddd49d53 9edb95b63933bb417a044146 0a3ab044c57703025bc5afe4f518302c",
    "where": "ce4880ef 463ea7cbec2d81bf15824f7c dfe035296c51d6dde15957e6355572bd",
    "template and columns": "4024b475 74a46e4d161e4fbacc4ec0d4 3f3898f9ee6edc3a9fe653ad7bc688a2",
    "tokenize": "ff51ad26 5053509b2baae9cd959a9ec7 7efa2be51728f6e684351194465652fc",
    "tokenize a renamed column": "6702f9b9 5053509b2baae9cd959a9ec7 e96b7d7232710ba7fd7a9ea32d03c357",
    "all": "d8f27731 08af9ab399deafa56fcada97 1081e81c18a76f491fe71508f223199e",
    "tokens need no tokenizer": "ece32b67 9b83f7a8c38422c7cf90dac7 935dcb0d7eb29ee7b3597df920b1c3db",
}


def digests(folder, source, settings):
    for lang in ("en", "fr"):
        write_jsonl(folder / "rows" / f"lang={lang}" / "a.jsonl", [{"n": n, "text": "a b " * n} for n in range(20)])
    write_megatron(folder / "tokens", [[n] * n for n in range(1, 20)])
    write(folder / "tokenizer.json", json.dumps(TOKENIZER))
    group = {"name": "group", "sources": [{"name": "data", "path": "rows"} | source]}
    recipe = parse_recipe({"sources": [group], **settings}, str(folder), "mix")
    found = Catalog(Store(str(folder / "state")), Cache(folder / "cache", 1 << 30)).find(recipe, "train")
    identity = ScannedRecipe(recipe, "train", found).identity
    return f"{settings_digest(recipe, recipe.sources[0]).hex()} {found.snapshots[0].fingerprint.hex()} {identity.hex()}"


@pytest.mark.parametrize("name", CASES)
def test_the_digests_are_those_of_the_first_release(tmp_path, name):
    assert digests(tmp_path, *CASES[name]) == RELEASED[name]
