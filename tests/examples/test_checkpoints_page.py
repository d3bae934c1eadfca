"""Runs the example of commits in docs/checkpoints.md."""

from pathlib import Path

import riffle
from tests.support.commands import numbered_source
from tests.support.servers import write_recipe

PAGE = (Path(__file__).parents[2] / "docs" / "checkpoints.md").read_text()


def test_each_start_goes_on_from_the_last_commit(tmp_path, monkeypatch, private_server):
    write_recipe(tmp_path / "mix.yaml", {"sources": [numbered_source(tmp_path, "a", 1000)]})
    monkeypatch.chdir(tmp_path)
    example = PAGE.partition("## Commits")[2].split("```python")[1].split("```")[0]
    for steps in (5, 10, 15):
        names = {}
        exec(example, names)
        assert names["stream"].step == steps
    assert list(names["commits"]) == ["step-5", "step-10"]
    with riffle.Stream("mix.yaml", batch_size=32, job="rnu-7") as stream:
        assert stream.commits() == {}
