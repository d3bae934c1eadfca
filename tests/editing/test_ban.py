import datetime
import decimal
import itertools
import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import riffle
from riffle._wire.checkpoint import decode
from tests.cases.streams import write, write_jsonl, write_parquet
from tests.editing.data import PER_ROW, checkpoint_after, entry, samples, write_row_set, write_source
from tests.support.commands import json_lines, run_here
from tests.support.servers import ServerProcess, write_recipe
from tests.support.token_files import write_megatron

BANNED = {*range(1000, 1040, 3), *range(2005, 2030), 3000, 3049}
PACKS = {
    "rows": None,
    "concat": {"length": 16, "eos": 1, "pad": 2},
    "concat_shifted": {"length": 16, "shift": True, "pad": 2},
    "best_fit": {"length": 16, "method": "best_fit", "eos": 1, "pad": 2, "shift": True},
}


def with_ban(sample):
    """What a ban should make of a sample, worked out from its values alone."""
    if "id" in sample:
        return sample | {"id": 0, "kind": 0, "input_ids": [], "valid": False} if sample["id"] in BANNED else sample
    tokens, labels = sample["input_ids"], sample.get("labels", sample["input_ids"])
    gone = {segment for token, segment in zip(tokens, sample["segment_ids"], strict=True) if token // PER_ROW in BANNED}
    holes = [segment in gone for segment in sample["segment_ids"]]
    no_target = [hole or label // PER_ROW in BANNED for hole, label in zip(holes, labels, strict=True)]
    blanks = {"input_ids": (2, holes), "segment_ids": (0, holes), "position_ids": (0, holes)}
    blanks |= {"loss_mask": (False, no_target), "labels": (-100, no_target)}
    return sample | {
        name: [blank if is_gone else value for value, is_gone in zip(sample[name], mask, strict=True)]
        for name, (blank, mask) in blanks.items()
        if name in sample
    }


def comparable(found):
    """An `eos` that opens a sequence does not tell whose it is, so sequences are compared without that segment."""
    if "id" in found[0]:
        return found
    return [
        {name: values[sample["skip"] :] for name, values in sample.items() if isinstance(values, list)}
        for sample in found
    ]


def check_only_the_banned_differ(before, after):
    assert [each["position"] for each in before] == [each["position"] for each in after]
    skips = [{"skip": int(each["input_ids"][:1] == [1])} for each in before]
    expected = [with_ban(each) | skip for each, skip in zip(before, skips, strict=True)]
    assert comparable([each | skip for each, skip in zip(after, skips, strict=True)]) == comparable(expected)
    assert sum(a != b for a, b in zip(before, after, strict=True)) > 8
    values = (value for each in after for name in ("input_ids", "labels") for value in each.get(name, ()))
    assert not {value // PER_ROW for value in values} & BANNED


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ban")
    source = write_source(folder / "a", [40, 30, 50, 20], are_blocks=True)
    ban = write_row_set(folder / "ban.jsonl", BANNED)
    for name, pack in PACKS.items():
        write_recipe(folder / "served" / f"{name}.yaml", {"sources": [source], "pack": pack})
        write_recipe(folder / "served" / f"{name}-ban.yaml", {"sources": [source], "pack": pack, "ban": ban})
    return folder


@pytest.fixture(scope="module")
def replicas(folder):
    servers = [ServerProcess(folder / "served", folder / f"home-{number}").launch() for number in range(2)]
    try:
        yield [server.wait_until_listening() for server in servers]
    finally:
        for server in servers:
            server.kill()


@pytest.mark.parametrize("name", PACKS)
def test_after_a_ban_every_other_token_is_where_it_was(folder, replicas, name):
    plain, banned = (folder / "served" / f"{name}{ending}.yaml" for ending in ("", "-ban"))
    checkpoint = checkpoint_after(plain, 2, 6)
    before = samples(plain, 6, resume=checkpoint)

    check_only_the_banned_differ(before, samples(banned, 6, resume=checkpoint))
    check_only_the_banned_differ(before, samples(banned, 2, world_size=3, resume=checkpoint))
    both = ",".join(server.address for server in replicas)
    check_only_the_banned_differ(before, samples(f"{name}-ban", 3, world_size=2, resume=checkpoint, server=both))


def test_a_sequence_of_banned_documents_alone_is_a_filler(folder):
    found = samples(folder / "served" / "concat-ban.yaml")
    assert [each["valid"] for each in found] == [any(each["segment_ids"]) for each in found]
    assert not all(each["valid"] for each in found)


def test_a_client_of_the_first_release_is_refused_only_where_it_would_misread(release, replicas):
    program = """
import sys
for name in ("rows", "rows-ban", "concat-ban"):
    try:
        print(sorted(next(iter(riffle.Stream(name, 4, server=sys.argv[1])))))
    except riffle.RecipeError as error:
        print(error)
"""
    plain, *refused = release.python(program, replicas[0].address).splitlines()
    assert plain == "['id', 'input_ids', 'kind']"
    assert ["Upgrade it" in line for line in refused] == [True, True]


def test_a_ban_scans_and_tokenizes_nothing_again(tmp_path):
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}}
    tokenizer["model"] = {"type": "WordLevel", "vocab": {"?": 0, "a": 1}, "unk_token": "?"}
    write(tmp_path / "tokenizer.json", json.dumps(tokenizer))
    write_jsonl(tmp_path / "a" / "00.jsonl", [{"text": "a b " * n, "n": n} for n in range(50)])
    write_jsonl(tmp_path / "ban.jsonl", [{"source": "a", "shard": "00.jsonl", "row": 7}])
    recipe = {"sources": [{"name": "a", "path": "a", "where": [["n", ">", 2]]}]}
    recipe |= {"tokenize": {"tokenizer": "tokenizer.json"}, "pack": {"length": 128, "method": "best_fit", "eos": 0}}

    def cached_after(**keys):
        run_here("index", write_recipe(tmp_path / "mix.yaml", recipe | keys), "--cache", tmp_path / "cache")
        return {path: path.stat().st_ino for path in (tmp_path / "cache").rglob("*") if path.is_file()}

    first = cached_after()
    assert len(first) >= 4 and cached_after(ban="ban.jsonl") == first
    assert cached_after(ban="ban.jsonl", splits="9,1") != first


def test_a_filler_has_zeros_and_empty_values_of_every_type(tmp_path):
    pairs = {
        "flag": (True, False),
        "number": (1.5, 0.0),
        "text": ("secret", ""),
        "bytes": (b"secret", b""),
        "day": (datetime.date(2020, 1, 1), datetime.date(1970, 1, 1)),
        "money": (decimal.Decimal("1.25"), 0),
        "turns": ([{"role": "user"}], []),
        "meta": ({"lang": "en", "ids": [4]}, {"lang": "", "ids": []}),
        "nothing": (None, None),
    }
    columns = {name: [value] * 3 for name, (value, _) in pairs.items()}
    columns["map"] = pa.array([[("k", 1)]] * 3, pa.map_(pa.string(), pa.int64()))
    columns["vector"] = pa.array([[1, 2]] * 3, pa.list_(pa.int8(), 2))
    write_parquet(tmp_path / "a" / "00.parquet", columns)
    ban = write_row_set(tmp_path / "ban.jsonl", [1001])
    with riffle.Stream({"sources": [str(tmp_path / "a")], "shuffle": False, "ban": ban}, 3) as stream:
        batch = pickle.loads(pickle.dumps(next(iter(stream))))
    first, filler, last = batch.rows()
    assert filler == {name: blank for name, (_, blank) in pairs.items()} | {"map": [], "vector": [0, 0]}
    assert first == last and first["text"] == "secret"
    assert (batch.valid.tolist(), batch.position.tolist()) == ([True, False, True], [0, 1, 2])


def test_a_filler_keeps_the_shape_of_an_array(tmp_path):
    write_jsonl(tmp_path / "a" / "00.jsonl", [{"x": [[n, n], [n, n], [n, n]]} for n in (1, 2, 3)])
    ban = write_jsonl(tmp_path / "ban.jsonl", [{"source": "a", "shard": "00.jsonl", "row": 1}])
    with riffle.Stream({"sources": [str(tmp_path / "a")], "shuffle": False, "ban": str(ban)}, 3) as stream:
        assert np.array_equal(next(iter(stream))["x"], np.array([1, 0, 3]).repeat(6).reshape(3, 3, 2))


@pytest.mark.parametrize(("width", "shuffle"), [(200_000, True), (8, {"window": "all"})], ids=["in place", "mapped"])
def test_rows_that_are_read_where_they_lie_are_banned_too(tmp_path, width, shuffle):
    (tmp_path / "a").mkdir()
    np.save(tmp_path / "a" / "x.npy", np.arange(1, 13, dtype=np.uint8).repeat(width).reshape(12, width))
    ban = write_jsonl(tmp_path / "ban.jsonl", [{"source": "a", "shard": "x.npy", "row": 7, "rows": 2}])
    with riffle.Stream({"sources": [str(tmp_path / "a")], "shuffle": shuffle, "ban": str(ban)}, 1) as stream:
        found = {int(batch.row_number[0]): (set(np.unique(*batch.values())), batch.valid[0]) for batch in stream}
    assert found == {row: ({0}, False) if row in (7, 8) else ({row + 1}, True) for row in range(12)}


def test_a_document_that_is_cut_over_blocks_is_banned_in_all_of_them(tmp_path):
    write_megatron(tmp_path / "a" / "x", [[1] * 9, np.full(2_500_000, 7), [3] * 9])
    ban = write_jsonl(tmp_path / "ban.jsonl", [{"source": "a", "shard": "x.bin", "row": 1}])
    with riffle.Stream({"sources": [str(tmp_path / "a")], "pack": {"length": 1024}, "ban": str(ban)}, 512) as stream:
        assert sum(np.bincount(batch["input_ids"].ravel(), minlength=8) for batch in stream)[1:].tolist() == [
            *(9, 0, 9, 0, 0, 0, 0)
        ]


def test_what_explain_prints_is_a_ban(folder, tmp_path):
    recipe = folder / "served" / "best_fit.yaml"
    ban = write(tmp_path / "ban.jsonl", run_here("explain", recipe, "--positions", "3:5", "--json")[0])
    found = samples(json.loads(recipe.read_text()) | {"ban": str(ban)})
    assert [each["valid"] for each in found[2:6]] == [True, False, False, True]


def test_a_ban_by_name_holds_when_the_data_moves_and_spares_other_splits(tmp_path):
    write_source(tmp_path / "old" / "train", [5])
    write_source(tmp_path / "old" / "test", [5])
    shutil.move(tmp_path / "old", tmp_path / "new")
    entries = [entry(1001), {"source": "a", "shard": "new/test/00.parquet", "row": 3}]
    source = {"name": "a", "path": {"train": "new/train", "test": "new/test"}}
    write_jsonl(tmp_path / "ban.jsonl", entries)
    recipe = write_recipe(tmp_path / "mix.yaml", {"sources": [source], "shuffle": False, "ban": "ban.jsonl"})
    assert [each["id"] for each in samples(recipe)] == [1000, 0, 1002, 1003, 1004]
    assert [each["id"] for each in samples(recipe, split="test", evaluation=True)] == [1000, 1001, 1002, 0, 1004]


def banned_by(tmp_path, content, name="ban.jsonl"):
    source = write_source(tmp_path / "a", [10])
    if content is not None:
        write(tmp_path / name, content)
    found = samples({"sources": [source], "shuffle": False, "ban": str(tmp_path / name)})
    return [row for row, each in enumerate(found) if not each["valid"]]


GOOD = '{"source": "a", "shard": "00.parquet", "row": 1}\n'


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"source": "b", "shard": "00.parquet", "row": 1}', "no source 'b'.*The sources are: a"),
        ('{"source": "a", "shard": "0.parquet", "row": 1}', "no shard '0.parquet'.*such as 00.parquet"),
        ('{"source": "a", "shard": "00.parquet", "row": 10}', "has 10 rows.*no row 10"),
        ('{"source": "a", "shard": "00.parquet", "row": 8, "rows": 3}', "has 10 rows.*no row 10"),
        ('{"source": "a", "shard": "00.parquet", "row": -1}', "`row` is -1"),
        ('{"source": "a", "shard": "00.parquet", "row": 1.5}', "`row` is 1.5"),
        ('{"source": "a", "shard": "00.parquet", "row": 1, "rows": 0}', "`rows` is 0"),
        ('{"source": "a", "shard": "00.parquet", "row": "x"}', "cannot be read"),
        ('{"source": "a", "shard": "00.parquet"}', "`row` is missing"),
        ('{"shard": "00.parquet", "row": 1}', "`source` is missing"),
        ('{"source": "a", "shard": "00.parq', "cannot be read"),
        ("a,00.parquet,1", "cannot be read"),
    ],
)
def test_a_mistyped_entry_is_an_error_with_its_line(tmp_path, line, problem):
    with pytest.raises(riffle.RecipeError, match=f"ban.jsonl line 4: .*{problem}"):
        banned_by(tmp_path, f"{GOOD}\n{GOOD}{line}\n{GOOD}")


