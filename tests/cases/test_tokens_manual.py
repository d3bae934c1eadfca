"""The examples of docs/tokens.md."""

import re
from pathlib import Path

import pytest

from tests.cases.streams import batches, recipe_of, write, write_jsonl
from tests.cases.test_tokenizing import write_tokenizer
from tests.support.token_files import write_megatron

PAGE = (Path(__file__).parents[2] / "docs" / "tokens.md").read_text("utf-8")


@pytest.mark.parametrize("example", re.findall(r"```yaml\n(.*?)```", PAGE, re.S), ids=lambda text: text.split(":")[0])
def test_each_recipe_gives_packed_batches_from_both_its_sources(tmp_path, example):
    write_megatron(tmp_path / "web" / "a", [[5] * 500] * 100)
    write_megatron(tmp_path / "code", [[6] * 500] * 100)
    write_jsonl(tmp_path / "math.jsonl", [{"question": "w5", "answer": "w5"}])
    write(tmp_path / "plays.txt", "w6\nw6\n\nw6\n")
    write_tokenizer(tmp_path / "tokenizer.json")

    [batch] = batches(str(write(tmp_path / "mix.yaml", example)))

    assert batch["input_ids"].shape[1] == int(re.search(r"length: (\d+)", example)[1])
    assert set(batch["input_ids"][:, 0].tolist()) == {5, 6}


def test_the_packed_sequence_is_as_shown(tmp_path):
    lines = map(str.split, re.search(r"```text\n(.*?)```", PAGE, re.S)[1].splitlines())
    path = write_megatron(tmp_path / "a", [[11, 12, 13], [21, 22]])
    [batch] = batches(recipe_of(path, pack={"length": 8, "eos": 1}), evaluation=True)
    assert batch.rows() == [{name: list(map(int, values)) for name, *values in lines}]
