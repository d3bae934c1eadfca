"""Reads a source through the catalog, in the test's own process."""

import re
import tempfile
from pathlib import Path

import pyarrow as pa
import yaml

from riffle_server.catalog.catalog import Catalog, Pin
from riffle_server.recipe.parse import parse_recipe
from riffle_server.storage.cache.cache import Cache
from riffle_server.storage.state.store import Store


class Machine:
    """A server's state and cache. Relative paths start at `base`."""

    def __init__(self, base):
        self.base = base
        home = Path(tempfile.mkdtemp(prefix=f"{base.name}-", dir=base.parent))
        self._catalog = Catalog(Store(str(home / "state")), Cache(home / "cache", 1 << 30))

    def read(self, path=".", split="train", pin=None, **keys):
        recipe = self._recipe(path, keys)
        return Reading(self._catalog.find(recipe, split, pin and {"data": pin}))

    def splits(self, path=".", **keys):
        return self._catalog.splits(self._recipe(path, keys))

    def by_split(self, column, path=".", **keys):
        return {split: sorted(self.read(path, split, **keys)[column]) for split in self.splits(path, **keys)}

    def _recipe(self, path, keys):
        return parse_recipe({"sources": [{"name": "data", "path": path, **keys}]}, str(self.base), "mix")


class Reading:
    def __init__(self, found):
        [self.snapshot] = found.snapshots
        self.notes = found.notes
        self.pin = Pin(self.snapshot.fingerprint, self.snapshot.shard_count)

    def __getitem__(self, name):
        return [row[name] for row in self.rows]

    @property
    def rows(self):
        return [row for block in self.blocks() for row in block]

    def blocks(self):
        names = tuple(self.snapshot.schema.names)
        for block in self.snapshot.block_numbers:
            batches = self.snapshot.reader.rows(block, names)
            yield [row for _, arrays in batches for row in pa.record_batch(arrays, names).to_pylist()]


def advice(message):
    """The keys of a source that each `key: value` in a message stands for."""
    return [yaml.safe_load(offer) for offer in re.findall(r"`((?:path|format|config): .*?)`", str(message))]
