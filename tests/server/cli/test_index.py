import json

import pytest
from click.testing import CliRunner

import riffle
from riffle_server.catalog.index.shards import ScanTask
from riffle_server.cli.index import index
from riffle_server.service.access.recipes import recipe_at
from riffle_server.service.state import Resources
from riffle_server.storage.state.store import Store
from riffle_server.workers.pool import POOL
from tests.support.servers import write_recipe

ROWS = {("web", "train"): (30, 20), ("web", "test"): (7,), ("code", "train"): (1200,)}


@pytest.fixture
def recipe(tmp_path):
    for (source, split), shards in ROWS.items():
        (tmp_path / source).mkdir(exist_ok=True)
        for number, rows in enumerate(shards):
            lines = "".join(f'{{"n": {row}}}\n' for row in range(rows))
            (tmp_path / source / f"{split}-{number}.jsonl").write_text(lines)
    sources = [{"name": "web", "path": "web"}, {"name": "code", "path": "code", "where": [["n", "<", 1100]]}]
    return write_recipe(tmp_path / "mix.yaml", {"sources": sources})


def run_index(recipe, *flags):
    arguments = [recipe, "--cache", recipe.parent / "cache", *flags]
    return CliRunner().invoke(index, list(map(str, arguments)), catch_exceptions=False)


def indexed(recipe, *flags):
    return json.loads(run_index(recipe, "--json", *flags).stdout)["sources"]


def test_every_split_is_counted_unless_one_is_named(recipe):
    counts = [(each["name"], each["split"], each["shards"], each["samples"]) for each in indexed(recipe)]
    assert counts == [("web", "train", 2, 50), ("code", "train", 1, 1100), ("web", "test", 1, 7)]
    assert [each["rows"] for each in indexed(recipe, "--split", "test")] == [7]


def test_the_table_has_a_line_for_each_source_and_split(recipe):
    lines = [line.split() for line in run_index(recipe).stdout.splitlines()]
    assert lines[0] == ["source", "split", "shards", "rows", "samples", "fingerprint"]
    assert lines[2] == ["code", "train", "1", "1,100", "1,100", indexed(recipe)[1]["fingerprint"]]
    assert len(lines) == 4


def test_a_server_with_the_store_reads_no_shard_even_if_this_machine_had_them_cached(recipe, tmp_path, monkeypatch):
    local = indexed(recipe)
    assert indexed(recipe, "--state", tmp_path / "state") == local

    monkeypatch.setattr(ScanTask, "run", lambda *_: pytest.fail("a shard was scanned"))
    monkeypatch.setattr(
        "riffle_server.catalog.index.parts.ShardParts.run", lambda *_: pytest.fail("a shard was counted")
    )
    elsewhere = Resources(state=str(tmp_path / "state"), cache=tmp_path / "another machine").catalog()
    found = elsewhere.find(recipe_at(str(recipe)), "train")
    assert [each.fingerprint.hex() for each in found.snapshots] == [each["fingerprint"] for each in local[:2]]


def test_a_store_that_loses_the_scans_is_an_error(recipe, tmp_path, monkeypatch):
    def put(store, key, data, durable=True):
        if key[0] == "cache":
            raise riffle.Unavailable("the store is full")

    monkeypatch.setattr(Store, "put", put)
    with pytest.raises(riffle.Unavailable, match="the store is full"):
        run_index(recipe, "--state", tmp_path / "state")


def test_an_unknown_split_is_refused(recipe):
    with pytest.raises(riffle.RecipeError, match='no split "tset"'):
        run_index(recipe, "--split", "tset")


def test_ray_needs_a_state_store(recipe):
    result = run_index(recipe, "--ray")
    assert result.exit_code == 2
    assert "--ray needs --state" in result.output


def test_a_files_name_cannot_steer_the_terminal(recipe, tmp_path):
    (tmp_path / "web" / "\x1b[2J.tmp").write_text("no data")
    assert run_index(recipe).stderr.count(r"\u001b[2J.tmp") == 1


@pytest.mark.parametrize("with_state", [False, True])
def test_worker_processes_keep_to_their_part_of_the_memory_flag(recipe, monkeypatch, with_state):
    monkeypatch.setattr(POOL, "budget", 0)
    run_index(recipe, "--memory", "400MiB", *["--state", recipe.parent / "state"] * with_state)
    assert POOL.budget == 100 << 20
