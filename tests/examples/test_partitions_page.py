"""Runs the examples of docs/partitions.md."""

import re
from pathlib import Path

import pytest

import riffle
from tests.support.commands import run_here, write_rows

PAGE = (Path(__file__).parents[2] / "docs" / "partitions.md").read_text()
pytestmark = pytest.mark.usefixtures("private_server")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture(autouse=True)
def _sources(tmp_path, monkeypatch):
    rows = [{"lang": "en" if n % 9 else "de", "label": n % 2, "score": n % 6} for n in range(90)]
    for name in ("web", "pets", "edu"):
        write_rows(tmp_path / name / "a.jsonl", rows)
    durations = [(2, 4, 5, 8, 16)[n % 5] - n % 7 / 10 for n in range(1000)]
    write_rows(tmp_path / "speech" / "a.jsonl", [{"duration": d, "audio": [1] * round(10 * d)} for d in durations])
    for name, text in zip(("mix", "speech"), blocks("yaml"), strict=True):
        (tmp_path / f"{name}.yaml").write_text(text)
    monkeypatch.chdir(tmp_path)


def test_the_members_have_the_names_that_the_page_gives():
    named = re.findall(r"`((?:web|pets|edu)/[^`]+)`", re.sub(r"```.*?```", "", PAGE, flags=re.DOTALL))
    with riffle.Stream("mix.yaml", 8) as stream:
        assert [source.name for source in stream.sources] == named


def test_the_program_gets_every_sample_within_the_budget():
    masks = []
    exec(*blocks("python"), {"train": lambda audio, mask: masks.append(mask)})
    assert (sum(map(len, masks)), max(mask.size for mask in masks)) == (1000, 800)


def test_plan_prints_what_is_shown():
    command, *shown = blocks("console")[0].splitlines()
    printed = run_here(*command.split()[2:])[0].splitlines()
    assert [line for line in shown if line not in [*printed, "..."]] == [], "\n".join(printed)