def test_a_mistyped_file_or_column_never_passes_for_a_ban(tmp_path, caplog):
    with pytest.raises(riffle.RecipeError, match=r"ban: .*ban.jsonl does not exist"):
        banned_by(tmp_path, None)
    with pytest.raises(riffle.RecipeError, match=r"no column 'Rows'\. Did you mean 'rows'"):
        banned_by(tmp_path, GOOD.replace("}", ', "Rows": 3}'))
    with pytest.raises(riffle.RecipeError, match="cut short"):
        banned_by(tmp_path, b"PAR1 and no more")
    assert banned_by(tmp_path, GOOD.replace("}", ', "count": 3}')) == [1] and "'count' is ignored" in caplog.text
    assert banned_by(tmp_path, "") == [] and "no row is banned" in caplog.text
    pq.write_table(pa.Table.from_pylist([entry(1001)]), tmp_path / "a" / "ban.parquet")
    with pytest.raises(riffle.RecipeError, match="lies among the shards"):
        banned_by(tmp_path, None, "a/ban.parquet")


def test_a_row_set_reads_the_same_however_it_was_saved(tmp_path):
    text = GOOD + '{"source": "a", "shard": "00.parquet", "row": 4.0, "rows": 2.0}\n'
    for content in (text, "\ufeff" + text.replace("\n", "\r\n"), text.encode("utf-16"), text.rstrip() + "\n\n \n"):
        assert banned_by(tmp_path, content) == [1, 4, 5]
    columns = {"source": pa.array(["a"] * 2).dictionary_encode(), "shard": ["00.parquet"] * 2}
    write_parquet(tmp_path / "ban", columns | {"row": pa.array([1, 4], pa.uint8()), "rows": [None, 2]})
    assert banned_by(tmp_path, None, "ban") == [1, 4, 5]


