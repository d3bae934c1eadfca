"""`buckets` as users meet it. tests/promises/test_partitions.py checks its order."""

import json
import re
from itertools import islice

import numpy as np
import pytest
import yaml

import riffle
from riffle._wire.checkpoint import decode
from tests.cases.streams import batches, column, recipe_of, write, write_jsonl, write_parquet
from tests.golden.test_digests import TOKENIZER
from tests.support.commands import json_lines, run_here
from tests.support.servers import write_recipe

DURATIONS = np.random.default_rng(0).lognormal(1.8, 0.6, 3000).clip(0.5, 30).round(2)
BUCKETS = {"by": "duration", "budget": 80}


@pytest.fixture
def speech(tmp_path):
    return write_parquet(tmp_path / "data" / "0.parquet", {"id": range(3000), "duration": DURATIONS}).parent


def ids(some_batches):
    return [each for batch in some_batches for each in batch["id"][batch.valid].tolist()]


def waste(some_batches):
    padded = sum(len(batch.valid) * batch["duration"].max() for batch in some_batches)
    return 1 - DURATIONS.sum() / padded, DURATIONS.sum() / (80 * len(some_batches))


def test_default_buckets_keep_within_the_budget_and_waste_little_of_it(speech):
    found = batches(recipe_of(speech, buckets=BUCKETS), 256)
    assert sorted(ids(found)) == list(range(3000))
    assert max(len(batch.valid) * batch["duration"].max() for batch in found) <= 80
    padding, filled = waste(found)
    assert padding < 0.1 and filled > 0.8


def test_a_step_holds_one_bucket_on_all_ranks_with_as_many_samples_as_fit(speech):
    recipe = recipe_of(speech, buckets=BUCKETS | {"edges": [2, 8, 10]})
    ranks = [batches(recipe, 16, rank=rank, world_size=2, last="pad") for rank in range(2)]
    for step in zip(*ranks, strict=True):
        [bucket] = set(np.searchsorted([2, 8, 10], np.concatenate([batch["duration"] for batch in step])))
        assert [len(batch.valid) for batch in step] == [[16, 10, 8, 2][bucket]] * 2
    assert sorted(ids(ranks[0] + ranks[1])) == list(range(3000))


def test_an_evaluation_gives_each_row_once_and_len_counts_the_steps(speech):
    for evaluation in (False, True):
        with riffle.Stream(recipe_of(speech, buckets=BUCKETS | {"count": 5}), 64, evaluation=evaluation) as stream:
            assert len(decode(stream.checkpoint()).bucket_edges) == 4
            steps, found = len(stream), list(stream)
        assert (len(found), sorted(ids(found))) == (steps, list(range(3000)))


def test_the_checkpoint_keeps_the_edges_when_the_budget_changes_or_a_source_joins(speech, tmp_path):
    recipe = recipe_of(speech, buckets=BUCKETS)
    before = batches(recipe, 256)[:100]
    after = batches(recipe | {"buckets": BUCKETS | {"budget": 200}}, 256, resume=before[-1].checkpoint)
    assert sorted(ids(before + after)) == list(range(3000))
    assert 160 < max(batch["duration"].sum() for batch in after) <= 200

    longer = write_parquet(tmp_path / "long.parquet", {"id": range(-500, 0), "duration": np.linspace(20, 70, 500)})
    recipe |= {"sources": [*recipe["sources"], {"name": "long", "path": str(longer)}], "accept_changes": ["sources"]}
    joined = batches(recipe, 256, resume=before[-1].checkpoint)
    assert len({*ids(before + joined)}) == len(ids(before + joined)) and min(ids(joined)) < 0
    assert max(len(batch.valid) * batch["duration"].max() for batch in joined) <= 80
    assert decode(joined[0].checkpoint).bucket_edges == decode(before[0].checkpoint).bucket_edges


@pytest.mark.parametrize(("epoch", "expected"), [("first_exhausted", 1000), ("all_exhausted", 3000)])
def test_a_source_is_exhausted_by_all_its_buckets_together(speech, tmp_path, epoch, expected):
    small = write_parquet(tmp_path / "small.parquet", {"id": range(-1000, 0), "duration": DURATIONS[:1000]})
    recipe = {"sources": [str(speech), str(small)], "mix": "equal", "epoch": epoch}
    recipe["buckets"] = BUCKETS | {"budget": 300, "edges": [1.2, 5, 10]}  # the first holds less than a batch
    found = batches(recipe, 256)
    counts = [(np.array(ids(some)) < 0) == (epoch == "first_exhausted") for some in (found[:-1], found)]
    assert counts[0].sum() < expected <= counts[1].sum()
    assert ids(batches(recipe, 256, resume=found[-3].checkpoint)) == ids(found[-2:])


def test_a_budget_below_the_longest_sample_is_refused_on_resuming_too(speech):
    checkpoint = batches(recipe_of(speech, buckets=BUCKETS), 256)[0].checkpoint
    with pytest.raises(riffle.RecipeError, match="budget of 20"):
        batches(recipe_of(speech, buckets=BUCKETS | {"budget": 20}), resume=checkpoint)


