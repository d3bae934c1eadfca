import datetime
import decimal
import json
import os
import pty
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import riffle
from riffle_server.cli.main import riffle as command_line
from tests.support.commands import json_lines, numbered_source, run_here, write_rows
from tests.support.servers import RIFFLE, run_riffle, write_recipe
from tests.support.token_files import write_megatron

A_THEN_B = [{"id": f"a-{n}"} for n in range(30)] + [{"id": f"b-{n}"} for n in range(7)]


def recipe_with(folder, **settings):
    sources = [numbered_source(folder, "a", 30), numbered_source(folder, "b", 7)]
    return write_recipe(folder / "mix.yaml", {"mix": "equal", "sources": sources, **settings})


def one_epoch(recipe, **options):
    with riffle.Stream(recipe, 8, **options) as stream:
        return [row for batch in stream for row in batch.rows()]


def test_samples_come_in_the_order_of_the_stream(tmp_path, private_server):
    recipe = recipe_with(tmp_path, schedule=[{"at": 11, "weights": {"a": 1, "b": 3}}])
    expected = one_epoch(recipe)

    assert json_lines("peek", recipe) == expected[:5]
    assert json_lines("peek", recipe, "-n", 20) == expected[:20]
    assert json_lines("peek", recipe, "-n", 0) == []
    assert json_lines("peek", recipe, "-n", 1000) == json_lines("peek", recipe, "--all") == expected
    assert json_lines("peek", recipe, "--all", "--seed", 3) == one_epoch(recipe, seed=3) != expected


def test_packed_samples_are_those_of_the_stream(tmp_path, private_server):
    path = write_megatron(tmp_path / "tokens", [[n] * n for n in range(1, 20)])
    recipe = write_recipe(tmp_path / "mix.yaml", {"sources": [path], "pack": {"length": 16, "shift": True}})

    assert json_lines("peek", recipe, "--all") == one_epoch(recipe)


def test_rows_that_are_read_in_place_come_whole(tmp_path):
    rows = np.arange(2 * 70_000).reshape(2, -1)
    np.save(tmp_path / "wide.npy", rows)

    assert [[*row.values()] for row in json_lines("peek", tmp_path, "--in-order")] == rows[:, None].tolist()


def test_all_of_an_endless_recipe_is_every_sample_once(tmp_path):
    rows = json_lines("peek", recipe_with(tmp_path, epoch="endless"), "--all")

    assert rows != A_THEN_B
    assert sorted(rows, key=A_THEN_B.index) == A_THEN_B


def test_in_order_is_one_source_after_another(tmp_path):
    assert json_lines("peek", recipe_with(tmp_path), "--all", "--in-order") == A_THEN_B


def test_a_path_to_data_serves_as_a_recipe_and_notes_stay_out_of_the_output(tmp_path):
    write_rows(tmp_path / "train.jsonl", [{"a": 1}])
    write_rows(tmp_path / "test.jsonl", [{"a": 2}])
    (tmp_path / "picture.xyz").write_bytes(b"\0\1\2")
    out, err = run_here("peek", tmp_path, "--split", "test")

    assert out == '{"a": 2}\n'
    assert "picture.xyz" in err


def test_values_that_json_lacks_are_shown_as_text(tmp_path):
    columns = {
        "bytes": [b"\xff\x00"],
        "floats": [[float("nan"), float("inf"), -float("inf"), 0.5, None]],
        "half": pa.array([1.5]).cast(pa.float16()),
        "day": [datetime.date(2024, 2, 29)],
        "price": [decimal.Decimal("0.10")],
        "nested": pa.array([{"at": [1]}], pa.struct({"at": pa.list_(pa.timestamp("ns"))})),
        "zoned": pa.array([0], pa.timestamp("ms", "UTC")),
        "pairs": pa.array([[("k", datetime.date(2024, 1, 1))]], pa.map_(pa.string(), pa.date32())),
    }
    pq.write_table(pa.table(columns), tmp_path / "odd.parquet")
    [row] = json_lines("peek", tmp_path / "odd.parquet")

    assert "2024-01-01" in str(row.pop("pairs"))
    assert row == {
        "bytes": "/wA=",
        "floats": ["NaN", "Infinity", "-Infinity", 0.5, None],
        "half": 1.5,
        "day": "2024-02-29",
        "price": "0.10",
        "nested": {"at": ["1970-01-01 00:00:00.000000001"]},
        "zoned": "1970-01-01 00:00:00.000Z",
    }


