"""Resuming on a new machine, damage in mid-run, changed data and replicas."""

import os
import shutil
from itertools import islice

import pytest

import riffle
from riffle._wire.checkpoint import decode, encode
from riffle_server.catalog.catalog import Catalog
from riffle_server.catalog.lazy.staging import Staging
from riffle_server.delivery.spans import ConsumerId, SpanCutter
from riffle_server.recipe.parse import parse_recipe
from riffle_server.run.run_order import Geometry
from riffle_server.run.saved import pins_for, read_checkpoint
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.run.seeker import Seeker
from riffle_server.storage.cache.cache import Cache
from riffle_server.storage.counters import COUNTERS
from riffle_server.storage.state.store import Store
from tests.promises.checkers import take
from tests.support.lazy_files import recipe_of, rows_of, write_corpus, write_shard, write_tokenizer
from tests.support.servers import write_recipe


def ids(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


def ids_of(recipe, steps, **options):
    with riffle.Stream(recipe, 10, **options) as stream:
        return ids(take(stream, steps))


def checkpoint_after(recipe, steps, **options):
    with riffle.Stream(recipe, 10, **options) as stream:
        stream.seek(stream.step + steps)
        return stream.checkpoint()


def until_error(recipe, message):
    """The IDs that came before it, and the last checkpoint."""
    given = []
    with riffle.Stream(recipe, 10) as stream:
        with pytest.raises(riffle.DataError, match=message):
            for batch in take(stream, 500):
                given += ids([batch])
        return given, stream.checkpoint()


def spoil(path):
    data = bytearray(path.read_bytes())
    at = len(data) // 2
    data[at : at + 200] = b"\0\xff" * 100
    path.write_bytes(data)


class Machine:
    """A server's parts in this process, with nothing cached but what `state` shares. Nothing is counted ahead."""

    def __init__(self, home, monkeypatch, state=None):
        self.catalog = Catalog(Store(str(home / "state")), Cache(home / "cache", 1 << 30, state))
        self.parts, rows = [], Staging.rows
        monkeypatch.setattr("riffle_server.run.lazy_sources.LazySource.count_ahead", lambda *_: None)
        monkeypatch.setattr(Staging, "rows", lambda *arguments: self.parts.append(1) or rows(*arguments))

    def step_from(self, recipe, checkpoint):
        recipe, saved = parse_recipe(recipe, "/", "mix"), read_checkpoint(decode(checkpoint))
        found = self.catalog.find(recipe, "train", pins_for(recipe, "train", False, saved))
        stream = Seeker(ScannedRecipe(recipe, "train", found)).resume(Geometry(1, 10), saved)
        span = SpanCutter(stream.run_order, stream.mark, ConsumerId(), 0, 1).next()
        return encode(stream.run_order.checkpoint(span.after, stream.anchor))


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.zst", "parquet"])
def test_a_resume_with_an_empty_cache_reads_one_window_wherever_the_run_stood(tmp_path, monkeypatch, kind):
    write_corpus(tmp_path / "web", kind, shards=30)
    recipe = recipe_of(tmp_path / "web")
    corpus = sum(path.stat().st_size for path in (tmp_path / "web").iterdir())

    for steps in (40, 405, 700):  # a pass has 450
        checkpoint, machine = checkpoint_after(recipe, steps), Machine(tmp_path / str(steps), monkeypatch)
        before = COUNTERS.bytes_read
        assert machine.step_from(recipe, checkpoint) == checkpoint_after(recipe, steps + 1)
        assert 8 <= len(machine.parts) <= 9  # the window, and one more if the step ends in the next round
        assert COUNTERS.bytes_read - before < corpus * 0.5


def test_counts_are_shared_through_the_state_store_and_rows_are_not(tmp_path, monkeypatch):
    write_corpus(tmp_path / "web", "jsonl.zst")
    recipe, state = recipe_of(tmp_path / "web"), Store(str(tmp_path / "shared"))
    checkpoint = checkpoint_after(recipe, 30)

    first = Machine(tmp_path / "first", monkeypatch, state).step_from(recipe, checkpoint)
    second = Machine(tmp_path / "second", monkeypatch, state)
    assert (second.step_from(recipe, checkpoint), second.parts) == (first, [])
    assert {record.key[1] for record in state.list(("cache",))} == {"results"}


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.zst", "json.gz", "parquet"])
def test_damage_in_mid_run_is_named_and_the_last_checkpoint_stays_good(tmp_path, caplog, kind):
    write_corpus(tmp_path / "sound", kind)
    shutil.copytree(tmp_path / "sound", tmp_path / "web")
    recipe, expected = recipe_of(tmp_path / "web"), ids_of(recipe_of(tmp_path / "sound"), 90)
    late = max(range(1, 6), key=lambda shard: expected.index(150 * shard + 75))
    spoil(path := tmp_path / "web" / f"part-{late:02}.{kind}")

    given, checkpoint = until_error(recipe, f"{path.name}.*on_error: skip")
    assert given == expected[: len(given)] != []

    skipping = recipe | {"on_error": "skip"}
    rest = ids_of(skipping, 90, resume=checkpoint)
    assert f"Left out a damaged block: {path}" in caplog.text
    assert given + rest == ids_of(skipping, 90 + len(given) // 10)
    lost = set(expected) - set(given + rest)
    assert {number // 150 for number in lost} == {late}
    assert len(lost) < 90 if kind == "jsonl" else len(lost) == 150  # so small a Parquet file is read in one piece
    assert len(set((given + rest)[: 900 - len(lost)])) == 900 - len(lost)

    shutil.copy(tmp_path / "sound" / path.name, path)
    assert given + ids_of(recipe, 90 - len(given) // 10, resume=checkpoint) == expected


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("jsonl", lambda row: row | {"url": ""}, "has a column 'url'"),
        ("jsonl", lambda row: {"body": row["text"]}, "has no column 'id'"),
        ("jsonl.zst", lambda row: row | {"score": "high"}, "column 'score' is int64 in .* but string"),
        ("jsonl", lambda row: row | {"score": 0.5}, "column 'score' is double here"),
        ("parquet", lambda row: {"id": row["id"], "text": row["text"]}, "has no column 'score'"),
    ],
)
def test_a_shard_with_other_columns_is_named_even_where_damage_is_skipped(tmp_path, kind, change, message):
    write_corpus(tmp_path, kind, shards=2)
    write_shard(tmp_path / f"part-99.{kind}", list(map(change, rows_of(300, 150))))
    recipe = recipe_of(tmp_path, on_error="skip", shuffle={"window": "8KiB"})

    given, checkpoint = until_error(recipe, f"(?=.*part-99).*{message}")
    if "has no column 'id'" not in message:
        recipe["sources"][0]["columns"] = ["id"]
        assert sorted(given + ids_of(recipe, 45 - len(given) // 10, resume=checkpoint)) == list(range(450))


def test_a_checkpoint_follows_its_files_to_another_place_and_leaves_out_new_ones(tmp_path):
    write_corpus(tmp_path / "web", "jsonl.zst")
    expected, checkpoint = ids_of(recipe_of(tmp_path / "web"), 120), checkpoint_after(recipe_of(tmp_path / "web"), 30)

    shutil.move(tmp_path / "web", tmp_path / "moved")
    write_shard(tmp_path / "moved" / "new.jsonl.zst", rows_of(900, 150))
    assert ids_of(recipe_of(tmp_path / "moved"), 90, resume=checkpoint) == expected[300:]


@pytest.mark.parametrize("change", ["size", "content", "scan"])
def test_other_data_is_refused_unless_it_is_accepted_and_then_starts_a_pass(tmp_path, change):
    write_corpus(tmp_path, "jsonl", shards=3)
    recipe = recipe_of(tmp_path)
    checkpoint = checkpoint_after(recipe | {"scan": "full" if change == "scan" else "lazy"}, 20)
    for path in tmp_path.iterdir() if change != "scan" else ():
        path.write_text(path.read_text().replace("w1", "v1" if change == "content" else "vv1"))
        os.utime(path, (1, 1))

    with pytest.raises(riffle.CheckpointError, match=r"accept_changes: \[data\]"):
        ids_of(recipe, 1, resume=checkpoint)
    recipe["accept_changes"] = ["data"]
    expected = ids_of(recipe, 45, resume=checkpoint)
    assert sorted(expected) == list(range(450))
    assert ids_of(recipe, 25, resume=checkpoint_after(recipe, 20, resume=checkpoint)) == expected[200:]


def test_a_source_that_is_removed_and_comes_back_goes_on_where_it_was(tmp_path):
    write_corpus(tmp_path / "a", "jsonl", shards=2)
    write_shard(tmp_path / "b" / "0.jsonl", rows_of(1000, 50))
    with_a = recipe_of(tmp_path / "a", accept_changes=["sources"])
    with_b = with_a | {"sources": [{"name": "b", "path": str(tmp_path / "b")}]}

    later = checkpoint_after(with_b, 7, resume=checkpoint_after(with_a, 12))
    assert ids_of(with_a, 30, resume=later) == ids_of(with_a, 42)[120:]


def test_replicas_and_a_server_with_no_room_for_tokens_give_the_batches_of_one_server(tmp_path, serve, s3):
    write_corpus(tmp_path / "web", "jsonl.zst", shards=3)
    for kind in ("jsonl", "parquet"):
        write_corpus(tmp_path / "web", kind, shards=2)
    spoil(tmp_path / "web" / "part-01.jsonl")
    keys = {"tokenize": {"tokenizer": write_tokenizer(tmp_path)}, "pack": {"length": 4}, "on_error": "skip"}
    shards = ["*.jsonl", "*.jsonl.zst", "*.parquet"]
    local = recipe_of(tmp_path, path=[str(tmp_path / "web" / each) for each in shards], **keys)
    url = s3.upload(tmp_path / "web")
    remote = recipe_of(tmp_path, path=[f"{url}/{each}" for each in shards], storage=s3.options, **keys)
    recipe = write_recipe(tmp_path / "mix.yaml", remote)
    replicas = f"{serve(recipe).address},{serve(recipe, '--disk', '1KiB').address}"

    def batches(recipe, **options):
        with riffle.Stream(recipe, 200, rank=1, world_size=2, **options) as stream:
            return [(batch["input_ids"].tolist(), batch.checkpoint) for batch in islice(stream, 20)]

    expected = batches(local)
    assert batches("mix", server=replicas) == expected
    assert decode(expected[-1][1]).phase.sources[0].round.pass_number == 1
