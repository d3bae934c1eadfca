"""The promises hold over the rows that `split_by` and `limit` choose."""

import json
import random

import pytest

from tests.cases.streams import write_jsonl
from tests.promises import checkers, reference, reference_rows
from tests.promises.shapes import Job
from tests.promises.test_streams import last_checkpoint, run

pytestmark = pytest.mark.usefixtures("private_server")

CASES = [("content", None), ("content", "40%"), ({"column": "user"}, 17), ({"column": "meta.name"}, None)]


def write_rows(folder, rng):
    ids = iter(range(1000))
    for shard in range(rng.randint(2, 4)):
        users = [rng.randrange(-5, 60) for _ in range(rng.randint(40, 90))]
        rows = [
            {"id": next(ids), "user": user, "meta": json.dumps({"name": "é" * (user % 7) + str(user)})}
            for user in users
        ]
        write_jsonl(folder / f"{shard}.jsonl", rows)
    return reference_rows.rows_in(folder)


@pytest.mark.parametrize(("by", "limit"), CASES, ids=str)
def test_chosen_rows_keep_the_promises_across_a_resume(tmp_path, by, limit):
    rng = random.Random(f"{by} {limit}")
    shares, split = {"train": rng.randint(1, 3), "test": 2}, rng.choice(["train", "test"])
    entries, ids = [], {}
    for name, weight in {"a": 3, "b": 1}.items():
        rows = reference_rows.in_split(write_rows(tmp_path / name, rng), shares, split, by)
        rows = [row for row in rows if row[2]["id"] >= 10]
        entries.append({"name": name, "path": str(tmp_path / name), "weight": weight, "where": [["id", ">=", 10]]})
        if limit:
            rows, entries[-1]["limit"] = reference_rows.limited(rows, limit), limit
        ids[name] = [values["id"] for *_, values in rows]
    recipe = {"sources": entries, "splits": shares, "split_by": by, "seed": rng.randrange(100), "epoch": "endless"}
    mix = reference.Mix([reference.Source(name, [len(ids[name])]) for name in ids], recipe["seed"], [3, 1], "endless")
    order = [(name, ids[name][row]) for name, row in reference.first_samples(mix, 480)]

    before = run(recipe, Job(2, 8, workers=2), 15, split=split)
    after, same = (run(recipe, job, 10, last_checkpoint(before), split=split) for job in (Job(3, 8), Job(2, 8)))

    samples = checkers.merged(before + after)
    checkers.check_one_order(before, order)
    checkers.check_exact_resume(same[:1], checkers.Loop(0, 2, run(recipe, Job(2, 8), 25, split=split)[0].batches[15:]))
    checkers.check_elastic([before, after], order)
    checkers.check_once_per_pass(samples, {name: len(each) for name, each in ids.items()})
    checkers.check_true_shares([sample.source for sample in samples], {"a": 3, "b": 1})
    checkers.check_equal_steps(before, 15)
    checkers.check_independent_consumers(before)
