"""The promises through real streams: seeded random shapes, and the faults that users of other loaders have met."""

import random
import statistics
from collections import Counter
from dataclasses import replace
from itertools import combinations, islice, takewhile

import numpy as np
import pytest

from riffle import CheckpointError, RecipeError, Stream
from tests.promises import checkers, reference
from tests.promises.checkers import merged, record, take
from tests.promises.corpus import write_source
from tests.promises.shapes import EPOCHS, MIXES, Job, expected_loops, random_job, random_recipe, without_checkpoints
from tests.support.servers import write_recipe

pytestmark = pytest.mark.usefixtures("private_server")


def run(recipe, job, steps=None, resume=None, **options):
    """A loop for each rank and worker, with its batches of the next `steps` steps, or else of one epoch."""
    loops = []
    for rank in range(job.world_size):
        options |= {"rank": rank, "world_size": job.world_size, "last": job.last, "single_source": job.single_source}
        with Stream(recipe, job.batch_size, resume=resume, **options) as stream:
            end = stream.step + (steps or 0)
            for index in range(job.workers):
                with stream.for_worker(index, job.workers) as worker:
                    loops.append(record(_until(worker, end) if steps else worker, rank, job.world_size, index))
    return loops


def _until(worker, end):
    while worker.step < end:
        yield from takewhile(lambda batch: batch.step < end, worker)


def last_checkpoint(loops, rank=0):
    batches = [batch for loop in loops if loop.rank == rank for batch in loop.batches]
    return max(batches, key=lambda batch: batch.step).checkpoint


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    shapes = {"a": [1], "b": [3], "c": [1, 7, 22], "d": [2] * 9, "e": [40], "f": [100], "g": [100], "h": [1000]}
    written = {name: write_source(folder / name, rows) for name, rows in shapes.items()}
    # Source d is one config of a dataset, which has another file that must never come.
    (folder / "d/README.md").write_text("---\nconfigs: [{config_name: parts, data_files: part-*}]\n---\n")
    (folder / "d/other.jsonl").write_text('{"id": -1}')
    written["d"][0]["config"] = "parts"
    return written | {"s": write_source(folder / "s", [5, 1, 9, 4, 6], window=2)}


