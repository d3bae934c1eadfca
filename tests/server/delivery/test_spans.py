import pytest

from riffle_server.delivery.spans import ConsumerId, SpanCutter
from tests.promises.shapes import Job
from tests.promises.simulation import place, seeker, source

RECIPE = {"sources": [source("a", 12), source("b", 14)]}


def spans_of_one_epoch(job, consumer_id, span_steps, recipe=RECIPE):
    stream_state = place(seeker(recipe), job)
    cutter = SpanCutter(stream_state.run_order, stream_state.mark, consumer_id, consumer_id.worker, span_steps)
    spans = [cutter.next()]
    while not spans[-1].ends_epoch:
        spans.append(cutter.next())
    return spans


def test_a_span_stops_before_a_step_that_changes_the_checkpoint_s_phase_or_epoch():
    recipe = RECIPE | {"schedule": [{"at": 9, "weights": {"a": 1}}]}
    spans = spans_of_one_epoch(Job(1, 2), ConsumerId(), 6, recipe)
    assert [span.steps.ends.tolist() for span in spans] == [[2, 4, 6, 8], [10], [12, 14, 16, 18, 20, 22], [24], [26]]


def test_a_worker_whose_steps_end_early_gets_an_empty_span_that_ends_the_epoch():
    spans = spans_of_one_epoch(Job(1, 5), ConsumerId(worker=1, workers=3), 9)
    assert [span.steps.positions.tolist() for span in spans] == [[5, 20], []]
    assert (spans[-1].after.step, spans[-1].after.epoch) == (6, 1)


@pytest.mark.parametrize(("pad", "rows"), [(False, 1), (True, 2)])
def test_ranks_share_the_last_step_and_fill_up_with_its_last_sample(pad, rows):
    lasts = [spans_of_one_epoch(Job(4, 2), ConsumerId(rank, 4, pad=pad), 9)[-1] for rank in range(4)]

    assert [(*last.steps.samples, *last.steps.rows) for last in lasts] == [(1, rows), (1, rows), (0, rows), (0, rows)]
    final = lasts[1].tables[0].addresses[0]
    assert all((last.tables[0].addresses[last.steps.samples[0] :] == final).all() for last in lasts)
