"""What a full scan says before it has kept anyone waiting: its time left, and that its tokens will not fit."""

import itertools
import re

import pytest

from riffle import RecipeError
from riffle._wire.progress import ScanBar
from riffle_server.catalog.catalog import Catalog
from riffle_server.catalog.runners.tasks import Progress
from riffle_server.recipe.parse import parse_recipe
from riffle_server.stages import pipeline
from riffle_server.storage.cache.cache import Cache
from riffle_server.storage.state.store import Store
from tests.support.lazy_files import recipe_of, rows_of, write_corpus, write_shard, write_tokenizer


def find(home, recipe, disk=1 << 30, **options):
    catalog = Catalog(Store(str(home / "state")), Cache(home / "cache", disk))
    return catalog.find(parse_recipe(recipe | {"scan": "full"}, "/", "mix"), "train", **options)


def tokenizing(folder, **keys):
    return recipe_of(folder / "web", tokenize={"tokenizer": write_tokenizer(folder)}, **keys)


@pytest.fixture
def watch(monkeypatch):
    """Scans with a clock that only tokenizing moves, and returns the progress as it was before each call."""

    def watch(home, recipe, seconds_a_row, **options):
        progress, seen, clock, make = Progress(), [], [0.0], pipeline._make

        def timed(stage, rows, names):
            seen.append(progress.message())
            clock[0] += seconds_a_row * len(rows.numbers)
            return make(stage, rows, names)

        with monkeypatch.context() as patch:
            patch.setattr("riffle_server.catalog.runners.pace.monotonic", lambda: clock[0])
            patch.setattr("riffle_server.catalog.runners.tasks.CORES", 1)
            patch.setattr("riffle_server.catalog.catalog._SOURCES_AT_ONCE", 1)
            patch.setattr(pipeline, "_make", timed)
            find(home, recipe, progress=progress, **options)
        return seen

    return watch


def test_the_time_left_follows_bytes_includes_later_sources_and_leaves_out_what_is_cached(tmp_path, watch):
    write_corpus(tmp_path / "web", "jsonl", shards=2)
    find(tmp_path, recipe := tokenizing(tmp_path))
    for name, rows in {"web/x": 100, "web/y": 900, "later/z": 1000}.items():
        write_shard(tmp_path / f"{name}.jsonl", rows_of(1000, rows))
    recipe["sources"].append(recipe["sources"][0] | {"name": "later", "path": str(tmp_path / "later")})

    assert [each.seconds_left for each in watch(tmp_path, recipe, 1)] == pytest.approx([0, 1900, 1000], rel=0.1)


def test_the_time_left_falls_within_one_large_shard(tmp_path, watch):
    write_shard(tmp_path / "web" / "0.jsonl", [{"text": "w1", "pad": "x" * 10_000}] * 400)

    left = [each.seconds_left for each in watch(tmp_path, tokenizing(tmp_path, columns=["input_ids"]), 1)][1:]
    assert len(left) > 1 and left[0] == pytest.approx(300, rel=0.1)
    assert all(later < earlier for earlier, later in itertools.pairwise(left))


@pytest.mark.parametrize(
    ("seconds_a_row", "keys", "options", "is_suggested"),
    [(30, {}, {}, True), (0.1, {}, {}, False), (30, {"limit": 800}, {}, False), (30, {}, {"evaluation": True}, False)],
    ids=["long", "short", "needs totals", "evaluation"],
)
def test_a_lazy_scan_is_suggested_once_where_it_would_help(
    tmp_path, watch, caplog, monkeypatch, seconds_a_row, keys, options, is_suggested
):
    write_corpus(tmp_path / "web", "jsonl.zst")
    monkeypatch.setattr("riffle._wire.progress._LOG_SECONDS", -1)

    with ScanBar() as bar:
        for each in watch(tmp_path, tokenizing(tmp_path, **keys), seconds_a_row, **options):
            bar.update(each)
    assert len(re.findall("has about 6 hours left. .* set `scan: lazy` in the recipe", caplog.text)) == is_suggested
    assert re.search(r"Still tokenizing web: \d+ of \d+ shards done, about \d+ (hours|seconds) left", caplog.text)


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.zst", "parquet"])
def test_a_disk_that_the_tokens_will_not_fit_is_refused_after_a_sample(tmp_path, kind):
    write_corpus(tmp_path / "web", kind, shards=20)
    recipe = tokenizing(tmp_path, pack={"length": 8}, where=[["score", ">", 0]])
    needed = find(tmp_path / "roomy", recipe).snapshots[0].tokenized_bytes

    with pytest.raises(RecipeError, match=r"will take about .* a sample.*Raise --disk.*`scan: lazy`"):
        find(tmp_path, recipe, needed // 2)
    assert len(list(tmp_path.glob("cache/entries/scans/*/*"))) == 8
    assert not list(tmp_path.glob("cache/entries/tokens/*/*"))
    assert find(tmp_path, recipe, needed).snapshots[0].tokenized_bytes == needed


@pytest.mark.parametrize("keys", [{"limit": 300}, {"where": [["id", "<", 300]]}, {"splits": "1,9"}])
def test_tokens_that_fit_are_not_refused_for_what_a_sample_happens_to_hold(tmp_path, keys):
    write_corpus(tmp_path / "web", "jsonl", shards=20)
    needed = find(tmp_path / "roomy", tokenizing(tmp_path, **keys)).snapshots[0].tokenized_bytes

    assert find(tmp_path, tokenizing(tmp_path, **keys), needed).snapshots[0].rows == 300
