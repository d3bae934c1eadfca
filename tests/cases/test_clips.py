"""`clips`, from the files to the batch."""

import json
import logging

import numpy as np
import pyarrow as pa
import pytest

import riffle
from riffle import CheckpointError, DataError, RecipeError
from riffle._wire.columns import as_array, shaped
from riffle_server.blocks.block import Block, Columns
from riffle_server.blocks.spill import spill
from riffle_server.catalog.index import clips as clip_reading
from riffle_server.delivery.gather import gather
from riffle_server.recipe.parse import parse_recipe
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.service.state import Resources
from riffle_server.stages.rows import Rows
from tests.cases.streams import batches, column, in_order, recipe_of, write, write_jsonl, write_parquet
from tests.editing.data import write_seen
from tests.golden.test_digests import TOKENIZER
from tests.promises.checkers import take
from tests.promises.reference_clips import clips_of
from tests.support.commands import json_lines, run_here
from tests.support.servers import write_recipe

EPISODES = [0] * 9 + [1] * 2 + [0] * 14 + [2] * 5


def write_frames(path, row_bytes, episodes=EPISODES):
    """Each frame is filled with its row's number."""
    ids = np.arange(len(episodes))
    np.savez(path, id=ids, episode=episodes, frame=ids.astype(np.uint8).repeat(row_bytes).reshape(len(ids), -1, 4))
    return path


def expected_ids(episodes=EPISODES, **options):
    rows = [(0, number, {"episode": episode}) for number, episode in enumerate(episodes)]
    return [[number for _, number, _ in clip] for clip in clips_of(rows, **options)]


@pytest.fixture
def steps(tmp_path):
    rows = [{"id": n, "episode": episode, "text": "a b " * (n % 3)} for n, episode in enumerate(EPISODES)]
    return write_jsonl(tmp_path / "data" / "steps.jsonl", rows)