def banned_in(stream):
    return [row for batch in stream for row in batch.row_number[~batch.valid].tolist()]


def test_a_resume_takes_up_a_changed_ban_while_its_job_is_open(tmp_path, caplog):
    file = tmp_path / "ban.jsonl"
    recipe = {"sources": [write_source(tmp_path / "a", [12])], "shuffle": False, "ban": write_row_set(file, [1000])}
    with (
        riffle.Stream(recipe, 2, rank=0, world_size=2) as first,
        riffle.Stream(recipe, 2, rank=1, world_size=2) as second,
    ):
        start = first.checkpoint()
        for rows in ([1, 2], [4, 5, 11]):
            write_row_set(file, [1000 + row for row in rows])
            for stream in (first, second):
                stream.restore(start)
            assert sorted(banned_in(first) + banned_in(second)) == rows
        assert "keep its earlier rows until they resume too" in caplog.text

        write_row_set(file, [1008])
        first.seek(0)
        assert banned_in(first) == [4, 5], "a stream that is open keeps its ban"
        with riffle.Stream(recipe, 2, rank=0, world_size=2) as restarted:
            assert banned_in(restarted) == [8]
        file.unlink()
        with pytest.raises(riffle.RecipeError, match="does not exist"):
            second.restore(start)


def test_ranks_that_start_together_must_find_the_same_ban(tmp_path):
    file = tmp_path / "ban.jsonl"
    recipe = {"sources": [write_source(tmp_path / "a", [12])], "shuffle": False, "ban": write_row_set(file, [1001])}
    with riffle.Stream(recipe, 1, rank=0, world_size=3):
        write(file, file.read_text() + "\n")  # each rank may write the file for itself
        with riffle.Stream(recipe, 1, rank=1, world_size=3) as second:
            assert banned_in(second) == [1]
        write_row_set(file, [1001, 1002])
        with pytest.raises(riffle.DataError, match=r"ban.jsonl has changed since other ranks"):
            riffle.Stream(recipe, 1, rank=2, world_size=3)


