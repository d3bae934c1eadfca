import json

import pytest

import riffle
from tests.cases.streams import write, write_jsonl
from tests.support.commands import json_lines, run_here
from tests.support.servers import write_recipe
from tests.support.token_files import write_megatron


def texts(recipe, positions, *flags):
    return [
        line["text"] for line in json_lines("explain", recipe, "--positions", positions, "--json", "--text", *flags)
    ]


def test_rows_show_their_text_and_a_table_escapes_it(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"n": n, "url": "x", "text": f"row {n}\n\x1b[2J"} for n in range(4)])
    write_jsonl(tmp_path / "b.jsonl", [{"n": 1, "question": "why", "turns": [{"content": "so"}]}])
    sources = [{"path": "a.jsonl", "where": [["n", ">", 1]]}, "b.jsonl"]
    recipe = write_recipe(tmp_path / "mix.yaml", {"sources": sources})
    assert sorted(texts(recipe, "0:3")) == [
        *("row 2\n\x1b[2J", "row 3\n\x1b[2J", json.dumps({"question": "why", "turns": [{"content": "so"}]}))
    ]
    table = run_here("explain", recipe, "--positions", "0:3", "--text")[0]
    assert len(table.splitlines()) == 4 and "\x1b" not in table


def test_stored_tokens_need_a_tokenizer_and_are_decoded_span_by_span(tmp_path):
    model = {"type": "WordLevel", "vocab": {f"w{n}": n for n in range(1000)}, "unk_token": "w0"}
    tokenizer = write(tmp_path / "tokenizer.json", json.dumps({"version": "1.0", "added_tokens": [], "model": model}))
    write_megatron(tmp_path / "a" / "x", [[1, 2, 3], [n % 997 for n in range(2_200_000)], [4, 5]])
    recipe = write_recipe(tmp_path / "mix.yaml", {"sources": ["a"], "pack": {"length": 8}, "shuffle": False})
    with pytest.raises(riffle.RecipeError, match="--tokenizer"):
        texts(recipe, "0")
    with riffle.Stream(recipe, 1) as stream:
        for position in (0, 200_000):
            words = [f"w{token}" for token in stream.batch_at(position)["input_ids"][0]]
            assert " ".join(texts(recipe, position, "--tokenizer", tokenizer)).split() == words
