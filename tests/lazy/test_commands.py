"""What the commands say of a source that has not been counted."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import riffle
from riffle_server.cli.main import riffle as riffle_command
from tests.promises.checkers import take
from tests.support.lazy_files import recipe_of, rows_of, write_corpus, write_shard, write_tokenizer
from tests.support.servers import write_recipe


@pytest.fixture
def run(tmp_path):
    def run(command, recipe, *flags):
        path, home = write_recipe(tmp_path / "mix.yaml", recipe), tmp_path / "home"
        places = ["--state", str(home / "state"), "--cache", str(home / "cache")]
        result = CliRunner().invoke(riffle_command, [command, str(path), *flags, *places], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    return run


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.zst", "one-group.parquet"])
def test_a_plan_estimates_sizes_from_a_sample_and_says_so(tmp_path, run, kind):
    write_corpus(tmp_path / "web", kind, shards=4)
    write_shard(tmp_path / "web" / f"large.{kind}", rows_of(600, 3000))
    keys = {"tokenize": {"tokenizer": write_tokenizer(tmp_path)}, "pack": {"length": 4}, "where": [["score", ">", 1]]}
    recipe = recipe_of(tmp_path / "web", **keys)

    lazy = json.loads(run("plan", recipe, "--json").stdout)
    assert len(list((tmp_path / "home").glob("cache/entries/rows/*/*"))) == lazy["sources"][0]["estimated_from"] == 8
    assert "sizes of web are estimates from a sample of 8 blocks" in run("plan", recipe).stdout
    full = json.loads(run("plan", recipe | {"scan": "full"}, "--json").stdout)
    assert full["sources"][0]["estimated_from"] is None
    for name in ("rows", "tokens", "samples", "drawn", "passes"):
        assert lazy["sources"][0][name] == pytest.approx(full["sources"][0][name], rel=0.15)
    assert lazy["left_out"]["web"]["rows"] == pytest.approx(full["left_out"]["web"]["rows"], rel=0.15)


def test_a_plan_warns_where_its_sample_keeps_no_row(tmp_path, run):
    write_corpus(tmp_path / "web", "jsonl", shards=1)

    assert "blocks of web keep no row" in run("plan", recipe_of(tmp_path / "web", where=[["id", "<", 0]])).stderr


def test_an_index_gives_no_size_for_it(tmp_path, run):
    write_corpus(tmp_path / "web", "jsonl")

    result = run("index", recipe_of(tmp_path / "web"), "--json")
    [source] = json.loads(result.stdout)["sources"]
    assert (source["shards"], source["rows"], source["samples"]) == (6, None, None)
    assert "counted only as a run reads it" in result.stderr


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.zst", "parquet"])
@pytest.mark.parametrize("is_packed", [False, True], ids=["rows", "packed"])
def test_banning_what_explain_names_takes_those_rows_out_and_moves_no_other(tmp_path, run, kind, is_packed):
    write_corpus(tmp_path / "web", kind, shards=3)
    keys = {"tokenize": {"tokenizer": write_tokenizer(tmp_path)}, "pack": {"length": 4}} if is_packed else {}
    recipe = recipe_of(tmp_path / "web", **keys)

    def samples(recipe):
        with riffle.Stream(recipe, 20) as stream:
            batches = list(take(stream, 5))
        if is_packed:
            return [
                (ids * (real > 0)).tolist()
                for b in batches
                for ids, real in zip(b["input_ids"], b["segment_ids"], strict=True)
            ]
        return [
            [int(number + 1) * bool(valid)] for b in batches for number, valid in zip(b["id"], b.valid, strict=True)
        ]

    named = run("explain", recipe, "--positions", "30:34", "--json").stdout
    assert {"byte" in json.loads(line) for line in named.splitlines()} == {kind == "jsonl"}
    (tmp_path / "ban.jsonl").write_text(named)

    before, after = samples(recipe), samples(recipe | {"ban": str(tmp_path / "ban.jsonl")})
    assert all(map(any, before[30:34])) and not any(map(any, after[30:34]))
    if not is_packed:  # a full scan knows the same names
        with riffle.Stream(recipe | {"ban": str(tmp_path / "ban.jsonl"), "scan": "full"}, 450) as stream:
            [batch] = stream
        assert set(range(1, 451)) - set(batch["id"][batch.valid] + 1) == {number for [number] in before[30:34]}
    changed = [new for pair in zip(before, after, strict=True) for old, new in zip(*pair, strict=True) if old != new]
    assert set(changed) == {0}
    assert len(changed) < 8 * 40 if is_packed else len(changed) == 4


def test_explain_names_the_rows_of_steps_on_both_sides_of_a_checkpoint(tmp_path, run):
    write_corpus(tmp_path / "web", "jsonl", shards=2)
    write_shard(tmp_path / "web" / "packed.jsonl.zst", rows_of(300, 150))
    recipe = recipe_of(tmp_path / "web")
    with riffle.Stream(recipe, 10) as stream:
        batches = list(take(stream, 60))
    checkpoint = batches[30].checkpoint

    lines = run("explain", recipe, "--checkpoint", checkpoint, "--steps", "20:60", "--json", "--text").stdout
    found = list(map(json.loads, lines.splitlines()))
    assert [each["text"] for each in found] == [text for batch in batches[20:] for text in batch["text"]]
    assert [each["pass"] for each in found] == [0] * 250 + [1] * 150
    for each in found:
        row = rows_of(300 + each["row"], 1)[0] if "row" in each else None
        row = row or json.loads(Path(each["shard"]).read_bytes()[each["byte"] :].splitlines()[0])
        assert row["text"] == each["text"]
    assert run("explain", recipe, "--positions", "0:450").stdout.split()[3:6] == ["shard", "row", "byte"]
    with pytest.raises(riffle.RecipeError, match="no index says where its rows are drawn"):
        run("explain", recipe, "--row", "part-00.jsonl:2")


@pytest.mark.parametrize(
    ("kind", "scan", "entry", "message"),
    [
        ("jsonl", "lazy", {"row": 0}, "have no numbers. Give its `byte`"),
        ("jsonl", "lazy", {"byte": 7}, "byte 7 of .* where no row starts"),
        ("jsonl", "lazy", {"byte": 10**6}, "is named by byte 1,000,000"),
        ("jsonl", "full", {"byte": 7}, "is named by byte 7"),
        ("jsonl.zst", "lazy", {"byte": 0}, "and `row` in any other"),
        ("parquet", "full", {"byte": 0}, "and `row` in any other"),
        ("jsonl", "lazy", {"byte": 0, "rows": 2}, "neither `row` nor `rows`"),
        ("jsonl", "lazy", {"byte": 0, "row": 0}, "neither `row` nor `rows`"),
        ("jsonl", "lazy", {"byte": -1}, "`byte` is -1"),
        ("jsonl", "lazy", {"byte": None}, "`row` is missing"),
    ],
)
def test_a_ban_that_would_hit_another_row_or_none_is_refused(tmp_path, kind, scan, entry, message):
    write_corpus(tmp_path / "web", kind, shards=1)
    (tmp_path / "ban.jsonl").write_text(json.dumps({"source": "web", "shard": f"part-00.{kind}", **entry}))
    recipe = recipe_of(tmp_path / "web", ban=str(tmp_path / "ban.jsonl"), scan=scan)

    with pytest.raises(riffle.RecipeError, match=message), riffle.Stream(recipe, 150) as stream:
        next(iter(stream))
