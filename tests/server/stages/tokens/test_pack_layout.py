import numpy as np
import pytest

from riffle_server.recipe.values import Pack
from riffle_server.stages.tokens.pack_layout import lay_out


@pytest.mark.parametrize("method", ["concat", "best_fit"])
@pytest.mark.parametrize("shift", [False, True])
def test_every_key_gives_as_many_sequences_and_leaves_out_no_token(method, shift):
    generator = np.random.default_rng(0)
    for _ in range(100):
        pack = Pack(int(generator.integers(1, 12)), method=method, shift=shift)
        lengths = generator.integers(0, 30, generator.integers(0, 12))
        count = len(lay_out(pack, lengths, None).counts)

        documents, starts, spans, counts = lay_out(pack, lengths, int(generator.integers(1 << 60)))

        tokens = [
            (d, at)
            for d, start, span in zip(documents, starts, spans, strict=True)
            for at in range(start, start + span)
        ]
        assert set(tokens) == {(d, at) for d, length in enumerate(lengths) for at in range(length)}
        assert len(tokens) - lengths.sum() <= shift * count
        assert len(counts) == count
        assert all(0 < part.sum() <= pack.length + shift for part in np.split(spans, np.cumsum(counts))[:-1])


def test_best_fit_under_max_documents_is_what_placing_one_at_a_time_gives():
    generator = np.random.default_rng(0)
    for _ in range(200):
        pack = Pack(12, method="best_fit", max_documents=int(generator.integers(1, 5)))
        lengths, expected = generator.integers(1, 13, generator.integers(1, 20)), []
        for length in sorted(lengths.tolist(), reverse=True):
            fitting = [each for each in expected if sum(each) + length <= 12 and len(each) < pack.max_documents]
            if fitting:
                max(fitting, key=sum).append(length)
            else:
                expected.append([length])

        _, _, spans, counts = lay_out(pack, lengths, None)

        assert [each.tolist() for each in np.split(spans, np.cumsum(counts))[:-1]] == expected
