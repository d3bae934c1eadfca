"""Installed stages, through a server."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
import yaml

from riffle import CheckpointError, DataError, RecipeError
from riffle._wire.checkpoint import decode
from riffle_server.order.keys import hash_one, key
from tests.cases.streams import recipe_of, write, write_jsonl, write_parquet
from tests.golden.test_digests import TOKENIZER
from tests.media.data import coordinates, image_file
from tests.promises import checkers, reference
from tests.promises.shapes import Job
from tests.promises.test_streams import last_checkpoint

TESTS = Path(__file__).parents[1]
TEXTS = [" ".join(["a", "b", f"u{n}@example.com", "b", "a", "c"][: n % 7]) for n in range(70)]


@pytest.fixture
def reviews(tmp_path):
    return write_jsonl(tmp_path / "reviews.jsonl", [{"id": n, "text": text} for n, text in enumerate(TEXTS)])


@pytest.fixture
def shown(reviews):
    """The recipe of the manual."""
    page = (TESTS.parent / "docs" / "stage-plugins.md").read_text()
    recipe = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    return recipe | {"sources": [recipe["sources"][0] | {"name": "a", "path": str(reviews)}]}


@pytest.fixture
def read(open_stream):
    def read(recipe, **options):
        with open_stream(recipe, **options) as stream:
            return [row | {"valid": bool(valid)} for b in stream for row, valid in zip(b.rows(), b.valid, strict=True)]

    return read


def test_the_example_keeps_the_promises_across_a_resume(open_stream, shown):
    def checked_ids(batch):
        for row, seed in zip(batch.rows(), batch.seed.tolist(), strict=True):
            draws = random.Random(hash_one(key("transform", "drop_words", 0), seed) >> 1)
            words = ["<email>" if "@" in word else word for word in TEXTS[row["id"]].split()]
            assert row["text"].split() == words
            assert row["noisy"].split() == [word for word in words if draws.random() >= 0.2]
        return batch["id"].tolist()

    def run(job, steps, resume=None):
        loops = []
        for rank in range(job.world_size):
            with open_stream(recipe, job.batch_size, rank=rank, world_size=job.world_size, resume=resume) as stream:
                loops.append(checkers.record(checkers.take(stream, steps), rank, job.world_size, 0, checked_ids))
        return loops

    recipe, kept = shown | {"epoch": "endless"}, [n for n in range(70) if n % 7 >= 3]
    mix = reference.Mix([reference.Source("a", [len(kept)])], 0, None, "endless")
    order = [(name, kept[row]) for name, row in reference.first_samples(mix, 200)]

    before = run(Job(2, 6), 5)
    after, same = (run(job, 4, last_checkpoint(before)) for job in (Job(3, 5), Job(2, 6)))

    checkers.check_one_order(before, order)
    checkers.check_exact_resume(same[:1], checkers.Loop(0, 2, run(Job(2, 6), 9)[0].batches[5:]))
    checkers.check_elastic([before, after], order)
    checkers.check_once_per_pass(checkers.merged(before + after), {"a": len(kept)})
    checkers.check_equal_steps(before, 5)


def test_the_example_and_its_checkpoint_are_as_recorded(open_stream, shown):
    def samples(stream):
        return [[row["id"], row["noisy"]] for batch in checkers.take(stream, 3) for row in batch.rows()]

    recorded = json.loads((TESTS / "golden" / "plugins.json").read_text())
    with open_stream(shown, 4) as stream:
        assert samples(stream) == recorded["start"]
        assert decode(stream.checkpoint()).order_version == 2
    with open_stream(shown, 4, resume=recorded["checkpoint"]) as stream:
        assert samples(stream) == recorded["then"]


def test_only_a_transform_may_change_at_a_resume(open_stream, read, shown):
    with open_stream(shown, 4) as stream:
        checkpoint = next(iter(stream)).checkpoint
    rest = read(shown | {"transform": {"name": "drop_words", "share": 1}}, resume=checkpoint)
    assert [row["noisy"] for row in rest] == [""] * 36
    with pytest.raises(CheckpointError):
        read(shown | {"map": None}, resume=checkpoint)


def test_an_evaluation_tells_the_transform(read, shown):
    assert all(row["noisy"] == row["text"] for row in read(shown, evaluation=True))


@pytest.mark.parametrize("scan", ["full", "lazy"])
def test_filters_and_maps_come_before_tokenizing(read, reviews, tmp_path, scan):
    tokenize = {"tokenizer": str(write(tmp_path / "tokenizer.json", json.dumps(TOKENIZER)))}
    stages = {"filter": [{"name": "min_words", "count": count} for count in (2, 5)], "map": "hide_emails"}
    found = read(recipe_of(reviews, stages, tokenize=tokenize, scan=scan), evaluation=True)
    by_hand = [{"id": n, "text": re.sub(r"\S+@\S+", "<email>", TEXTS[n])} for n in range(70) if n % 7 >= 5]
    expected = read(recipe_of(write_jsonl(tmp_path / "b.jsonl", by_hand), tokenize=tokenize), evaluation=True)
    assert [(row["text"], list(row["input_ids"])) for row in found] == [
        (row["text"], list(row["input_ids"])) for row in expected
    ]


def test_maps_run_in_turn_in_a_worker_and_reach_into_columns(read, server, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "to somebody@example.com", "meta": {"title": "abc"}}])
    [row] = read(recipe_of(path, map=["hide_emails", {"name": "length", "of": "text"}]))
    assert row["length"] == len("to <email>") and row["process"] != server.process.pid
    assert read(recipe_of(path, map={"name": "length", "of": "meta.title"}))[0]["length"] == 3


def test_a_transform_gets_decoded_clips(open_stream, tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"x": [image_file(coordinates(n, 8, 8)) for n in range(4)]})
    recipe = recipe_of(path, {"clips": {"length": 2}}, decode={"x": {"image": {"size": 8}}})
    with (
        open_stream(recipe) as plain,
        open_stream(recipe | {"transform": {"name": "scale", "by": 0.5}}) as scaled,
    ):
        [before], [after] = plain, scaled
    assert after["x"].dtype == np.float32 and after["x"].shape == (3, 2, 8, 8, 3)
    np.testing.assert_array_equal(after["x"], before["x"] / 2)


def test_each_source_has_its_own_transform(read, tmp_path):
    path = str(write_parquet(tmp_path / "a.parquet", {"x": [1, 2], "text": ["a b", "c"]}))
    sources = [{"name": str(by), "path": path, "transform": {"name": "scale", "by": by}} for by in (10, 100)]
    sources.append({"name": "words", "path": path, "columns": ["text"], "transform": "drop_words"})
    found = read({"sources": sources}, evaluation=True)
    assert [(row["x"], row["noisy"]) for row in found] == [
        *((x, None) for x in (10, 20, 100, 200)),
        *((None, text) for text in ("a b", "c")),
    ]
    with pytest.raises(RecipeError, match="column 'x' is float in one source and int64 in another"):
        read({"sources": [*sources, {"name": "plain", "path": path}]})


def test_a_bad_sample_may_become_a_filler_but_a_bug_never_does(read, tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"x": list(range(1, 41))})
    recipe = recipe_of(path, transform={"name": "scale", "bad": 13})
    with pytest.raises(DataError, match=r"row 12 of .*a\.parquet.*'scale' cannot use it: it is unlucky"):
        read(recipe)
    found = read(recipe | {"on_bad_sample": "filler"}, evaluation=True, batch_size=40)
    assert [(row["x"], row["valid"]) for row in found] == [(0, False) if x == 13 else (x, True) for x in range(1, 41)]
    with pytest.raises(DataError, match="'scale' failed: KeyError: 'oops'"):
        read(recipe_of(path, transform={"name": "scale", "bug": 13}, on_bad_sample="filler"))


def test_a_map_that_fails_is_not_taken_for_a_damaged_shard(read, reviews, tmp_path):
    tokenize = {"tokenizer": str(write(tmp_path / "tokenizer.json", json.dumps(TOKENIZER)))}
    with pytest.raises(DataError, match=r"reviews\.jsonl: among rows 0 to 69, the stage 'faulty' failed"):
        read(recipe_of(reviews, map={"name": "faulty", "fault": "short"}, tokenize=tokenize, on_error="skip"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"filter": "min_word"}, "no stage 'min_word' is installed. Did you mean 'min_words'"),
        ({"map": "riffle_extras:HideEmails"}, "no stage 'riffle_extras:hideemails' is installed"),
        ({"filter": [["id", ">", 3]]}, "belong under `where`"),
        ({"filter": "hide_emails"}, "Name it under `map`"),
        ({"filter": {"count": 3}}, "`name` is missing"),
        ({"filter": {"name": "min_words", "cuont": 3}}, "Did you mean 'count'"),
        ({"filter": {"name": "min_words", "count": "3"}}, "`count` must be a whole number"),
        ({"map": "missing"}, "does not load: ModuleNotFoundError"),
        ({"map": "not_a_stage"}, "it is not a subclass of RowFilter"),
        ({"map": {"name": "length", "of": "txt"}}, "Did you mean 'text'"),
        ({"transform": {"name": "scale", "column": "idd"}}, "Did you mean 'id'"),
        ({"transform": {"name": "scale", "column": "text"}}, "it needs numbers"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(read, reviews, settings, message):
    with pytest.raises(RecipeError, match=message):
        read(recipe_of(reviews, **settings))
