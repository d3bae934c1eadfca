import pytest

import riffle
from tests.support.commands import write_rows


def test_a_home_that_cannot_be_written_names_the_variable_to_set(tmp_path, monkeypatch):
    data = write_rows(tmp_path / "rows.jsonl", [{"n": n} for n in range(5)])
    (tmp_path / "home").touch()  # a file, since no permission stops root
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.delenv("XDG_STATE_HOME")
    with pytest.raises(riffle.Unavailable, match=r"home/\.local/state/riffle.*RIFFLE_STATE"):
        riffle.Stream(data, 4)
    monkeypatch.setenv("RIFFLE_STATE", str(tmp_path / "state"))
    with riffle.Stream(data, 4) as stream:
        assert sorted(n for batch in stream for n in batch["n"]) == list(range(5))
