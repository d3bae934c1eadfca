"""A run that began under release 1.0 keeps the files that it had, where a new run would read others."""

import pyarrow as pa
import pytest

import riffle
from riffle._wire.checkpoint import decode
from tests.cases.streams import rows, write, write_jsonl

deltalake = pytest.importorskip("deltalake")

CARD = "---\nconfigs: [{config_name: x, data_files: [{split: train, path: a.jsonl}, {split: test, path: %s}]}]\n---\n"


def test_a_released_checkpoint_resumes_with_its_rows_and_warns(tmp_path, release, caplog):
    write(tmp_path / "card/README.md", CARD % "holdout.jsonl")
    write(tmp_path / "sound/README.md", CARD % "test.jsonl")
    shards = ["card/a", "card/holdout", "sound/a", "sound/test", "hive/k=01/a", "hive/k=1/a"]
    for number, name in enumerate(shards, 1):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"id": 10 * number + row} for row in range(3)])
    deltalake.write_deltalake(tmp_path / "delta", pa.table({"id": [1, 2, 3]}))
    deltalake.DeltaTable(tmp_path / "delta").delete("id = 2")
    recipe = {"sources": [{"name": name, "path": str(tmp_path / name)} for name in ("card", "sound", "hive", "delta")]}

    first, *rest = release.read(recipe, batch_size=2)
    resumed = rows(recipe, 2, resume=first["checkpoint"])
    assert [row["id"] for row in resumed] == [each for batch in rest for each in batch["columns"]["id"]]
    assert {row["k"] for row in resumed} == {None, 1}
    warnings = {message.split('"')[1]: message for message in caplog.messages if "under Riffle 1.0" in message}
    assert warnings.keys() == {"card", "delta"}
    assert 'A new run leaves out holdout.jsonl in split "train"' in warnings["card"]
    assert "did not follow the log" in warnings["delta"]
    assert "k=01 and k=1 spell one number. This run keeps them as one" in caplog.text

    anew = rows(recipe)
    assert sorted(row["id"] for row in anew) == [1, 3, 10, 11, 12, 30, 31, 32, 50, 51, 52, 60, 61, 62]
    assert {row["k"] for row in anew} == {None, "01", "1"}


@pytest.mark.parametrize("keys", [{"path": "table"}, {"path": "pictures"}, {"path": "card", "config": "x"}])
def test_checkpoints_of_what_release_1_cannot_list_name_order_version_2(tmp_path, keys):
    deltalake.write_deltalake(tmp_path / "table", pa.table({"id": [1]}))
    write(tmp_path / "pictures/1.png", "1")
    write(tmp_path / "card/README.md", "---\nconfigs: [{config_name: x, data_files: a.jsonl}]\n---\n")
    write_jsonl(tmp_path / "card/a.jsonl", [{"id": 1}])
    with riffle.Stream({"sources": [keys | {"path": str(tmp_path / keys["path"])}]}, 1) as stream:
        assert decode(stream.checkpoint()).order_version == 2


def test_a_stream_stays_on_its_version_of_a_delta_table(tmp_path):
    deltalake.write_deltalake(tmp_path / "t", pa.table({"id": list(range(10))}))
    recipe = {"sources": [str(tmp_path / "t")]}
    with riffle.Stream(recipe, 2) as stream:
        first, *rest = stream
    deltalake.DeltaTable(tmp_path / "t").delete("id < 5")
    assert rows(recipe, 2, resume=first.checkpoint) == [row for batch in rest for row in batch.rows()]
