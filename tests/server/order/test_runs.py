import numpy as np
import pytest

from riffle_server.order.runs import Runs


def random_set(rng):
    count = rng.integers(8)
    starts, lengths = rng.integers(0, 50, count), rng.integers(0, 9, count)
    members = {number for start, length in zip(starts, lengths, strict=True) for number in range(start, start + length)}
    return Runs.of(starts, lengths), members


def listed(runs):
    return runs.at(np.arange(len(runs))).tolist()


@pytest.mark.parametrize("seed", range(40))
def test_runs_behave_as_the_set_of_their_members(seed):
    rng = np.random.default_rng(seed)
    (runs, members), (other, others), values = random_set(rng), random_set(rng), np.arange(-2, 62)

    assert listed(runs) == sorted(members)
    assert (runs.starts[1:] > runs.stops[:-1]).all() and (runs.lengths > 0).all()
    assert values[runs.contains(values)].tolist() == sorted(members)
    assert runs.count(values, values + 5).tolist() == [len(members & set(range(n, n + 5))) for n in values]
    assert [runs.rank_of(n) for n in range(60)] == [
        sorted(members).index(n) if n in members else None for n in range(60)
    ]
    assert listed(Runs.union([runs, other])) == sorted(members | others)
    assert listed(runs.without(other)) == sorted(members - others)
