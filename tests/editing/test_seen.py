import json
import re
import shlex
import shutil

import click
import numpy as np
import pytest

import riffle
from riffle._wire.checkpoint import decode
from riffle_server.catalog.index.snapshot import BlockReader
from tests.cases.streams import write_jsonl
from tests.editing.data import (
    PER_ROW,
    checkpoint_after,
    entry,
    ids_in,
    samples,
    write_row_set,
    write_seen,
    write_shard,
    write_source,
)
from tests.promises.checkers import take
from tests.support.commands import json_lines, run_here
from tests.support.servers import write_recipe
from tests.support.token_files import write_megatron

ALL = {*range(1000, 1040), *range(2000, 2030), *range(3000, 3050)}


@pytest.fixture
def recipe(tmp_path):
    """recipe(**keys) writes mix.yaml, of one source with the rows of ALL in three blocks."""
    source = write_source(tmp_path / "a", [40, 30, 50], are_blocks=True)

    def write(name="mix", where=None, **keys):
        keys = {"shuffle": {"window": "1100KiB"}} | keys
        return write_recipe(tmp_path / f"{name}.yaml", {"sources": [source | {"where": where}], **keys})

    return write


def ids(*arguments, **options):
    return [each["id"] for each in samples(*arguments, **options)]


def seen_after(recipe, steps, output, **options):
    checkpoint = checkpoint_after(recipe, steps, 10, **options)
    write_seen(recipe, checkpoint, output)
    return checkpoint, {id for _, id in ids_in(output)}


