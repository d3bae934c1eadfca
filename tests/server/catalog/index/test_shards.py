import pyarrow as pa
import pytest

from riffle_server.catalog.index.disagreements import disagreements
from riffle_server.catalog.index.shards import ScanTask
from riffle_server.catalog.listing.listing import list_shards
from riffle_server.formats import Ambiguous, Piece, Scan, ScanWarning
from riffle_server.formats.text.plain import Text
from riffle_server.recipe.parse import parse_recipe
from riffle_server.storage.access import Storage
from riffle_server.storage.cache.cache import Cache


def tasks_of(folder, skip_damaged=False, **keys):
    for name in "abc":
        (folder / f"{name}.txt").write_text("row\n")
    [source] = parse_recipe({"sources": [{"name": "web", "path": "*.txt", **keys}]}, str(folder), "mix").sources
    return source, [ScanTask(each, {}, False, skip_damaged) for each in list_shards(source, Storage()).splits["train"]]


@pytest.mark.parametrize(("keys", "count"), [({}, 2), ({"columns": ["text"]}, 1)])
def test_the_warnings_of_scans_outlive_the_cache_and_come_once_for_a_source(tmp_path, monkeypatch, keys, count):
    warnings = [ScanWarning("Of all."), ScanWarning("Of one column.", "meta")]
    scan = Scan.of(pa.schema({"text": pa.string()}), [Piece(1, 4, 0, 4)], warnings=warnings)
    monkeypatch.setattr(Text, "scan", lambda *_: scan)
    (source, tasks), cache = tasks_of(tmp_path, **keys), Cache(tmp_path / "cache", 1 << 20)
    for task in tasks:
        task.run(cache)
    expected = [f'Source "web", a.txt and 2 more: {text}' for text, _ in warnings[:count]]
    assert list(disagreements(source, [task.cached(cache) for task in tasks], set(keys.get("columns", ())))) == expected


def test_a_shard_that_raises_a_question_is_not_skipped(tmp_path, monkeypatch):
    def ask(*_):
        raise Ambiguous("Which?")

    monkeypatch.setattr(Text, "scan", ask)
    with pytest.raises(Ambiguous):
        tasks_of(tmp_path, skip_damaged=True)[1][0].run(Cache(tmp_path / "cache", 1 << 20))