def weighted(sources, **weights):
    return [sources[name][0] | {"weight": weight} for name, weight in weights.items()]


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_keep_the_promises_across_a_resume(sources, seed):
    rng = random.Random(seed)
    while True:
        pairs = [sources[name] for name in rng.sample("abcdes", rng.randint(1, 4))]
        recipe, mix = random_recipe(rng, pairs, MIXES[seed % 6], EPOCHS[(seed + seed // 6) % 6])
        job, cut = random_job(rng, mix), rng.randint(1, 15)
        try:
            # The server works ahead, so its later epochs must be long enough too.
            expected = expected_loops(mix, job, 200 if job.last == "drop" else 25)
            break
        except ValueError:
            continue

    before = run(recipe, job, cut)
    after = run(recipe, replace(job, workers=1), 25 - cut, last_checkpoint(before, rng.randrange(job.world_size)))

    order = [sample[1:] for sample in merged(expected)]
    checkers.check_one_order(before + after, order)
    checkers.check_elastic([before, after], order)
    checkers.check_once_per_pass(merged(before + after), {each.name: each.size for each in mix.sources}, False)
    checkers.check_equal_steps(before + after, 25)
    checkers.check_independent_consumers(before + after)
    assert [without_checkpoints(loop) for loop in after] == [loop.batches[cut:25] for loop in expected]
    if not job.single_source:
        other = replace(random_job(rng, mix, False), last="pad")
        elsewhere = run(recipe, other, 5, last_checkpoint(after))
        checkers.check_elastic([before, after, elsewhere], reference.first_samples(mix, 800))
        first_phase = [sample.source for sample in merged(before + after)][: min(mix.schedule, default=None)]
        if first_phase and mix.epoch != "each_once":
            weights = mix.weights.weights if isinstance(mix.weights, reference.Turns) else mix.weights
            checkers.check_true_shares(first_phase, {s.name: w for s, w in zip(mix.sources, weights, strict=True)})


@pytest.mark.parametrize(("name", "steps"), [("b", 1), ("e", 4)])
def test_one_shard_serves_more_ranks_than_it_has_blocks_or_rows(sources, name, steps):
    entry, source = sources[name]
    loops = run({"sources": [entry]}, Job(6, 2))
    checkers.check_equal_steps(loops, steps)
    checkers.check_one_order(loops, reference.first_samples(reference.Mix([source]), source.size))
    assert len(merged(loops)) == source.size


def test_resuming_three_times_in_a_row_equals_an_unbroken_run(sources):
    recipe, pieces, checkpoint = {"sources": [sources["h"][0]]}, [], None
    for steps in (30, 10, 0, 60):
        with Stream(recipe, 10, resume=checkpoint) as stream:
            pieces.append(record(islice(stream, steps)))
            checkpoint = stream.checkpoint()
    checkers.check_exact_resume(pieces, run(recipe, Job(1, 10))[0])


def test_a_checkpoint_at_an_epoch_s_last_batch_or_after_the_loop_resumes_the_whole_next_epoch(sources):
    recipe = {"sources": [sources["f"][0]]}
    with Stream(recipe, 10) as stream:
        first, after_loop, second = record(stream), stream.checkpoint(), record(stream)
    checkers.check_once_per_pass(first.samples + second.samples, {"f": 100})
    for checkpoint in (first.batches[9].checkpoint, after_loop):
        checkers.check_exact_resume(run(recipe, Job(1, 10), resume=checkpoint), second)
    assert len(second.samples) == 100


def test_new_weights_need_leave_and_then_each_source_goes_on_where_it_stopped(sources):
    before = run({"epoch": "endless", "sources": weighted(sources, f=1, h=1)}, Job(1, 8), 50)
    changed = {"epoch": "endless", "sources": weighted(sources, f=2, h=1)}
    with pytest.raises(CheckpointError, match=r"accept_changes: \[weights\]"):
        Stream(changed, 8, resume=last_checkpoint(before))

    after = run(changed | {"accept_changes": ["weights"]}, Job(1, 8), 400, last_checkpoint(before))

    mix = reference.Mix([sources["f"][1], sources["h"][1]], weights=[1, 1], schedule={400: [2, 1]})
    checkers.check_elastic([before, after], reference.first_samples(mix, 3600))
    checkers.check_true_shares([sample.source for sample in merged(after)], {"f": 2, "h": 1}, start=400)


def test_one_resume_changes_ranks_workers_batch_size_and_weights_and_adds_a_source(sources):
    before = run({"sources": weighted(sources, s=3, e=1)}, Job(2, 3, workers=2), 7)
    changed = {"sources": weighted(sources, c=2, e=5, s=1), "accept_changes": ["weights", "sources"]}
    after = run(changed, Job(3, 4, workers=3), 20, last_checkpoint(before, rank=1))

    samples = merged(before + after)
    assert [sample.position for sample in samples] == list(range(len(samples)))
    for name in "sec":
        rows = [(name, sample.row) for sample in samples if sample.source == name]
        assert len(rows) > 30 and rows == reference.first_samples(reference.Mix([sources[name][1]]), len(rows))
    checkers.check_true_shares([sample.source for sample in merged(after)], {"c": 2, "e": 5, "s": 1}, start=42)


def test_few_uneven_shards_keep_every_rank_and_worker_busy(tmp_path):
    recipe = {"sources": [write_source(tmp_path / "a", [1, 7, 93])[0]]}
    loops = run(recipe, Job(4, 5, workers=3))
    with Stream(recipe, 5, rank=3, world_size=4) as stream:
        assert len(stream) == 6
    checkers.check_equal_steps(loops, 6)
    assert sorted(sample.row for sample in merged(loops)) == list(range(101))
    assert [len(loop.batches) for loop in loops] == [2] * 12


@pytest.mark.parametrize("job", [Job(2, 8, workers=4), Job(1, 16, workers=8)], ids=["2 ranks of 4", "1 rank of 8"])
def test_eight_workers_with_one_seed_draw_independently(sources, job):
    recipe = {"sources": [sources["h"][0] | {"name": f"n{number}"} for number in range(10)]}
    loops = run(recipe, job, 400)

    checkers.check_independent_consumers(loops, {f"n{number}": 1 for number in range(10)})
    pairs = [list(zip(one.samples, other.samples, strict=True)) for one, other in combinations(loops, 2)]
    assert statistics.mean(a.source == b.source for pair in pairs for a, b in pair) == pytest.approx(0.1, abs=0.01)
    assert all(abs(np.corrcoef([(a.row, b.row) for a, b in pair], rowvar=False)[0, 1]) < 0.15 for pair in pairs)
    assert merged(loops) == merged(run(recipe, replace(job, workers=1), 400))


@pytest.mark.parametrize("epoch", ["first_exhausted", "all_exhausted", "each_once"])
def test_a_source_at_weight_zero_is_never_drawn_or_waited_for(sources, epoch):
    samples = merged(run({"epoch": epoch, "sources": weighted(sources, f=1, g=0)}, Job(1, 16)))
    assert sorted(sample[1:] for sample in samples) == [("f", row) for row in range(100)]
    with pytest.raises(RecipeError, match="weight"):
        Stream({"epoch": epoch, "sources": weighted(sources, f=0, g=0)}, 16)


@pytest.mark.parametrize("empty", "ce")
def test_a_source_that_its_filter_empties_is_left_out_or_named(sources, empty, caplog):
    entries = [sources[name][0] | ({"where": [["id", "<", 0]]} if name == empty else {}) for name in "cde"]
    others = [(name, row) for name in "cde" if name != empty for row in range(sources[name][1].size)]
    for rule in ({}, {"mix": {"temperature": 2}, "epoch": "each_once"}, {"mix": "equal", "epoch": "each_once"}):
        caplog.clear()
        assert sorted(sample[1:] for sample in merged(run({"sources": entries} | rule, Job(1, 16)))) == others
        assert f"no rows: {empty}" in caplog.text
    for rule in ({"mix": "equal"}, {"mix": "round_robin"}, {"schedule": [{"at": 9, "weights": {empty: 1}}]}):
        with pytest.raises(RecipeError, match=f'source "{empty}" has a share'):
            Stream({"sources": entries} | rule, 16)


def test_a_tiny_source_keeps_its_share_by_whole_passes_in_new_orders(tmp_path):
    entries = [write_source(tmp_path / name, [rows])[0] | {"weight": 0.5} for name, rows in (("t", 20), ("l", 100_000))]
    samples = merged(run({"sources": entries}, Job(1, 4096)))

    checkers.check_true_shares([sample.source for sample in samples], {"t": 1, "l": 1})
    checkers.check_once_per_pass(samples, {"t": 20, "l": 100_000})
    assert Counter(sample.source for sample in samples)["t"] // 20 in range(2497, 2504)


@pytest.fixture(scope="module")
def many_blocks(tmp_path_factory):
    """64 blocks of 256 rows under a window of 16."""
    return write_source(tmp_path_factory.mktemp("data") / "a", [256] * 64, window=16)


def test_the_ends_of_a_pass_mix_about_as_well_as_its_middle(many_blocks):
    (loop,) = run({"sources": [many_blocks[0]]}, Job(1, 256))
    shards = [len({sample.row // 256 for sample in batch.samples}) for batch in loop.batches]

    checkers.check_one_order([loop], reference.first_samples(reference.Mix([many_blocks[1]]), 64 * 256))
    assert min(shards[0], shards[-1]) >= statistics.median(shards) / 2 >= 7


def test_step_a_billion_needs_no_shard_outside_one_window(tmp_path):
    entry, _ = write_source(tmp_path / "a", [16] * 12, window=4)
    # The entry changes no weight. It makes the first step a span of its own, so that nothing ahead is needed for it.
    recipe = {"epoch": "endless", "sources": [entry], "schedule": [{"at": 32 * (10**9 + 3), "mix": "equal"}]}
    with Stream(recipe, 32) as stream:
        stream.seek(10**9 + 2)  # the start of a pass
        checkpoint = stream.checkpoint()
        (first,) = record(take(stream, 1)).batches
    assert first.samples[0].position == 32 * (10**9 + 2)

    # With the padding, the server holds none of these blocks yet.
    needed = {sample.row // 16 for sample in first.samples}
    with Stream({**recipe, "sources": [entry | {"columns": ["id", "pad"]}]}, 32, resume=checkpoint) as resumed:
        for number, shard in enumerate(sorted((tmp_path / "a").iterdir())):
            if number not in needed:
                shard.unlink()
        assert record(take(resumed, 1)).batches == [first]
    checkers.check_bounded([{"shards": len(needed)}], {"shards": 4})


@pytest.mark.parametrize(
    ("recipe", "problem"),
    [
        ("sources:\n- {name: a, path: a, template: {x: '{nothing}'}}", r"line 2.*nothing"),
        ("sources:\n- {name: a, path: a, weight: 1, where: [[id, '>', 9]]}", r'line 2.*source "a" has a share'),
        ("sources: [a]\nmix: {unimax: {budget: 11, max_passes: 2}}", r"mix\.yaml line \d.*budget is 11.*only 10"),
        (
            "sources: [a]\nschedule:\n- {at: 3, mix: {unimax: {budget: 11, max_passes: 2}}}",
            r"line 3.*budget is 11",
        ),
    ],
)
def test_a_mistake_that_only_the_data_shows_is_placed_in_the_file(tmp_path, recipe, problem):
    write_source(tmp_path / "a", [5])
    (tmp_path / "mix.yaml").write_text(recipe)
    with pytest.raises(RecipeError, match=problem):
        Stream(tmp_path / "mix.yaml", 2)


def test_braces_in_the_data_stay_text(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "{other} {{0}} }", "other": "no"}\n')
    path = write_recipe(tmp_path / "mix.yaml", {"sources": [{"path": "a.jsonl", "template": {"x": "say: {text}"}}]})
    with Stream(path, 1) as stream:
        assert stream.batch_at(0)["x"] == ["say: {other} {{0}} }"]
