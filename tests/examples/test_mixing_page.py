"""Runs the examples of docs/mixing.md, and checks its figures."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml

import riffle
from tests.support.commands import json_lines, run_here, write_rows
from tests.support.servers import write_recipe

PAGE = (Path(__file__).parents[2] / "docs" / "mixing.md").read_text()
pytestmark = pytest.mark.usefixtures("private_server")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture(autouse=True)
def _sources(tmp_path, monkeypatch):
    for name, rows in {"web": 9000, "code": 900, "math": 100}.items():
        write_rows(tmp_path / name / "train.jsonl", [{"text": name}] * rows)
        write_rows(tmp_path / name / "test.jsonl", [{"text": name}] * 5)
    (tmp_path / "mix.yaml").write_text(blocks("yaml")[0])
    monkeypatch.chdir(tmp_path)


def planned(recipe, *flags):
    return json_lines("plan", write_recipe(Path("other.yaml"), recipe), "--json", *flags)[0]


def shares(plan):
    return [f"{source['share']:.0%}" for source in plan["sources"]]


def test_the_rules_give_the_shares_in_the_table():
    rules = re.findall(r"^\| `(.+?)`.*\| (\d+%, \d+%, \d+%) \|$", PAGE, re.MULTILINE)

    assert len(rules) == 6
    for rule, stated in rules:
        assert shares(planned({"mix": yaml.safe_load(rule), "sources": ["web", "code", "math"]})) == stated.split(", ")


def test_the_epochs_are_as_long_as_in_the_table():
    epochs = re.findall(r"^\| (?:left out|`(\w+)`) \|.*\| (about )?([\d,]+) \|$", PAGE, re.MULTILINE)

    assert len(epochs) == 4
    for epoch, about, stated in epochs:
        plan = planned({"mix": "equal", "sources": ["web", "code", "math"]} | ({"epoch": epoch} if epoch else {}))
        assert plan["epoch_samples"] == pytest.approx(int(stated.replace(",", "")), abs=64 if about else 0)


def test_the_group_and_the_schedule_do_what_is_said():
    _, group, schedule = map(yaml.safe_load, blocks("yaml"))

    assert shares(planned(group)) == ["80%", "10%", "10%"]
    assert shares(planned(schedule, "--samples", 10**9)) == ["0%", "75%", "25%"]


def test_the_programs_run():
    steps = []
    names = {"riffle": riffle, "Counter": Counter, "is_correct": lambda batch: np.ones(len(batch.valid), bool)}
    names["train"] = lambda texts, task=None: steps.append((task, Counter(texts)))
    for program in blocks("python"):
        exec(program, names)

    assert names["drawn"] == pytest.approx({"web": 7030, "code": 2220, "math": 740}, abs=20)
    assert all(texts.keys() == {task} for task, texts in steps if task)
    assert names["correct"] == names["seen"] == {"web": 5, "code": 5, "math": 5}
    assert sum((texts for _, texts in steps[-100:]), Counter())["math"] == pytest.approx(1600, abs=64)


def test_the_commands_print_what_is_shown():
    with riffle.Stream("mix.yaml", 32) as stream:
        Path("saved.txt").write_text(stream.checkpoint())
    commands = re.findall(r"^\$ riffle (.*)\n([^$]*)", "".join(blocks("console")), re.MULTILINE)

    assert len(commands) == 4
    for command, shown in commands:
        output = run_here(*command.split())[0]
        assert output.startswith(shown) if shown else "math" in output or "web" in output