def test_text_is_bucketed_by_its_tokens(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": "a b " * (n % 20)} for n in range(400)])
    tokenize = {"tokenizer": str(write(tmp_path / "tokenizer.json", json.dumps(TOKENIZER)))}
    found = batches(recipe_of(file, tokenize=tokenize, buckets={"by": "input_ids", "budget": 128}), 32)
    masks = [batch.padded("input_ids")[1] for batch in found]
    assert max(mask.size for mask in masks) <= 128 and sum(map(len, masks)) == 400
    assert sum(mask.sum() for mask in masks) > 0.85 * sum(mask.size for mask in masks)


def test_pairs_go_by_their_longer_side_and_naming_one_side_gets_a_warning(tmp_path, caplog):
    lengths, sides = np.random.default_rng(0).integers(1, 30, (2, 200)), ["chosen_input_ids", "rejected_input_ids"]
    columns = {side: [[1] * length for length in own] for side, own in zip(sides, lengths, strict=True)}
    file = write_parquet(tmp_path / "a.parquet", columns | {"id": range(200), "longer": lengths.max(axis=0)})

    def steps(by, budget=60):
        return [ids([batch]) for batch in batches(recipe_of(file, buckets={"by": by, "budget": budget}))]

    assert steps(sides) == steps("longer") and "one side" not in caplog.text
    assert steps(sides[0]) != steps(sides) and f"by: [{', '.join(sides)}]" in caplog.text
    with pytest.raises(riffle.RecipeError, match="29 in 'chosen_input_ids' or 'rejected_input_ids'"):
        steps(sides, budget=28)


def test_a_sample_over_the_budget_is_refused_at_the_start_with_advice_that_works(speech):
    buckets = BUCKETS | {"budget": 25}
    with pytest.raises(riffle.RecipeError, match=rf"row {DURATIONS.argmax():,} of .*0\.parquet") as error:
        riffle.Stream(recipe_of(speech, buckets=buckets), 8)
    advice = yaml.safe_load(re.search("`(where: .*?)`", str(error.value))[1])
    assert len(column("id", recipe_of(speech, advice, buckets=buckets))) == (DURATIONS <= 25).sum()


@pytest.mark.parametrize("lengths", [[0, 0, 0], [5, 5, 5], [1e-9, 3, 80]])
def test_odd_lengths_are_served(tmp_path, lengths):
    file = write_parquet(tmp_path / "a.parquet", {"duration": lengths})
    assert sorted(column("duration", recipe_of(file, buckets=BUCKETS))) == lengths
    assert "bucket up to" in run_here("plan", write_recipe(tmp_path / "r.yaml", recipe_of(file, buckets=BUCKETS)))[0]


@pytest.mark.parametrize(
    ("lengths", "settings", "message"),
    [
        ([1, None], {}, "row 1 of a.parquet has a null"),
        ([1, -2], {}, "which is no length"),
        ([1, float("inf")], {}, "budget of 80"),
        (["a"], {}, "needs a number or a list"),
        ([[1]], {"pack": {"length": 8, "column": "duration"}}, "nothing to do"),
        ([1], {"buckets": BUCKETS | {"edges": [90]}}, "at most the budget"),
        ([1], {"buckets": BUCKETS | {"edges": [9], "count": 3}}, "edges.*count"),
        ([1], {"buckets": {"by": "duration"}}, "budget"),
    ],
)
def test_mistakes_are_refused(tmp_path, lengths, settings, message):
    with pytest.raises(riffle.RiffleError, match=message):
        batches(
            recipe_of(write_parquet(tmp_path / "a.parquet", {"duration": lengths}), **{"buckets": BUCKETS} | settings)
        )


def test_peek_and_explain_work_under_buckets_and_a_dataset_is_refused(speech, tmp_path):
    file = write_recipe(tmp_path / "r.yaml", recipe_of(speech, buckets=BUCKETS))
    with riffle.Stream(file, 256) as stream:
        found = list(islice(stream, 5))
    explained = json_lines("explain", file, "--checkpoint", found[-1].checkpoint, "--steps", "1:4", "--json")
    assert [each["row"] for each in explained] == ids(found[1:4])
    assert "duration" in run_here("peek", file)[0]
    with pytest.raises(riffle.RecipeError, match="has `buckets`"):
        riffle.Dataset(file)


def test_plan_foresees_the_steps_the_padding_and_the_use_of_the_budget(speech, tmp_path):
    file = write_recipe(tmp_path / "r.yaml", recipe_of(speech, buckets=BUCKETS | {"edges": [4, 8, 16]}))
    [plan], found = json_lines("plan", file, "--json", "--batch-size", 16), batches(file, 16)
    assert plan["steps"] == len(found)
    edges = np.array([4, 8, 16, DURATIONS.max()])
    for number, (bucket, size) in enumerate(zip(plan["buckets"], [16, 10, 5, 2], strict=True)):
        own = DURATIONS[edges.searchsorted(DURATIONS) == number]
        facts = {"edge": edges[number], "samples": len(own), "drawn": len(own), "batch": size}
        shares = {"padding": 1 - own.mean() / edges[number], "filled": size * own.mean() / 80}
        assert bucket == pytest.approx(facts | shares)
    text = run_here("plan", file, "--batch-size", 16)[0]
    bound, filled = map(float, re.search(r"At most (.*)% is padding, and whole batches fill (.*)%", text).groups())
    assert bound == pytest.approx(100 - 100 * DURATIONS.sum() / edges[edges.searchsorted(DURATIONS)].sum(), abs=0.01)
    assert 100 * waste(found)[0] <= bound
    assert filled == pytest.approx(100 * waste(found)[1], abs=1)
