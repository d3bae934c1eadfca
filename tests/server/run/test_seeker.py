"""What may differ between a checkpoint and the recipe that resumes it, and how far a stream can seek."""

from collections import Counter
from fractions import Fraction

import pytest

from riffle import CheckpointError, RecipeError
from riffle._wire import checkpoint as _checkpoint
from riffle_server.run.saved import read_checkpoint
from tests.promises import reference
from tests.promises.shapes import EPOCHS, Job, without_checkpoints
from tests.promises.simulation import checkpoint_of, geometry, place, run, seeker, source

A, B, C = source("a", 9, 8, 7, window=2, weight=1), source("b", 13, weight=1), source("c", 11, weight=1)
BASE = {"seed": 4, "epoch": "endless", "sources": [A, B]}
JOB = Job(batch_size=4)
ALL = ["weights", "sources", "data"]


def go(recipe, steps, checkpoint=None, job=JOB):
    """The samples of one rank, and its last checkpoint."""
    (loop,) = run(place(seeker(recipe), job, checkpoint), job, steps)
    return loop.samples, loop.batches[-1].checkpoint


def rows_of(name, samples):
    return [sample.row for sample in samples if sample.source == name]


def own_order(name, blocks, count, window=None):
    mix = reference.Mix([reference.Source(name, blocks, window)], BASE["seed"])
    return [row for _, row in reference.first_samples(mix, count)]


@pytest.mark.parametrize(
    ("change", "needs"),
    [
        ({"sources": [A | {"weight": 2}, B]}, ["weights"]),
        ({"epoch": "each_once"}, ["weights"]),
        ({"schedule": [{"at": 39, "weights": {"a": 1}}]}, ["weights"]),
        ({"sources": [A, B, C]}, ["sources"]),
        ({"sources": [B]}, ["sources"]),
        ({"sources": [A, source("b", 14, weight=1)]}, ["data"]),
        ({"sources": [A, B | {"shuffle": False}]}, ["data"]),
        ({"sources": [A | {"weight": 2}, B, C]}, ["sources", "weights"]),
        ({"sources": [A | {"weight": 0}, B | {"weight": 0}, C]}, ["sources", "weights"]),
        ({"sources": [A, B, C], "epoch": "each_once"}, ["sources", "weights"]),
    ],
)
def test_a_change_resumes_only_if_accepted_and_later_checkpoints_need_no_leave(change, needs):
    _, checkpoint = go(BASE, 10)
    for need in needs:
        with pytest.raises(CheckpointError, match=r"accept_changes: \[data, sources, weights\]"):
            go(BASE | change | {"accept_changes": [each for each in ALL if each != need]}, 1, checkpoint)

    accepting = BASE | change | {"accept_changes": needs}
    assert len(place(seeker(accepting), JOB, checkpoint).warnings) == len(needs)
    first, later = go(accepting, 3, checkpoint)
    assert first + go(BASE | change, 17, later)[0] == go(accepting, 20, checkpoint)[0]


@pytest.mark.parametrize(
    "change",
    [
        {"sources": [B, A]},
        {"sources": [A | {"weight": 5}, B | {"weight": 5}]},
        {"epoch": 1000},
        {"epoch": "first_exhausted"},
        {"schedule": [{"at": 500, "weights": {"a": 1}}]},
    ],
)
def test_what_leaves_the_order_alone_needs_no_leave(change):
    _, checkpoint = go(BASE, 10)
    after = go(BASE | change, 20, checkpoint)[0]
    assert after == go(BASE, 30)[0][40:][: len(after)]


def test_a_new_past_with_the_same_present_weights_skips_nothing():
    detour = [{"at": 8, "weights": {"a": 1}}, {"at": 30, "weights": {"a": 1, "b": 1}}]
    _, checkpoint = go(BASE, 10)
    assert go(BASE | {"schedule": detour, "accept_changes": ["weights"]}, 20, checkpoint)[0] == go(BASE, 30)[0][40:]


@pytest.mark.parametrize("single_source", [False, True])
@pytest.mark.parametrize("epoch", EPOCHS)
def test_a_source_that_leaves_and_comes_back_goes_on_where_it_was(epoch, single_source):
    base = {"seed": 4, "accept_changes": ALL} | ({"epoch": 30 if epoch == "number" else epoch} if epoch else {})
    samples, checkpoint = [], None
    for sources in ([A, B], [B], [C, B], [C, A], [A, B, C]):
        more, checkpoint = go(base | {"sources": sources}, 9, checkpoint, Job(1, 4, single_source=single_source))
        assert {sample.source for sample in more} <= {each["name"] for each in sources}
        samples += more

    for name, blocks, window in (("a", [9, 8, 7], 2), ("b", [13], None), ("c", [11], None)):
        rows = rows_of(name, samples)
        assert rows and rows == own_order(name, blocks, len(rows), window)