@pytest.mark.parametrize(
    ("row_bytes", "options", "keys"),
    [
        (8, {"length": 1}, {}),
        (150_000, {"length": 4, "within": "episode"}, {}),
        (150_000, {"length": 2, "stride": 5}, {"shuffle": {"window": "all"}}),
        (150_000, {"length": 3, "stride": 2, "within": "episode"}, {"partition": {"by": "episode"}}),
        (600_000, {"length": 5, "stride": 3, "within": "episode"}, {}),
    ],
)
def test_a_pass_gives_each_clip_once_however_many_blocks_it_crosses(tmp_path, row_bytes, options, keys):
    found = []
    for batch in batches(recipe_of(write_frames(tmp_path / "a.npz", row_bytes), {"clips": options, **keys}), 1):
        assert batch["frame"].shape == (1, options["length"], row_bytes // 4, 4)
        assert (batch["frame"] == batch["id"][..., None, None]).all()
        assert batch.row_number.tolist() == batch["id"][:, 0].tolist()
        found += batch["id"].tolist()
    assert sorted(found) == expected_ids(**options)


def test_a_huge_piece_is_joined_bit_by_bit(monkeypatch):
    monkeypatch.setattr(clip_reading, "READ_BATCH_BYTES", 1)
    starts, numbers = np.array([*range(20), 40, 43, 60]), np.array([*range(22), *range(40, 46), 60, 61, 62])
    rows = (Rows(None, each, {"id": as_array(each)}) for each in np.array_split(numbers, 11))
    joined = list(clip_reading.join_rows(rows, starts, 3))
    assert len(joined) > 1
    assert [clip for each in joined for clip in each.columns["id"].to_pylist()] == [[n, n + 1, n + 2] for n in starts]


def test_overlapping_clips_share_their_rows_in_memory_and_on_disk(tmp_path):
    catalog, path = Resources(str(tmp_path / "state"), tmp_path / "cache").catalog(), tmp_path / "a.npz"
    recipe = parse_recipe(recipe_of(write_frames(path, 4000, [0] * 250), {"clips": {"length": 100}}), "/", "clips")
    scanned = ScannedRecipe(recipe, "train", catalog.find(recipe, "train"))
    columns = Columns(scanned.columns(single_source=False)[0])
    chunks = list(scanned.read(0, 0, columns.schema, None))
    spilled = spill(catalog.cache, columns, chunks)

    assert scanned.sample_bytes(0) >= 100 * 4000
    for size in (
        scanned.snapshots[0].size,
        sum(each.get_total_buffer_size() for each in chunks),
        catalog.cache.spilled,
    ):
        assert 1 <= size / (250 * 4000) < 1.1
    clips = gather(columns, [Block(columns, chunks), spilled], np.array([0, 1, 1]), np.array([7, 150, 0]))
    assert shaped(clips["frame"])[:, :, -1, -1].tolist() == [[*range(first, first + 100)] for first in (7, 150, 0)]


def test_columns_of_every_kind_gain_an_axis(tmp_path):
    columns = {
        "text": ["a", None, "ccc", ""],
        "flag": [True, False, None, True],
        "state": [[n, -n] for n in (0.5, 1.5, 2.5, 3.5)],
        "ragged": [[1], [], [2, 3], None],
        "meta": [{"n": n, "tags": ["x"] * n} for n in range(4)],
        "nothing": pa.nulls(4),
    }
    recipe = recipe_of(write_parquet(tmp_path / "a.parquet", columns), {"clips": {"length": 2}})
    [batch] = batches(recipe, evaluation=True)
    for name, values in pa.table(columns).to_pydict().items():
        assert batch.arrow[name].to_pylist() == [values[start : start + 2] for start in range(3)]
    assert batch["text"] == [["a", None], [None, "ccc"], ["ccc", ""]]


def test_sources_of_other_types_and_lengths_share_a_column(tmp_path, steps):
    narrow = write_parquet(tmp_path / "b.parquet", {"id": pa.array([7, 8, 9], pa.int8())})
    stored = write_parquet(tmp_path / "c.parquet", {"id": pa.array([[-1, -2]], pa.list_(pa.int64(), 2))})
    sources = [{"path": str(steps), "clips": {"length": 2, "stride": 20}}, {"path": str(narrow)}, {"path": str(stored)}]
    for length, own in {2: [[7, 8], [8, 9]], 3: [[7, 8, 9]]}.items():
        sources[1]["clips"] = {"length": length}
        assert sorted(column("id", {"sources": sources})) == sorted([[0, 1], [20, 21], *own, [-1, -2]])


def test_a_clip_never_crosses_the_end_of_a_shard(steps):
    write_jsonl(steps.with_name("z.jsonl"), [{"id": n, "episode": 2} for n in (30, 31, 32)])
    ids = column("id", recipe_of(steps.parent, {"clips": {"length": 3, "within": "episode"}}), evaluation=True)
    assert ids[-2:] == [[27, 28, 29], [30, 31, 32]]


def test_other_stages_work_on_the_single_rows(tmp_path):
    rows = [{"n": n, "meta": json.dumps({"episode": f"e{n // 3}"})} for n in range(6)]
    source = {
        "clips": {"length": 2, "stride": 2, "within": "episode"},
        "template": {"text": "a {meta.episode}"},
        "tokenize": {"tokenizer": str(write(tmp_path / "tokenizer.json", json.dumps(TOKENIZER)))},
        "columns": [{"id": "n"}, {"episode": "meta.episode"}, "text"],
    }
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    single = in_order(recipe_of(path, source | {"clips": None}))
    found = pa.Table.from_batches([each.arrow for each in batches(recipe_of(path, source), evaluation=True)])
    assert found.column_names == ["id", "episode", "text", "input_ids"]
    assert found.to_pylist() == [{name: [single[n][name], single[n + 1][name]] for name in single[0]} for n in (0, 3)]


def test_a_ban_withholds_every_clip_that_holds_the_row(tmp_path):
    rows = [{"id": n + 1, "state": [n + 1.0, 1.0]} for n in range(8)]
    path = write_jsonl(tmp_path / "data" / "a.jsonl", rows)
    ban = write_jsonl(tmp_path / "ban.jsonl", [{"source": "data", "shard": "a.jsonl", "row": row} for row in (0, 5)])
    [batch] = batches(recipe_of(path.parent, {"clips": {"length": 3}}, ban=str(ban)), evaluation=True)
    assert batch.valid.tolist() == [False, True, True, False, False, False]
    assert batch["id"].tolist() == [[0] * 3, [2, 3, 4], [3, 4, 5], *[[0] * 3] * 3]
    assert np.shape(batch["state"]) == (6, 3, 2)


def test_one_long_series_may_be_split_by_range(steps):
    recipe = recipe_of(steps, {"clips": {"length": 5, "stride": 5}}, splits="60,40")
    assert [clip[0] for clip in column("id", recipe, evaluation=True)] == [0, 5, 10]
    assert [clip[0] for clip in column("id", recipe, split="validation", evaluation=True)] == [18, 23]


def test_rows_of_short_runs_are_counted_in_a_warning(steps, caplog):
    with caplog.at_level(logging.WARNING, "riffle"):
        batches(recipe_of(steps, {"clips": {"length": 6, "within": "episode"}}))
    assert "7 of its rows are in no clip" in caplog.text


def test_the_plan_counts_as_left_out_only_the_rows_of_no_clip(steps, tmp_path):
    recipe = recipe_of(steps, {"clips": {"length": 4, "stride": 3, "within": "episode"}})
    [plan] = json_lines("plan", write_recipe(tmp_path / "clips.yaml", recipe), "--json")
    used = {row for clip in expected_ids(length=4, stride=3, within="episode") for row in clip}
    assert plan["left_out"]["data"]["rows"] == len(EPISODES) - len(used)


def test_explain_finds_every_clip_that_holds_a_row(steps, tmp_path):
    recipe = recipe_of(steps, {"clips": {"length": 4, "stride": 2, "within": "episode"}})
    path, firsts = write_recipe(tmp_path / "clips.yaml", recipe), [clip[0] for clip in column("id", recipe)]
    found = json_lines("explain", path, "--row", "steps.jsonl:14", "--json", "--text")
    assert {each["row"]: each["position"] for each in found} == {row: firsts.index(row) for row in (11, 13)}
    assert all(len(json.loads(each["text"])["text"]) == 4 for each in found)
    assert "it is in no clip" in run_here("explain", path, "--row", "steps.jsonl:9")[1]


def test_seen_clips_sit_out_while_those_that_overlap_them_still_come(tmp_path):
    options = {"length": 4, "within": "episode"}
    recipe = recipe_of(write_frames(tmp_path / "a.npz", 150_000), {"clips": options, "columns": ["id"]})
    with riffle.Stream(recipe, 7) as stream:
        first = next(iter(stream))
    write_seen(write_recipe(tmp_path / "clips.yaml", recipe), first.checkpoint, tmp_path / "seen.jsonl")
    rest = column("id", recipe | {"seen": str(tmp_path / "seen.jsonl")}, evaluation=True)
    assert sorted(first["id"].tolist() + rest) == expected_ids(**options)


def test_a_resume_with_other_clips_is_refused(steps):
    with riffle.Stream(recipe_of(steps, {"clips": {"length": 2, "stride": 4}}), 2) as stream:
        checkpoint = list(take(stream, 1))[-1].checkpoint
    with pytest.raises(CheckpointError):  # there are as many clips, which begin at the same rows
        batches(recipe_of(steps, {"clips": {"length": 1, "stride": 4}}), 2, resume=checkpoint)


@pytest.mark.parametrize(
    ("clips", "settings", "message"),
    [
        ({"length": 0}, {}, "a whole number that is 1 or more"),
        ({"stride": 2}, {}, "`length` is missing"),
        ({"length": 2, "within": "episod"}, {}, "Did you mean 'episode'"),
        ({"length": 15, "within": "episode"}, {}, "the longest run has 14"),
        ({"length": 2, "within": "episode"}, {"splits": {"train": 9, "test": 1}}, "split_by: {column: episode}"),
        ({"length": 2, "within": "episode"}, {"splits": "9,1"}, "split_by: {column: episode}"),
        ({"length": 2}, {"splits": {"train": 9, "test": 1}, "split_by": "content"}, "or `split_by: range`"),
        ({"length": 2}, {"pack": {"length": 8}}, "`pack` has nothing to do"),
        ({"length": 2}, {"buckets": {"by": "id", "budget": 99}}, "`buckets` has nothing to do"),
        ({"length": 2}, {"scan": "lazy"}, "`clips` needs all of source"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(steps, clips, settings, message):
    with pytest.raises(RecipeError, match=message):
        batches(recipe_of(steps, {"clips": clips}, **settings))


def test_a_row_without_an_episode_is_an_error_even_if_damage_is_skipped(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"episode": 1}, {"episode": 1}, {"episode": None}])
    with pytest.raises(DataError, match=r"a\.jsonl: row 2 has a null or NaN in column 'episode'"):
        batches(recipe_of(path, {"clips": {"length": 2, "within": "episode"}}, on_error="skip"))


def test_a_damaged_shard_that_is_skipped_is_still_reported(tmp_path, caplog):
    write_parquet(tmp_path / "a.parquet", {"episode": [1, 1, 1]})
    path = write_parquet(tmp_path / "b.parquet", {"episode": [2, 2, 2]})
    path.write_bytes(b"PAR1" + b"\xff" * 20 + path.read_bytes()[24:])  # its footer is sound
    with caplog.at_level(logging.WARNING, "riffle"):
        found = column("episode", recipe_of(tmp_path, {"clips": {"length": 3, "within": "episode"}}, on_error="skip"))
    assert found == [[1, 1, 1]]
    assert "Left out a damaged shard" in caplog.text and "b.parquet" in caplog.text


def test_loose_files_and_huge_clips_are_refused(tmp_path):
    for number in range(3):
        write(tmp_path / "frames" / f"{number}.png", b"x")
    with pytest.raises(RecipeError, match="loose files are not listed in the order of time"):
        batches(recipe_of(tmp_path / "frames", {"format": "files", "clips": {"length": 2}}))
    np.lib.format.open_memmap(tmp_path / "sparse.npy", "w+", np.uint8, (20, 60_000_000))
    with pytest.raises(RecipeError, match=r"a sample may take 1 ?GiB"):
        batches(recipe_of(tmp_path / "sparse.npy", {"clips": {"length": 20}}))