def test_a_replica_with_another_ban_is_refused(tmp_path, serve):
    source, servers = write_source(tmp_path / "a", [5]), []
    for id in (1000, 1001):
        write_row_set(tmp_path / f"{id}" / "ban.jsonl", [id])
        servers.append(serve(write_recipe(tmp_path / f"{id}" / "mix.yaml", {"sources": [source], "ban": "ban.jsonl"})))
    with pytest.raises(riffle.CheckpointError, match=r"replica .* differs .* `ban` and `seen`"):
        riffle.Stream("mix", 4, server=",".join(server.address for server in servers))


def test_a_checkpoint_under_a_ban_names_order_version_2_and_resumes_without_it(folder):
    checkpoint = checkpoint_after(folder / "served" / "rows-ban.yaml", 2)
    assert decode(checkpoint).order_version == 2
    plain = folder / "served" / "rows.yaml"
    assert samples(plain, resume=checkpoint) == samples(plain)[32:]


def test_a_dataset_warns_of_the_fillers_that_it_cannot_mark(folder, caplog):
    with riffle.Dataset(folder / "served" / "rows-ban.yaml") as dataset:
        assert sum(sample["id"] == 0 for sample in dataset) == len(BANNED)
    assert "batch.valid" in caplog.text


@pytest.mark.parametrize("keys", [{}, {"where": [["kind", "!=", 2]]}, {"splits": "2,1"}], ids=["all", "where", "range"])
@pytest.mark.parametrize("are_blocks", [False, True])
def test_a_batch_says_where_each_sample_came_from(tmp_path, keys, are_blocks):
    sources = [write_source(tmp_path / "a", [7, 1, 30], are_blocks, **keys), write_source(tmp_path / "b", [3, 9])]
    for options in ({}, {"single_source": True}, {"rank": 1, "world_size": 2, "last": "pad"}):
        with riffle.Stream({"sources": sources}, 7, **options) as stream:
            for batch in itertools.chain(stream, [pickle.loads(pickle.dumps(stream.batch_at(1)))]):
                origins = [(entry(id)["shard"], entry(id)["row"]) for id in batch["id"].tolist()]
                assert list(zip(batch.shard, batch.row_number.tolist(), strict=True)) == origins
                assert batch.arrow.schema.names == list(batch) == ["id", "kind", "input_ids"]