def test_a_changed_source_starts_a_new_pass_and_the_others_go_on():
    before, checkpoint = go(BASE, 10)
    after, _ = go(BASE | {"sources": [A, source("b", 20, weight=1)], "accept_changes": ["data"]}, 40, checkpoint)

    passes_begun = -(-len(rows_of("b", before)) // 13)
    assert rows_of("b", after)[:40] == own_order("b", [20], 200)[20 * passes_begun :][:40]
    assert rows_of("a", before + after)[:80] == own_order("a", [9, 8, 7], 80, 2)


def test_a_source_keeps_its_window_when_more_sources_would_shrink_the_default():
    large = source("large", *[3] * 300)
    _, checkpoint = go({"sources": [large]}, 1)
    recipe = {"sources": [large, *(source(f"s{n}", 1) for n in range(199))], "accept_changes": ["sources"]}

    assert place(seeker(recipe), JOB).run_order.members[0].window == 32 * 1024 // 200
    assert place(seeker(recipe), JOB, checkpoint).run_order.members[0].window == 256


def test_another_seed_is_refused_whether_the_recipe_or_the_stream_gives_it():
    _, checkpoint = go(BASE, 1)
    with pytest.raises(CheckpointError, match="seed 4, not 5"):
        go(BASE | {"seed": 5, "accept_changes": ALL}, 1, checkpoint)
    with pytest.raises(CheckpointError, match="seed 4, not 6"):
        seeker(BASE).resume(geometry(JOB), read_checkpoint(_checkpoint.decode(checkpoint)), 6)


def test_new_weights_hold_through_a_resume_until_the_next_schedule_entry():
    recipe = BASE | {"schedule": [{"at": 8, "weights": {"a": 1, "b": 3}}, {"at": 40, "weights": {"b": 1}}]}
    server = seeker(recipe)
    reweighted = server.reweight(geometry(JOB), server.seek(place(server, JOB), 2), {"a": Fraction(1)})

    samples, _ = go(recipe, 12, checkpoint_of(reweighted))
    assert [sample.source for sample in samples] == ["a"] * 32 + ["b"] * 16


def test_weights_that_leave_only_finished_sources_end_the_epoch():
    server = seeker({"epoch": "each_once", "sources": [source("a", 2, weight=99), source("b", 50, weight=1)]})
    stream_state = server.reweight(geometry(JOB), server.seek(place(server, JOB), 5), {"a": Fraction(1)})
    assert (
        stream_state.mark.epoch,
        stream_state.mark.epoch_step,
        stream_state.run_order.epoch_steps(stream_state.mark),
    ) == (1, 5, 1)


def test_a_new_global_batch_warns_carries_the_step_on_and_bars_earlier_steps():
    server, wider = seeker(BASE), Job(3, 2)
    stream_state = place(server, wider, go(BASE, 10)[1])
    later = server.seek(stream_state, 15)

    assert stream_state.warnings == ("The global batch changes from 4 to 6 samples at step 10.",)
    assert (later.mark.position, server.seek(later, 10).mark.position) == (70, 40)
    with pytest.raises(CheckpointError, match="step 9 lies before a change"):
        server.seek(later, 9)
    assert place(server, Job(2, 2), go(BASE, 10)[1]).warnings == ()


def test_seeking_back_to_a_change_a_billion_steps_in_walks_no_epochs():
    server = seeker({"epoch": "each_once", "sources": [A, B]})
    far = place(server, Job(1, 5), checkpoint_of(server.seek(place(server, JOB), 10**9)))
    later = server.seek(far, 10**9 + 3)
    assert server.seek(later, 10**9 + 1).mark == server.seek(far, 10**9 + 1).mark


@pytest.mark.parametrize("epoch", [30, "first_exhausted", "all_exhausted", "each_once"])
def test_seeking_an_epoch_finds_its_first_step(epoch):
    server = seeker(BASE | {"epoch": epoch})
    start = place(server, JOB)
    batches = without_checkpoints(run(start, JOB, 60)[0])
    assert server.seek_epoch(start, 3).mark.step == next(batch.step for batch in batches if batch.epoch == 3)


def test_an_evaluation_seeks_only_steps_that_it_has():
    server = seeker(BASE, evaluation=True)
    start = place(server, JOB)
    assert server.seek(server.seek(start, 9), 2).mark.position == 8
    with pytest.raises(RecipeError, match="has 10 steps"):
        server.seek(start, 10)
    with pytest.raises(CheckpointError, match="resumed after a change"):
        server.seek(place(server, Job(1, 3), checkpoint_of(server.seek(start, 2))), 5)
    with pytest.raises(RecipeError, match="no weights to change"):
        server.reweight(geometry(JOB), start, {"a": Fraction(1)})


@pytest.mark.parametrize(
    ("epoch", "counts"),
    [("first_exhausted", {"b": 13}), ("all_exhausted", {"a": 24}), ("each_once", {"a": 24, "b": 13})],
)
def test_an_epoch_ends_with_the_sample_that_exhausts_a_source(epoch, counts):
    start = place(seeker(BASE | {"epoch": epoch}), JOB)
    (loop,) = run(start, JOB, start.run_order.epoch_steps(start.mark))
    assert counts.items() <= Counter(sample.source for sample in loop.samples).items()
    assert loop.samples[-1].source in counts


def test_all_unaccepted_changes_are_named_at_once():
    _, checkpoint = go(BASE, 10)
    with pytest.raises(CheckpointError, match=r"added .*\(c\); the weights.*accept_changes: \[sources, weights\]") as e:
        go(BASE | {"sources": [A | {"weight": 2}, B, C]}, 1, checkpoint)
    assert str(e.value).count("accept_changes") == 1


def test_a_checkpoint_of_another_recipe_is_called_that_before_its_seed_matters():
    _, checkpoint = go(BASE, 10)
    with pytest.raises(CheckpointError, match=r"^the checkpoint is from another recipe.*\(a, b\)"):
        go(BASE | {"seed": 5, "sources": [C]}, 1, checkpoint)
    samples, _ = go(BASE | {"sources": [C], "accept_changes": ["sources"]}, 1, checkpoint)
    assert len(rows_of("c", samples)) == 4


def test_forgetting_single_source_is_warned_of_by_that_name():
    _, checkpoint = go(BASE, 10, job=Job(batch_size=4, single_source=True))
    [warning] = place(seeker(BASE), JOB, checkpoint).warnings
    assert "made with single_source=True, but this stream has single_source=False" in warning