def test_control_characters_stay_escaped_and_other_text_stays_readable(tmp_path):
    row = {"text\x1b": "\x1b[2J \x9b31m \x7f \u202e \u2028 ไทย"}
    out, _ = run_here("peek", write_rows(tmp_path / "a.jsonl", [row]))

    assert json.loads(out) == row
    assert out.rstrip("\n").isprintable()
    assert "ไทย" in out


def test_an_ascii_locale_and_a_closed_pipe_are_no_faults(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": "é😀"}] * 50_000)
    command, env = [RIFFLE, "peek", path, "--all"], os.environ | {"PYTHONIOENCODING": "ascii"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=env) as process:
        first = process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
    assert json.loads(first.decode("ascii")) == {"text": "é😀"}


@pytest.mark.parametrize("command", [["peek"], ["explain", "--positions", "0"]])
def test_a_mistake_is_one_message_without_a_traceback(tmp_path, command):
    result = run_riffle(*command, tmp_path / "missing.yaml")

    assert (result.returncode, result.stdout) == (1, "")
    assert "missing.yaml" in result.stderr
    assert "Traceback" not in result.stderr


def test_long_values_are_shortened_only_on_a_terminal(tmp_path, monkeypatch):
    row = {"text": "x" * 300, "ids": list(range(20)), "image": [[0] * 5] * 5, "short": [{"a": "b"}]}
    pq.write_table(pa.Table.from_pylist([row | {"data": bytes(30)}]), tmp_path / "a.parquet")
    whole = row | {"data": "A" * 40}
    assert json_lines("peek", tmp_path / "a.parquet") == [whole]

    screen, terminal = pty.openpty()
    with os.fdopen(screen) as shown, os.fdopen(terminal, "w") as out:
        monkeypatch.setattr("sys.stdout", out)
        for flags in (["--full"], []):
            command_line.main(["peek", str(tmp_path / "a.parquet"), *flags], standalone_mode=False)
        assert json.loads(shown.readline()) == whole
        assert json.loads(shown.readline()) == {
            "text": "x" * 200 + "... (300 characters)",
            "ids": [*range(16), "... (20 items)"],
            "image": [*[[0, 0, 0, "... (5 items)"]] * 3, "... (5 items)"],
            "short": [{"a": "b"}],
            "data": "A" * 32 + "... (30 bytes)",
        }


def test_members_of_a_partition_are_shown_with_the_tokenizer_of_their_source(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    sources = []
    for word in ("a", "b"):
        model = {"type": "BPE", "vocab": {"</s>": 0, word: 1}, "merges": []}
        tokenizer = str(tmp_path / f"{word}.json")
        tokenizers.Tokenizer.from_str(json.dumps({"version": "1.0", "model": model})).save(tokenizer)
        (path := tmp_path / f"{word}.csv").write_text(f"text,lang\n{word},en\n{word},de\n")
        sources.append({"path": str(path), "partition": {"by": "lang"}, "tokenize": {"tokenizer": tokenizer}})

    rows = json_lines("peek", write_recipe(tmp_path / "mix.yaml", {"sources": sources}), "--in-order", "--text")
    assert [row["input_ids_text"] for row in rows] == ["a", "a", "b", "b"]


def test_all_gives_each_sample_of_a_lazy_recipe_once(tmp_path):
    assert json_lines("peek", recipe_with(tmp_path, scan="lazy"), "--all") == A_THEN_B