def test_origins_survive_the_merging_of_replicas_and_a_packed_batch_has_none(replicas):
    both = ",".join(server.address for server in replicas)
    with riffle.Stream("rows", 140, server=both) as plain, riffle.Stream("rows-ban", 140, server=both) as banned:
        (first,), (second,) = plain, banned
    origins = [(entry(id)["shard"], entry(id)["row"]) for id in first["id"].tolist()]
    for batch in (first, second):
        assert list(zip(batch.shard, batch.row_number.tolist(), strict=True)) == origins
    with riffle.Stream("concat", 4, server=both) as stream, pytest.raises(riffle.RiffleError, match="riffle explain"):
        _ = stream.batch_at(0).shard


def test_peek_leaves_out_the_fillers_of_banned_rows(tmp_path):
    plain = {"sources": [write_source(tmp_path / "a", [40, 30, 50])]}
    banned = write_recipe(tmp_path / "r.yaml", plain | {"ban": write_row_set(tmp_path / "ban.jsonl", BANNED)})
    kept = [sample["id"] for sample in samples(plain) if sample["id"] not in BANNED]

    assert [row["id"] for row in json_lines("peek", banned, "--all")] == kept
    assert [row["id"] for row in json_lines("peek", banned, "-n", 9)] == kept[:9]
