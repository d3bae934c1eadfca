"""Conversations and pairs under a lazy scan, beside a full scan of the same file."""

import json

import pytest

import riffle
from tests.golden.chat import write_case


def documents(rows):
    """Each with all its columns of tokens and masks, wherever it was packed."""
    for row in rows:
        columns = [values for name, values in sorted(row.items()) if name.endswith(("input_ids", "loss_mask"))]
        if "segment_ids" not in row:
            yield [list(map(int, values)) for values in columns]
        for segment in set(row.get("segment_ids", ())) - {0}:
            places = [at for at, each in enumerate(row["segment_ids"]) if each == segment]
            yield [[int(values[at]) for at in places] for values in columns]


@pytest.mark.parametrize("case", ["packed", "given", "drop", "completion", "pair_of_conversations"])
def test_a_pass_has_the_tokens_and_masks_of_a_full_scan(tmp_path, case):
    recipe = write_case(tmp_path, case)
    with riffle.Stream(recipe, 1) as stream:
        expected = sorted(documents(row for batch in stream for row in batch.rows()))

    recipe.write_text(json.dumps(json.loads(recipe.read_text()) | {"scan": "lazy", "shuffle": {"window": "16KiB"}}))
    with riffle.Stream(recipe, 1) as stream:
        found = documents(row for batch in stream for row in batch.rows())
        assert sorted(next(found) for _ in expected) == expected != []
