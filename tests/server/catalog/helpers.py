"""Folders of files that only have names, and what listing them gives."""

import re

import pytest
import yaml

from riffle import RecipeError
from riffle_server.catalog.listing.listing import list_shards
from riffle_server.recipe.parse import parse_recipe
from riffle_server.storage.access import Storage


class Data:
    def __init__(self, folder):
        self.folder = folder

    def write(self, names, content="one row of text\n"):
        for name in names.split() if isinstance(names, str) else names:
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)

    def listing(self, path=".", **keys):
        return listing_of(path, str(self.folder), **keys)

    def names(self, path=".", **keys):
        return names_in(self.listing(path, **keys))

    def pasted(self, path="."):
        """What each `path:` that the error offers gives."""
        with pytest.raises(RecipeError) as error:
            self.listing(path)
        return [self.names(yaml.safe_load(offer)) for offer in re.findall(r"`path: (.*?)`", str(error.value))]


def listing_of(path, base="/", **keys):
    return list_shards(parse_recipe({"sources": [{"path": path, **keys}]}, base, "mix").sources[0], Storage())


def names_in(listing):
    return {split: " ".join(shard.name for shard in shards) for split, shards in listing.splits.items()}
