from itertools import product

import pytest

from riffle_server.order import steps as steps_module
from riffle_server.order.constants import CYCLE
from riffle_server.order.steps import Mark, OutOfReach, Steps
from riffle_server.order.timeline import LAST_SLOT, Rules, Timeline, Weighting

SIZES = (7, 4, 9)
SCHEDULES = [(), ((133, Weighting((0, 1, 1))), (400, Weighting(SIZES)))]


def at_origin(epoch, widths=None, drop=False, schedule=(), weights=SIZES, sizes=SIZES):
    timeline = Timeline(Rules(1, sizes, epoch, schedule, widths, bool(widths) and drop))
    return Steps(timeline, 0 if widths else 3, drop), Mark(timeline.origin(Weighting(weights)))


@pytest.mark.parametrize(
    ("epoch", "widths", "drop"), list(product([20, "each_once"], [None, (2, 3, 4)], [False, True]))
)
@pytest.mark.parametrize("schedule", SCHEDULES, ids=["plain", "scheduled"])
def test_jumping_over_epochs_equals_walking_through_them(epoch, widths, drop, schedule):
    steps, origin = at_origin(epoch, widths, drop, schedule)
    marks = [origin]
    for _ in range(220):
        marks.append(steps.advance(marks[-1], 1))

    for start, step in [(0, 44), (0, 133), (3, 220), (50, 134), (50, 200)]:
        assert steps.seek(marks[start], step) == marks[step]


@pytest.mark.parametrize(("epoch", "widths"), [(20, None), ("each_once", None), (20, (3, 3, 3))])
def test_step_a_billion_takes_a_few_phases_to_find(epoch, widths):
    steps, origin = at_origin(epoch, widths)
    steps_in_epoch = 8 if widths else 7

    mark = steps.seek(origin, 10**9 * steps_in_epoch)

    assert (mark.epoch, mark.position) == (10**9, 20 * 10**9)
    assert steps.timeline.stretch(mark.phase).drawn_at(steps.slot(mark)).tolist() == [size * 10**9 for size in SIZES]
    assert steps.timeline.stretch.cache_info().misses < 20


def test_steps_that_cannot_be_counted_or_walked_to_are_refused(monkeypatch):
    monkeypatch.setattr(steps_module, "_MOST_PHASES_WALKED", 10)
    steps, origin = at_origin("first_exhausted", weights=(1, 1, 1))
    with pytest.raises(OutOfReach, match="more than 10 epochs ahead"):
        steps.seek(origin, 10**9)
    with pytest.raises(OutOfReach, match="past the last position"):
        steps.seek(origin, 2**61)


@pytest.mark.parametrize("widths", [None, (1000, 1000)])
def test_an_epoch_that_waits_for_a_source_too_rare_to_run_out_is_endless(widths):
    steps, origin = at_origin("all_exhausted", widths, weights=(CYCLE, 1), sizes=(5, 10**12))
    assert steps.epoch_end(origin) == LAST_SLOT
    assert steps.seek(origin, 10**9).epoch == 0
