import math
import os
import re
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support.commands import json_lines, write_rows
from tests.support.servers import free_port, write_recipe

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.usefixtures("private_server")


def run(*arguments):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return result.stdout


def scores(output):
    found = re.findall(r"([\d.]+)% of +([\d,]+) +(.+)", output)
    return {task: (float(score), int(count.replace(",", ""))) for score, count, task in found}


@pytest.fixture
def benchmarks(tmp_path):
    for name in ("banking77", "gap"):
        (tmp_path / name).mkdir()
    for split, gap_split, xcopa_split, rows in (("train", "development", "val", 40), ("test", "test", "test", 8)):
        write_rows(
            tmp_path / f"gsm8k/{split}.jsonl", ({"question": f"{{{n}}}?", "answer": str(n)} for n in range(rows))
        )
        intents = "".join(f"text {n},{'lost' if n % 4 else 'found'}\n" for n in range(rows))
        (tmp_path / f"banking77/{split}.csv").write_text("text,category\n" + intents)
        (tmp_path / f"gap/gap-{gap_split}.tsv").write_text("Text\tPronoun\tA\tA-coref\n" + "Hi\ther\tAl\tTRUE\n" * rows)
        for language in ("it", "zh"):
            row = {"premise": "p", "choice1": "a", "choice2": "b", "question": "cause", "label": 1}
            write_rows(tmp_path / f"xcopa/{language}/{xcopa_split}.{language}.jsonl", [row] * rows)
    write_rows(tmp_path / "blimp/islands.jsonl", ({"sentence_good": f"{n}", "sentence_bad": "no"} for n in range(200)))
    return tmp_path


def test_the_example_trains_on_all_tasks_and_scores_each(benchmarks):
    found = scores(run(EXAMPLES / "multitask.py", benchmarks))

    assert 0 < found["blimp/islands"][1] < 50
    assert found["banking77"] == (75, 8)
    assert found["gap"] == found["xcopa/it"] == found["xcopa/zh"] == (100, 8)
    assert found["gsm8k"][1] == 8


def test_the_example_runs_on_the_real_benchmarks(shared_data):
    output = run(EXAMPLES / "multitask.py", shared_data / "nlp")
    sizes = {"gsm8k": 7473, "banking77": 10_003, "gap": 2000, "xcopa": 300, "blimp": 10_800}
    rates = {name: math.sqrt(min(size, 8000)) for name, size in sizes.items()}
    shares = {name: float(share) for name, share in re.findall(r"^  (\w+) +([\d.]+)%$", output, re.MULTILINE)}
    counts = {task: count for task, (_, count) in scores(output).items()}

    assert shares == pytest.approx({name: 100 * rate / sum(rates.values()) for name, rate in rates.items()}, abs=0.2)
    assert [counts[task] for task in ("gsm8k", "banking77", "gap", "xcopa/th")] == [1319, 3080, 2000, 500]
    assert sum(task.startswith("blimp/") for task in counts) == 12


def test_the_recipe_makes_text_of_every_task(benchmarks, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    recipe = write_recipe(benchmarks / "mix.yaml", runpy.run_path(str(EXAMPLES / "multitask.py"))["recipe"](benchmarks))
    rows = json_lines("peek", recipe, "--all", "--in-order")

    assert rows[0] == {"input": "solve: {0}?", "target": "0"}
    assert {"input": "cause of: p 0: a 1: b", "target": "1"} in rows


@pytest.fixture
def tasks(tmp_path):
    """The last word is the target in 24 of 70 rows, and in the only row."""
    for name, count in {"long": 70, "short": 1}.items():
        rows = ({"input": f"say {n}", "target": str(n if n % 3 == 0 else -1)} for n in range(count))
        write_rows(tmp_path / name / "test.jsonl", rows)
    return write_recipe(tmp_path / "tasks.yaml", {"sources": ["long", "short"]})


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_tallies_add_up_to_the_same_on_any_number_of_ranks(tasks, ranks):
    example = runpy.run_path(str(EXAMPLES / "evaluate_tasks.py"))
    tallies = [example["score_tasks"](tasks, example["last_word"], rank=n, world_size=ranks) for n in range(ranks)]

    assert sum(tallies, Counter()) == {("long", True): 24, ("long", False): 46, ("short", True): 1}


def test_the_scores_count_each_sample_once(tasks):
    output = run(EXAMPLES / "evaluate_tasks.py", tasks)

    assert scores(output) == {"long": (34.29, 70), "short": (100, 1), "all samples": (35.21, 71)}


@pytest.mark.slow
def test_two_torch_ranks_print_the_scores_of_one(tasks):
    pytest.importorskip("torch")
    env = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    command = [sys.executable, EXAMPLES / "evaluate_tasks.py", tasks]
    ranks = [subprocess.Popen(command, env=env | {"RANK": rank}, stdout=subprocess.PIPE, text=True) for rank in "01"]
    try:
        outputs = [rank.communicate(timeout=200)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()

    assert outputs == [run(*command[1:]), ""]
