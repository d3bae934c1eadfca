"""Shares as planned and as delivered, and what a checkpoint holds."""

import math
from fractions import Fraction

import numpy as np
import pytest

from riffle import RecipeError
from riffle._wire import checkpoint as _checkpoint
from riffle_server.order.constants import PERIOD
from tests.promises import checkers
from tests.promises.shapes import Job, planned_shares
from tests.promises.simulation import checkpoint_of, geometry, place, run, seeker, source

SIZES = [7473, 10_003, 67_000, 2000, 20]
SOURCES = [source(name, size) for name, size in zip("abcde", SIZES, strict=True)]
RULES = [
    "proportional",
    "equal",
    "round_robin",
    {"temperature": 2},
    {"temperature": 3, "cap": 8192},
    {"unimax": {"budget": 60_000, "max_passes": 4}},
]


def shares(recipe):
    return [float(share) for share in seeker(recipe).scanned_recipe.shares.asked]


def delivered(recipe, positions):
    stream_state = place(seeker(recipe))
    return stream_state.run_order.order.samples(stream_state.mark.phase, np.arange(positions)).sources


@pytest.mark.parametrize("rule", [*RULES, "weights"], ids=str)
def test_shares_are_those_of_the_formula_and_hold_over_a_million_positions(rule):
    if rule == "weights":
        planned = [0.5, 0.3, 0.1989, 0.001, 0.0001]
        recipe = {"sources": [each | {"weight": weight} for each, weight in zip(SOURCES, planned, strict=True)]}
    else:
        planned, recipe = [float(share) for share in planned_shares(rule, SIZES)], {"sources": SOURCES, "mix": rule}
    assert shares(recipe) == pytest.approx(planned, rel=1e-12)

    sources, taken = delivered(recipe, 10**6), np.arange(1, 10**6 + 1)
    at_edge = (taken % sum(SIZES) if rule == "proportional" else taken) % PERIOD == 0
    for number, share in enumerate(planned):
        errors = np.abs(np.cumsum(sources == number) - taken * share)
        assert errors[at_edge].max() < math.log2(5) + 1
        assert errors.max() < math.log2(5) + 1 + 64
    checkers.check_true_shares(sources[:20_000].tolist(), dict(enumerate(planned)))


def test_scale_comes_before_the_cap_and_a_group_counts_as_one_source_of_its_total_size():
    group = {"name": "g", "mix": "equal", "sources": [source("x", 10), source("y", 90)]}
    sources = [source("a", 100, scale=4), source("b", 800, scale=2), group]
    assert shares({"mix": {"temperature": 2, "cap": 900}, "sources": sources}) == pytest.approx(
        [20 / 60, 30 / 60, 5 / 60, 5 / 60]
    )


def test_by_tokens_a_source_of_long_samples_is_drawn_less_often():
    sources = [source("long", 50, tokens=30), source("short", 50, tokens=10)]
    recipe = {"by": "tokens", "mix": "equal", "sources": sources}
    assert shares(recipe) == [0.5, 0.5]
    assert np.bincount(delivered(recipe, 1024)).tolist() == [256, 768]


def test_round_robin_by_tokens_reports_the_shares_that_its_turns_give():
    sources = [source("long", 50, tokens=30), source("short", 50, tokens=10)]
    recipe = {"by": "tokens", "mix": "round_robin", "sources": sources}
    assert delivered(recipe, 6).tolist() == [0, 1] * 3
    assert shares(recipe) == [0.75, 0.25]


def test_with_a_batch_size_for_each_source_weights_stay_shares_of_samples():
    recipe = {"epoch": "endless", "sources": [source("a", 50, weight=1), source("b", 50, weight=1)]}
    job = Job(1, {"a": 1, "b": 3}, single_source=True)
    (loop,) = run(place(seeker(recipe), job), job, 256, span_steps=256)
    assert [sample.source for sample in loop.samples].count("a") == 192 == len(loop.samples) // 2


def test_weights_and_epochs_too_large_for_machine_numbers_work():
    server = seeker({"epoch": 10**18 * 9, "sources": [source("a", 5), source("b", 5)]})
    stream_state = server.reweight(geometry(Job()), place(server), {"a": Fraction(10**399), "b": Fraction(10**399)})
    assert len(run(place(server, Job(), checkpoint_of(stream_state)), Job(), 3)[0].samples) == 3


@pytest.mark.parametrize(
    ("sizes", "problem"),
    [({"a": 1}, "no size for source 'g/x'"), ({"a": 1, "g": 1, "c": 1}, "names no source 'c'")],
)
def test_batch_sizes_must_name_every_source_and_no_other(sizes, problem):
    recipe = {"sources": [source("a", 5), {"name": "g", "sources": [source("x", 5)]}]}
    with pytest.raises(RecipeError, match=problem):
        place(seeker(recipe), Job(1, sizes, single_source=True))


def test_a_source_s_own_batch_size_goes_before_its_group_s():
    recipe = {"sources": [{"name": "g", "sources": [source("x", 50), source("y", 50)]}]}
    assert place(seeker(recipe), Job(2, {"g": 3, "g/y": 5}, single_source=True)).run_order.rules.widths == (6, 10)


@pytest.mark.parametrize("single_source", [False, True])
def test_a_checkpoint_of_1000_large_sources_takes_at_most_100_bytes_each_and_their_names(single_source):
    sources = [source(f"task-{n:04}", *[10**6 + n] * 200, weight=n + 1) for n in range(1000)]
    schedule = [{"at": 10**12, "mix": "equal"}]
    server = seeker({"epoch": "endless", "sources": sources, "schedule": schedule})
    checkpoint = checkpoint_of(server.seek(place(server, Job(64, 32, single_source=single_source)), 10**9))

    assert all(state.drawn > 10**5 for state in _checkpoint.decode(checkpoint).phase.sources)
    assert len(checkpoint) <= sum(100 + len(each["name"]) for each in sources)
