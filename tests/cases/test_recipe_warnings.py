"""A recipe that is valid, but probably not what was meant, gets a warning."""

import pytest

from tests.cases.streams import column, write, write_jsonl

ROWS = [{"id": n} for n in range(4)]


@pytest.mark.parametrize(
    ("own", "expected", "warns"),
    [
        ([["id", ">", 0]], [1, 2, 3], True),
        ([[["id", "<", 2], ["id", ">", 0]], [["id", "=", 3]]], [1, 3], True),
        ([["id", ">", 0], ["id", "<", 2]], [1], False),
        (False, [0, 1, 2, 3], False),
    ],
)
def test_a_filter_that_replaces_its_groups_warns(tmp_path, caplog, own, expected, warns):
    member = {"path": str(write_jsonl(tmp_path / "a.jsonl", ROWS)), "where": own}
    assert sorted(column("id", {"sources": [{"where": [["id", "<", 2]], "sources": [member]}]})) == expected
    assert ("sources[0].sources[0].where: this `where` replaces that of its group" in caplog.text) == warns


@pytest.mark.parametrize(("window", "warns"), [("10000", True), ("1e4", True), ("10000B", False), ("10K", False)])
def test_a_window_without_a_unit_warns(tmp_path, caplog, window, warns):
    write_jsonl(tmp_path / "a.jsonl", ROWS)
    column("id", write(tmp_path / "mix.yaml", f"sources: [a.jsonl]\nshuffle: {{window: {window}}}"))
    assert ("line 2, shuffle.window: a window counts bytes" in caplog.text) == warns
