"""Runs the job of docs/pretraining.md from S3, with a tiny model in place of the one from the hub."""

import json
import re
from pathlib import Path

import pytest

from tests.cases.test_tokenizing import write_tokenizer
from tests.support.commands import json_lines, write_rows

transformers = pytest.importorskip("transformers")

PAGE = (Path(__file__).parents[2] / "docs" / "pretraining.md").read_text()
FILES = dict(re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))
GOOD, POOR, CODE = 5, 6, 7


def replaced(text, *pairs):
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    return text


@pytest.mark.usefixtures("private_server")
def test_the_job_trains_on_the_rows_that_it_keeps_and_goes_on_where_it_stopped(tmp_path, monkeypatch, s3):
    monkeypatch.chdir(tmp_path)
    web = [{"text": f"w{word} " * 20, "score": score} for word, score in [(GOOD, 4), (POOR, 1)] * 100]
    write_rows(Path("corpus/web/part.jsonl"), web)
    write_rows(Path("corpus/code/part.jsonl"), [{"text": f"w{CODE} " * 20}] * 100)
    write_tokenizer(tmp_path / "tiny" / "tokenizer.json")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaConfig(vocab_size=128, **sizes).save_pretrained("tiny")
    tiny = ("HuggingFaceTB/SmolLM2-135M-Instruct", "./tiny")
    recipe = replaced(
        FILES["pretrain.yaml"], tiny, ("s3://corpus", s3.upload(Path("corpus")).rstrip("/")), ("2048", "16")
    )
    Path("pretrain.yaml").write_text(f"{recipe}storage: {json.dumps(s3.options)}\n")

    tokens = {token for row in json_lines("peek", "pretrain.yaml", "-n", 64) for token in row["input_ids"]}
    assert tokens & {GOOD, POOR, CODE} == {GOOD, CODE}
    for steps in (2, 4):
        names = {}
        exec(replaced(FILES["pretrain.py"], tiny, ("100_000", str(steps)), ("1_000", "2")), names)
        assert names["stream"].position == steps * 64
        names["stream"].close()
