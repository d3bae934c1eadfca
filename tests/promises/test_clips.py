"""The promises hold over clips, and each clip has the rows that a slow reference gives."""

import random

import pytest

from riffle import Stream
from tests.cases.streams import write_jsonl
from tests.promises import checkers, reference, reference_rows
from tests.promises.reference_clips import clips_of
from tests.promises.shapes import Job
from tests.promises.test_streams import last_checkpoint

pytestmark = pytest.mark.usefixtures("private_server")


def write_episodes(folder, rng):
    ids = iter(range(10_000))
    for shard in range(rng.randint(2, 3)):
        episodes = [name for name in rng.choices(range(30), k=12) for _ in range(rng.randint(1, 14))]
        rows = [{"id": next(ids), "episode": episode, "ok": rng.random() > 0.05} for episode in episodes]
        write_jsonl(folder / f"{shard}.jsonl", rows)
    return reference_rows.rows_in(folder)


def run(recipe, job, steps, resume=None):
    loops = []
    for rank in range(job.world_size):
        with Stream(recipe, job.batch_size, rank=rank, world_size=job.world_size, resume=resume) as stream:
            for index in range(job.workers):
                with stream.for_worker(index, job.workers) as worker:
                    batches = checkers.take(worker, steps // job.workers)
                    loops.append(checkers.record(batches, rank, job.world_size, index, ids_of_clips))
    return loops


def ids_of_clips(batch):
    return list(map(tuple, batch["id"].tolist()))


@pytest.mark.parametrize("seed", range(4))
def test_clips_keep_the_promises_across_a_resume(tmp_path, seed):
    rng, entries, ids = random.Random(seed), [], {}
    shares, by, length = {"train": 3, "test": 1}, {"column": "episode"}, rng.randint(1, 5)
    for name, weight in {"a": 3, "b": 1}.items():
        options = {"length": length, "stride": rng.randint(1, 4), "within": rng.choice(["episode", None])}
        rows = reference_rows.in_split(write_episodes(tmp_path / name, rng), shares, "train", by)
        clips = clips_of([row for row in rows if row[2]["ok"]], **options)
        entries.append({"name": name, "path": str(tmp_path / name), "weight": weight, "clips": options})
        entries[-1] |= {"where": [["ok", "=", True]], "columns": ["id"]}
        if seed % 2:
            entries[-1]["limit"], chosen = "70%", reference_rows.limited([clip[0] for clip in clips], "70%")
            clips = [clip for clip in clips if clip[0] in chosen]
        ids[name] = [tuple(values["id"] for *_, values in clip) for clip in clips]
    recipe = {"sources": entries, "splits": shares, "split_by": by, "seed": seed, "epoch": "endless"}
    mix = reference.Mix([reference.Source(name, [len(ids[name])]) for name in ids], seed, [3, 1], "endless")
    order = [(name, ids[name][clip]) for name, clip in reference.first_samples(mix, 500)]

    before = run(recipe, Job(2, 8, workers=2), 16)
    after, same = (run(recipe, job, 10, last_checkpoint(before)) for job in (Job(3, 8), Job(2, 8)))

    samples = checkers.merged(before + after)
    checkers.check_one_order(before, order)
    checkers.check_exact_resume(same[:1], checkers.Loop(0, 2, run(recipe, Job(2, 8), 26)[0].batches[16:]))
    checkers.check_elastic([before, after], order)
    checkers.check_once_per_pass(samples, {name: len(each) for name, each in ids.items()})
    checkers.check_true_shares([sample.source for sample in samples], {"a": 3, "b": 1})
    checkers.check_equal_steps(before, 16)
    checkers.check_independent_consumers(before)
