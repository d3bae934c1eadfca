import pytest

import riffle
from tests.editing.data import checkpoint_after, samples, write_source

RAMP = {"at": 64, "over": 1280, "weights": {"b": 1}}


@pytest.fixture
def recipe(tmp_path):
    sources = [write_source(tmp_path / "a", [50], weight=1), write_source(tmp_path / "b", [30], weight=0)]
    return lambda *schedule, **keys: {"sources": sources, "epoch": "endless", "schedule": list(schedule), **keys}


@pytest.mark.parametrize(
    "keys", [{"scan": "lazy"}, {"buckets": {"by": "input_ids", "budget": 160, "count": 2}}], ids=["lazy", "buckets"]
)
def test_a_ramp_moves_the_shares_and_resumes_in_its_middle(recipe, keys):
    found = samples(recipe(RAMP, **keys), 4, 400)
    parts = [[each["source"] for each in found[first : first + 320]] for first in range(64, 1600, 320)]
    assert [part.count("b") / len(part) for part in parts] == pytest.approx([0.13, 0.38, 0.63, 0.88, 1], abs=0.05)
    checkpoint = checkpoint_after(recipe(RAMP, **keys), 123, 4)
    assert samples(recipe(RAMP, **keys), 4, 277, resume=checkpoint) == found[492:]


def test_a_ramp_that_has_begun_is_part_of_the_weights(recipe):
    longer = recipe(RAMP | {"over": 2000})
    assert samples(longer, 8, 20, resume=checkpoint_after(recipe(RAMP), 4, 8)) == samples(longer, 8, 24)[32:]
    with pytest.raises(riffle.CheckpointError, match=r"accept_changes: \[weights\]"):
        samples(longer, 8, 1, resume=checkpoint_after(recipe(RAMP), 40, 8))


@pytest.mark.parametrize(
    ("schedule", "problem"),
    [
        ([RAMP, {"at": 1343, "mix": "equal"}], "within the ramp before it, which ends at 1,344"),
        ([{"at": 5, "over": 9, "mix": "round_robin"}], "to or from `round_robin`"),
        ([{"at": 5, "mix": "round_robin"}, RAMP], "to or from `round_robin`"),
        ([RAMP | {"over": -1}], "over"),
    ],
)
def test_a_ramp_that_cannot_be_followed_is_refused(recipe, schedule, problem):
    with pytest.raises(riffle.RecipeError, match=problem):
        samples(recipe(*schedule), 1, 1)