def test_the_epoch_of_an_edit_gives_just_the_rows_that_have_not_come(recipe, tmp_path):
    first, checkpoint = ids(recipe(), 10, 5), checkpoint_after(recipe(), 5, 10)
    write_shard(tmp_path / "a", 3, 25)  # the checkpoint does not know it, so `riffle seen` leaves it alone
    assert write_seen(recipe(), checkpoint, tmp_path / "seen.parquet") == [["a", "0", "50"]]
    assert sorted(id for _, id in ids_in(tmp_path / "seen.parquet")) == sorted(first)

    edited = recipe(where=[["kind", "!=", 1]], seen="seen.parquet", accept_changes=["data"])
    now = {id for id in ALL | {*range(4000, 4025)} if id % 5 != 1}
    rest = ids(edited, 10, resume=checkpoint)
    assert sorted(rest) == sorted(now - set(first)) and ids(edited, 3, world_size=3, resume=checkpoint) == rest
    with riffle.Stream(edited, 10, resume=checkpoint) as stream:
        assert len(stream) == 5 + -(-len(rest) // 10)
        list(stream)
        assert sorted(id for batch in stream for id in batch["id"].tolist()) == sorted(now)
        stream.seek(5)
        assert [id for batch in stream for id in batch["id"].tolist()] == rest


def test_a_new_run_under_seen_has_a_short_first_epoch_that_seeking_knows(recipe, tmp_path):
    _, seen = seen_after(recipe(), 5, tmp_path / "seen.jsonl")
    with riffle.Stream(recipe(seen="seen.jsonl"), 16) as stream:
        epochs = [list(stream) for _ in range(4)]
        assert [len(each) for each in epochs] == [5, 8, 8, 8]
        assert {id for batch in epochs[0] for id in batch["id"].tolist()} == ALL - seen
        for batch in (epochs[0][4], epochs[1][0], epochs[3][7]):
            assert stream.batch_at(batch.step)["id"].tolist() == batch["id"].tolist()
    for epoch in (0, 3):
        with riffle.Dataset(recipe(seen="seen.jsonl"), epoch=epoch) as dataset:
            assert [row["id"] for row in dataset] == [id for batch in epochs[epoch] for id in batch["id"].tolist()]


@pytest.mark.parametrize("epoch", [None, "each_once"])
def test_plan_counts_the_short_epoch(recipe, tmp_path, epoch):
    file = write_row_set(tmp_path / "seen.jsonl", range(1000, 1030))
    (plan,) = json_lines("plan", recipe(seen=file, epoch=epoch), "--json")
    assert plan["epoch_samples"] == plan["sources"][0]["drawn"] == 90


def test_a_changed_file_is_noticed_and_the_key_can_go_once_its_pass_is_over(recipe, tmp_path):
    file = write_row_set(tmp_path / "seen.jsonl", range(1000, 1030))
    within = checkpoint_after(recipe(seen=file), 2, 10)
    with riffle.Stream(recipe(seen=file), 10) as stream:
        past, then = list(take(stream, 11))[-1].checkpoint, [id for batch in stream for id in batch["id"].tolist()]
    assert decode(within).order_version == 2

    write_jsonl(tmp_path / "seen.jsonl", [entry(1000) | {"rows": 30}])  # the same rows
    assert len(ids(recipe(seen=file), 10, resume=within)) == 70
    write_row_set(tmp_path / "seen.jsonl", range(1000, 1031))
    for keys in ({"seen": file}, {}):
        with pytest.raises(riffle.CheckpointError, match=r"`seen` rows of a .*accept_changes: \[data\]"):
            ids(recipe(**keys), resume=within)
    with riffle.Stream(recipe(), 10, resume=past) as stream:
        assert [id for batch in stream for id in batch["id"].tolist()] == then
        with pytest.raises(riffle.CheckpointError, match="no longer describes"):
            stream.seek(0)


@pytest.mark.parametrize("change", ["where", "shard"])
def test_the_error_for_changed_data_has_commands_that_work_as_pasted(recipe, tmp_path, monkeypatch, change):
    monkeypatch.chdir(tmp_path)
    first, checkpoint = ids(recipe("my mix"), 10, 4), checkpoint_after(recipe("my mix"), 4, 10)
    where = [["kind", "!=", 0]] if change == "where" else None
    gone = {id for id in ALL if id % 5 == 0} if where else set(range(2000, 2030))

    def edit(there, back):
        return where or shutil.move(tmp_path / there / "01.parquet", tmp_path / back / "01.parquet")

    edit("a", ".")
    with pytest.raises(riffle.CheckpointError) as raised:
        ids(recipe("my mix", where), resume=checkpoint)
    command, *lines = re.findall(r"\n  (.*)", str(raised.value))
    with pytest.raises(riffle.CheckpointError, match=r"or set [^\n]*\nNo change is accepted here"):
        run_here(*shlex.split(command)[1:])
    edit(".", "a"), recipe("my mix")
    run_here(*shlex.split(command)[1:])
    edit("a", ".")
    edited = recipe("my mix", where)
    edited.write_text(
        "\n".join([*(f"{k}: {json.dumps(v)}" for k, v in json.loads(edited.read_text()).items()), *lines])
    )
    assert sorted(ids(edited, resume=checkpoint)) == sorted(ALL - gone - set(first))


def test_a_file_from_another_checkpoint_gets_a_warning(recipe, tmp_path, caplog):
    right, _ = seen_after(recipe(), 5, tmp_path / "seen.jsonl")
    earlier, later = (checkpoint_after(recipe(), steps, 10) for steps in (3, 7))
    edited = recipe(seen="seen.jsonl", accept_changes=["data"])
    for checkpoint, effect in ((right, None), (earlier, "sit out too"), (later, "come again")):
        caplog.clear()
        assert len(ids(edited, resume=checkpoint)) == 70
        assert re.findall("between the two (.*?)[.]", caplog.text) == [effect] * bool(effect)


def test_a_shard_or_source_that_is_gone_only_warns_and_is_carried_along(recipe, tmp_path, caplog):
    gone = [entry(9001) | {"rows": 1}, entry(1001, "b") | {"rows": 1}]
    write_jsonl(tmp_path / "seen.jsonl", [entry(1002), *gone])
    assert set(ids(recipe(seen="seen.jsonl"))) == ALL - {1002}
    assert "line 2: source \"a\" has no shard '08.parquet'" in caplog.text and "has no source 'b'" in caplog.text
    seen_after(recipe(seen="seen.jsonl"), 1, tmp_path / "next.jsonl")
    assert len(found := ids_in(tmp_path / "next.jsonl")) == 13 and {("a", 9001), ("b", 1001), ("a", 1002)} < set(found)
    with pytest.raises(riffle.RecipeError, match=r"seen: .*lost.parquet does not exist"):
        ids(recipe(seen="lost.parquet"))


def test_rows_that_have_returned_are_not_carried_along(recipe, tmp_path):
    write_row_set(tmp_path / "seen.jsonl", range(1000, 1030))
    with riffle.Stream(recipe(seen="seen.jsonl"), 10) as stream:
        last = list(take(stream, 10))[-1]
    assert write_seen(recipe(seen="seen.jsonl"), last.checkpoint, tmp_path / "next.jsonl") == [["a", "1", "10"]]
    assert {id for _, id in ids_in(tmp_path / "next.jsonl")} == set(last["id"].tolist())


def test_a_pass_that_has_just_ended_is_still_the_current_one(recipe, tmp_path):
    checkpoint, seen = seen_after(recipe(), 12, tmp_path / "seen.jsonl")
    edited = recipe(seen="seen.jsonl", accept_changes=["data"])
    assert seen == ALL and sorted(ids(edited, resume=checkpoint)) == sorted(ALL)
    write_shard(tmp_path / "a", 3, 5)
    assert sorted(ids(edited, resume=checkpoint)) == list(range(4000, 4005))
    assert len(ids(edited, resume=checkpoint, last="drop")) == 112  # five rows make no step, so the epoch is whole


def test_rows_stay_seen_when_a_new_folder_changes_the_names_of_shards(tmp_path):
    write_shard(tmp_path / "jan", 0, 20)
    shutil.copytree(tmp_path / "jan", tmp_path / "feb")
    old = write_recipe(tmp_path / "old.yaml", {"sources": [{"name": "a", "path": ["jan"]}]})
    checkpoint, seen = seen_after(old, 1, tmp_path / "seen.parquet")
    new = {"sources": [{"name": "a", "path": ["jan", "feb"]}], "seen": "seen.parquet", "accept_changes": ["data"]}
    with riffle.Stream(write_recipe(tmp_path / "new.yaml", new), 100, resume=checkpoint) as stream:
        (batch,) = stream
    from_jan = {id for id, shard in zip(batch["id"].tolist(), batch.shard, strict=True) if shard.startswith("jan")}
    assert len(batch["id"]) == 30 and from_jan == set(range(1000, 1020)) - seen


@pytest.mark.parametrize("pack", [None, {"length": 16}, {"length": 16, "method": "best_fit"}], ids=str)
def test_an_evaluation_holds_no_row_that_training_saw(recipe, tmp_path, pack):
    def documents(found):
        return {token // PER_ROW for each in found for token in each["input_ids"]} - {0}

    trained = documents(samples(recipe(pack=pack), 10, 3))
    seen_after(recipe(pack=pack), 3, tmp_path / "seen.parquet")
    edited = recipe(pack=pack, seen="seen.parquet")
    found = samples(edited, 4, world_size=3, evaluation=True)
    assert documents(found) == ALL - trained
    assert pack or [each["id"] for each in found] == sorted(ALL - trained)
    with riffle.Stream(edited, 7, evaluation=True) as stream:
        assert [len(list(stream)) for _ in range(2)] == [len(stream)] * 2 == [-(-len(found) // 7)] * 2


def test_an_evaluation_leaves_out_a_source_whose_earlier_pass_gave_every_row(tmp_path, caplog):
    sources = [write_source(tmp_path / "a", [100], weight=1), write_source(tmp_path / "b", [20], weight=1)]
    keys = {"sources": sources, "splits": "4,1"}
    old = write_recipe(tmp_path / "old.yaml", keys)
    trained = {(each["source"], each["id"]) for each in samples(old, 10, 5)}
    assert [line[:2] for line in write_seen(old, checkpoint_after(old, 5, 10), tmp_path / "seen.jsonl")] == [
        ["a", "0"],
        ["b", "1"],
    ]
    new = write_recipe(tmp_path / "new.yaml", keys | {"seen": "seen.jsonl"})

    held_out = {"split": "validation", "evaluation": True}
    assert samples(new, **held_out) == samples(old, **held_out) and "past its first pass" not in caplog.text
    everything, found = ({(each["source"], each["id"]) for each in samples(at, evaluation=True)} for at in (old, new))
    assert found == everything - trained and '"b" was past its first pass' in caplog.text
    write_jsonl(tmp_path / "seen.jsonl", [entry(1000) | {"rows": 100}, entry(1000, "b") | {"rows": 20}])
    with pytest.raises(riffle.RecipeError, match="seen every row"):
        samples(new, evaluation=True)


def test_documents_that_were_dropped_as_too_long_are_not_seen(recipe, tmp_path):
    old = recipe(pack={"length": 16, "too_long": "drop"})
    came = {token // PER_ROW for each in samples(old) for token in each["input_ids"]} - {0}
    assert seen_after(old, 100, tmp_path / "seen.jsonl")[1] == came < ALL


def test_explain_and_a_ban_follow_a_short_pass(recipe, tmp_path):
    pack = {"length": 16, "shift": True, "eos": 1}
    checkpoint, seen = seen_after(recipe(pack=pack), 2, tmp_path / "seen.jsonl")
    first = samples(recipe(pack=pack), 10, 2)
    assert seen == {token // PER_ROW for each in first for token in each["input_ids"] + each["labels"]} - {0, -1}
    keys = {"pack": pack, "seen": "seen.jsonl", "accept_changes": ["data"]}
    later = checkpoint_after(recipe(**keys), 1, 10, resume=checkpoint)
    (sample,) = samples(recipe(**keys), 1, 1, resume=later)
    id = max(sample["input_ids"]) // PER_ROW

    def explained(*flags):
        return json_lines("explain", recipe(**keys), "--checkpoint", later, "--json", *flags)

    assert entry(id)["row"] in [line["row"] for line in explained("--positions", 30) if line["pass"] == 0]
    assert 30 in [line["position"] for line in explained("--row", "{shard}:{row}".format(**entry(id)))]
    assert explained("--row", "{shard}:{row}".format(**entry(min(seen)))) == []
    (banned,) = samples(recipe(**keys, ban=write_row_set(tmp_path / "ban.jsonl", [id])), 1, 1, resume=later)
    assert [each for each in banned["input_ids"] if each > 1] == [
        each for each in sample["input_ids"] if 0 < each // PER_ROW != id
    ]


def test_only_open_blocks_are_read_and_long_documents_count_whole(tmp_path, monkeypatch, serve):
    lengths = np.random.default_rng(0).integers(1, 4000, 4200)
    lengths[2000] = 1_500_000  # it is cut over blocks
    write_megatron(tmp_path / "a" / "x", [np.full(length, id) for id, length in enumerate(lengths, 1)])
    keys = {"sources": ["a"], "shuffle": {"window": "5MiB"}, "pack": {"length": 1024}}
    old = write_recipe(tmp_path / "old.yaml", keys)

    def counts(batches):
        return sum(np.bincount(batch["input_ids"].ravel(), minlength=4201) for batch in batches)[1:]

    with riffle.Stream(old, 256) as stream:
        before, checkpoint = counts(take(stream, 26)), stream.checkpoint()
    read, documents = [], BlockReader.documents
    monkeypatch.setattr(BlockReader, "documents", lambda self, block: read.append(block) or documents(self, block))
    assert write_seen(old, checkpoint, tmp_path / "seen.parquet") == [["a", "0", f"{np.count_nonzero(before):,}"]]
    assert 0 < len(read) <= 2

    keys |= {"pack": {"length": 2048}, "seen": str(tmp_path / "seen.parquet"), "accept_changes": ["data"]}
    new = write_recipe(tmp_path / "served" / "new.yaml", keys | {"sources": [str(tmp_path / "a")]})
    both = ",".join(serve(new).address for _ in range(2))
    with riffle.Stream("new", 256, resume=checkpoint, server=both) as stream:
        assert np.array_equal(counts(stream), lengths * (before == 0))
        assert np.array_equal(counts(stream), lengths)


def test_best_fit_never_takes_more_sequences_for_fewer_documents(tmp_path):
    lengths = [48, 46, 43, 34, 23, 22, 14, 13, 12, 10, 9, 6, 3, 2]  # these fill 5 sequences, and take 6 without the 23
    write_jsonl(tmp_path / "a" / "00.jsonl", [{"input_ids": [id] * each} for id, each in enumerate(lengths, 1)])
    file = write_jsonl(tmp_path / "seen.jsonl", [{"source": "a", "shard": "00.jsonl", "row": 4}])
    keys = {"sources": [str(tmp_path / "a")], "pack": {"length": 57, "method": "best_fit", "max_documents": 4}}
    found = samples(keys | {"seen": str(file)})
    assert len(found) == len(samples(keys)) == 5
    counts = np.bincount([token for each in found for token in each["input_ids"]])[1:].tolist()
    assert counts == [0 if at == 4 else each for at, each in enumerate(lengths)]


def test_buckets_go_on_without_repeats(recipe, tmp_path):
    keys = {"buckets": {"by": "input_ids", "budget": 80, "count": 3}}
    first, checkpoint = ids(recipe(**keys), 10, 6), checkpoint_after(recipe(**keys), 6, 10)
    write_seen(recipe(**keys), checkpoint, tmp_path / "seen.jsonl")
    edited = recipe(where=[["id", ">=", 1020]], seen="seen.jsonl", accept_changes=["data"], **keys)
    assert sorted(ids(edited, 10, resume=checkpoint)) == sorted(id for id in ALL - set(first) if id >= 1020)


def test_a_checkpoint_of_the_first_release_can_be_edited(release, recipe, tmp_path):
    program = """
import sys
with riffle.Stream(sys.argv[1], 50) as stream:
    batch = next(iter(stream))
print(batch.checkpoint, *batch["id"])
"""
    checkpoint, *first = release.python(program, str(recipe())).split()
    write_seen(recipe(), checkpoint, tmp_path / "seen.parquet")
    rest = ids(recipe(seen="seen.parquet", accept_changes=["data"]), resume=checkpoint)
    assert sorted([*rest, *map(int, first)]) == sorted(ALL)


def test_a_lazy_run_is_refused_with_the_reason(tmp_path):
    write_jsonl(tmp_path / "a" / "00.jsonl", [{"id": id} for id in range(50)])
    lazy = write_recipe(tmp_path / "mix.yaml", {"sources": ["a"], "scan": "lazy"})
    with pytest.raises(riffle.RecipeError, match="scan: lazy"):
        write_seen(lazy, checkpoint := checkpoint_after(lazy, 1), tmp_path / "seen.jsonl")
    keys = {"sources": [{"path": "a", "where": [["id", ">", 3]]}], "scan": "lazy"}
    with pytest.raises(riffle.CheckpointError, match="accept_changes") as raised:
        ids(write_recipe(lazy, keys), resume=checkpoint)
    assert "riffle seen" not in str(raised.value)
    write_jsonl(tmp_path / "seen.jsonl", [{"source": "a", "shard": "00.jsonl", "row": 4}])
    with pytest.raises(riffle.RecipeError, match=r"`seen` needs all of source .* `scan: full`"):
        ids(write_recipe(lazy, keys | {"seen": "seen.jsonl"}))


@pytest.mark.parametrize(
    ("output", "problem"),
    [("x.csv", "ends in .parquet"), ("no/x.jsonl", "no folder"), ("a/00.parquet", "reads"), ("ban.jsonl", "reads")],
)
def test_an_output_that_cannot_be_meant_is_refused(recipe, tmp_path, output, problem):
    banning = recipe(ban=write_row_set(tmp_path / "ban.jsonl", [1000]))
    with pytest.raises(click.BadParameter, match=problem):
        write_seen(banning, checkpoint_after(banning, 1), tmp_path / output)
