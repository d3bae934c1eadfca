"""Each argument, property and method of Stream, against the reference."""

import logging
import pickle
import random
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import riffle
from riffle import CheckpointError, RecipeError, RiffleError, Stream
from tests.promises import reference
from tests.promises.checkers import merged, received, record, take
from tests.promises.corpus import write_source
from tests.support.servers import write_recipe
from tests.support.token_files import write_megatron

pytestmark = pytest.mark.usefixtures("private_server")

MIX = reference.Mix([reference.Source("a", [30]), reference.Source("b", [13])], 5)
ORDER = reference.first_samples(MIX, 500)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return {"seed": 5, "sources": [write_source(folder / "a", [10, 20])[0], write_source(folder / "b", [13])[0]]}


def samples(batches):
    return [sample[1:] for sample in record(batches).samples]


def test_a_recipe_may_be_a_dict_a_file_or_a_path_to_data(recipe, tmp_path):
    path = write_recipe(tmp_path / "mix.yaml", recipe)
    for given in (recipe, path, str(path)):
        with Stream(given, 8, server="local") as stream:
            assert samples(stream) == ORDER[:43]
    with Stream(recipe["sources"][1]["path"], 8) as stream:
        assert sorted(samples(stream)) == [("b", row) for row in range(13)]


def test_a_loop_ends_with_its_epoch_and_the_next_goes_on_where_the_last_stopped(recipe):
    with Stream(recipe, 8) as stream:
        assert (stream.step, stream.epoch, stream.position, len(stream)) == (0, 0, 0, 6)
        assert samples(islice(stream, 2)) == ORDER[:16]
        assert (stream.step, stream.epoch, stream.position, len(stream)) == (2, 0, 16, 6)
        assert samples(stream) == ORDER[16:43]
        assert (stream.step, stream.epoch, stream.position) == (6, 1, 43)
        assert [(batch.step, batch.epoch) for batch in stream] == [(step, 1) for step in range(6, 12)]


def test_an_endless_stream_has_no_length(recipe):
    with Stream(recipe | {"epoch": "endless"}, 8) as stream:
        assert stream and samples(islice(stream, 20)) == ORDER[:160]
        with pytest.raises(TypeError, match="no length"):
            len(stream)


def test_rank_and_world_size_come_from_the_environment_unless_given(recipe, monkeypatch, caplog):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    with caplog.at_level(logging.INFO, "riffle"), Stream(recipe, 4) as stream:
        assert samples(islice(stream, 1)) == ORDER[8:12]
    assert "rank 2 of 3" in caplog.text
    with Stream(recipe, 4, rank=1, world_size=2) as one, Stream(recipe, 4, rank=1, world_size=2) as twin:
        assert samples(islice(one, 2)) == samples(islice(twin, 2)) == ORDER[4:8] + ORDER[12:16]


@pytest.mark.parametrize(
    ("variable", "value", "rank", "warns"),
    [
        ("LOCAL_WORLD_SIZE", "2", 0, True),
        ("SLURM_JOB_NUM_NODES", "2", 0, True),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "2", 0, True),
        ("LOCAL_WORLD_SIZE", "2", 1, False),
        ("LOCAL_WORLD_SIZE", "4", 0, False),
    ],
)
def test_the_first_rank_warns_of_private_servers_on_several_machines(
    recipe, monkeypatch, caplog, variable, value, rank, warns
):
    monkeypatch.delenv("SLURM_JOB_NUM_NODES", raising=False)
    monkeypatch.setenv(variable, value)
    Stream(recipe, 4, rank=rank, world_size=4).close()
    assert ("spans machines" in caplog.text) == ("nothing checks that they see the same files" in caplog.text) == warns


def test_a_stream_s_seed_replaces_the_recipe_s_and_travels_in_the_checkpoint(recipe):
    expected = reference.first_samples(reference.Mix(MIX.sources, -9), 16)
    with Stream(recipe, 8, seed=-9) as stream:
        assert samples(islice(stream, 1)) == expected[:8]
    with Stream(recipe, 8, resume=stream.checkpoint()) as resumed:
        assert samples(islice(resumed, 1)) == expected[8:]
    with pytest.raises(CheckpointError, match="seed -9, not 5"):
        Stream(recipe, 8, seed=5, resume=stream.checkpoint())


def test_splits_share_no_row_and_each_has_its_own_checkpoints(recipe):
    divided = recipe | {"splits": {"train": 2, "validation": 1}}
    with Stream(divided, 8) as train, Stream(divided, 8, split="validation") as validation:
        assert sorted(samples(train) + samples(validation)) == sorted(ORDER[:43])
        with pytest.raises(CheckpointError, match="split='train'"):
            validation.restore(train.checkpoint())


def test_a_job_has_the_name_given_or_one_that_all_ranks_share(recipe):
    with Stream(recipe, 8, job="night-run") as stream:
        assert "'night-run'" in repr(stream)
    with Stream(recipe, 8, rank=0, world_size=2) as one, Stream(recipe, 8, rank=1, world_size=2) as other:
        assert repr(one).split(",")[0] == repr(other).split(",")[0]


@pytest.mark.parametrize(
    ("last", "valid"),
    [("short", [[1], [1], [1], [0]]), ("pad", [[1, 0], [1, 0], [1, 0], [0, 0]]), ("drop", [[1, 1]] * 4)],
)
def test_last_decides_what_becomes_of_the_incomplete_step(recipe, last, valid):
    for rank in range(4):
        with Stream(recipe, 2, rank=rank, world_size=4, last=last) as stream:
            length, batches = len(stream), list(stream)
            assert length == len(batches) == (5 if last == "drop" else 6)
            assert batches[-1].valid.tolist() == valid[rank]
            assert all(filler == (42, *ORDER[42]) for filler in received(batches[-1]).fillers)
            assert stream.position == (40 if last == "drop" else 43)


@pytest.mark.parametrize("epoch", [43, "each_once"])
def test_dropping_a_whole_epoch_is_an_error(recipe, epoch):
    with pytest.raises(RecipeError, match="shorter than one step"):
        Stream(recipe | {"epoch": epoch}, 44, last="drop")


def test_an_evaluation_starts_again_in_every_loop_even_after_a_resume_at_another_batch_size(recipe):
    everything = [("a", row) for row in range(30)] + [("b", row) for row in range(13)]
    with Stream(recipe, 8, evaluation=True) as stream:
        assert samples(islice(stream, 2)) == everything[:16]
        checkpoint = stream.checkpoint()
        assert samples(stream) == samples(stream) == everything
    with Stream(recipe, 5, evaluation=True, resume=checkpoint) as stream:
        assert samples(stream) == everything[16:]
        assert samples(islice(stream, 1)) == everything[:5]
        assert samples(stream) == everything
    with Stream(recipe, 8, evaluation=True, single_source=True) as stream:
        assert [(batch.source[0], len(batch.source)) for batch in stream] == [
            *[("a", 8)] * 3,
            *[("a", 6), ("b", 8), ("b", 5)],
        ]


def test_single_source_steps_have_their_source_s_own_columns_and_batch_size(recipe):
    a, b = recipe["sources"]
    renamed = {"sources": [a, b | {"columns": {"number": "id"}}], "epoch": "endless"}
    with Stream(renamed, {"a": 3, "b": 2}, single_source=True) as stream:
        assert {(*batch, *batch.source) for batch in islice(stream, 30)} == {("id", *"aaa"), ("number", *"bb")}
    with Stream(renamed, 43) as stream:
        assert {(row["id"] is None, row["number"] is None) for row in next(iter(stream)).rows()} == {
            (False, True),
            (True, False),
        }


def test_sources_tell_their_sizes_and_the_shares_that_hold_now(recipe):
    with Stream(recipe | {"schedule": [{"at": 8, "weights": {"a": 1, "b": 3}}]}, 8) as stream:
        assert [each[:3] for each in stream.sources] == [("a", 30, 30 / 43), ("b", 13, 13 / 43)]
        next(iter(stream))
        assert [each.share for each in stream.sources] == [0.25, 0.75]


def test_sources_tell_their_shards_rows_and_tokens(recipe, tmp_path):
    tokens = write_megatron(tmp_path / "t", [[1] * 7, [2] * 9])
    with Stream(recipe, 8) as rows, Stream({"sources": [tokens], "pack": {"length": 4}}, 2) as packed:
        assert [(each.shards, each.rows, each.tokens) for each in rows.sources] == [(2, 30, None), (1, 13, None)]
        assert [(each.size, each.rows, each.tokens) for each in packed.sources] == [(4, 2, 16)]


def test_a_checkpoint_counts_what_the_loop_received_and_restores_by_any_route(recipe):
    with Stream(recipe, 4) as stream, Stream(recipe, 4) as other:
        *_, batch = islice(stream, 3)
        state = stream.state_dict()
        assert state == {"checkpoint": batch.checkpoint} == {"checkpoint": stream.checkpoint()}
        list(stream)
        stream.restore(batch.checkpoint)
        other.load_state_dict(state)
        other.load_state_dict({})
        with pickle.loads(pickle.dumps(stream)) as copy:
            assert samples(copy) == samples(stream) == samples(other) == ORDER[12:43]


def test_a_refused_move_leaves_the_stream_where_it_was(recipe):
    with Stream(recipe, 4) as stream:
        got = samples(islice(stream, 1))
        for move, argument in [
            (stream.restore, stream.checkpoint()[:-1]),
            (stream.load_state_dict, {"step": 1}),
            (stream.seek, -1),
            (stream.seek, 2**61),
            (stream.batch_at, 1.5),
            *((stream.reweight, {"a": weight}) for weight in (0, -1, float("nan"), float("inf"), "many", None)),
            (stream.reweight, {"c": 1}),
            (stream.reweight, {}),
        ]:
            with pytest.raises((CheckpointError, RecipeError)):
                move(argument)
            got += samples(take(stream, 1))
        assert got == ORDER[: len(got)]


def test_a_loop_that_catches_an_error_and_asks_again_gets_the_rest_of_its_epoch(recipe, monkeypatch):
    def fail():
        raise riffle.Unavailable("the storage is away")

    with Stream(recipe, 4) as stream:
        loop = iter(stream)
        with monkeypatch.context() as patch:
            patch.setattr(stream._connection, "receive", fail)
            with pytest.raises(riffle.Unavailable):
                next(loop)
        assert samples(loop) == ORDER[:43]


def test_seek_and_batch_at_equal_walking_in_both_directions(recipe):
    with Stream(recipe | {"epoch": "all_exhausted", "mix": "equal"}, 5, rank=1, world_size=2) as stream:
        walked = record(take(stream, 25)).batches
        for step in random.Random(0).sample(range(24), 6):
            place = stream.checkpoint()
            assert received(stream.batch_at(step)) == walked[step]
            assert stream.checkpoint() == place
            stream.seek(step)
            assert record(take(stream, 2)).batches == walked[step : step + 2]


def test_a_new_global_batch_is_logged_and_earlier_steps_are_refused(recipe, caplog):
    with Stream(recipe, 4) as stream:
        list(islice(stream, 3))
    with Stream(recipe, 6, resume=stream.checkpoint()) as resumed:
        assert "from 4 to 6 samples at step 3" in caplog.text
        assert (resumed.step, len(resumed), samples(resumed)) == (3, 9, ORDER[12:43])
        assert samples([resumed.batch_at(3)]) == ORDER[12:18]
        for move in (resumed.seek, resumed.batch_at):
            with pytest.raises(CheckpointError, match="step 2 lies before a change"):
                move(2)


def test_reweight_acts_on_the_next_batch_of_a_running_loop_and_survives_a_resume(recipe):
    expected = reference.first_samples(reference.Mix(MIX.sources, 5, reweights={12: [1, 4]}), 86)
    got = []
    with Stream(recipe, 4) as stream:
        for batch in stream:
            got += samples([batch])
            if batch.step == 2:
                stream.reweight({"a": np.float32(0.25), "b": 1})
        assert [each.share for each in stream.sources] == pytest.approx([0.2, 0.8])
        with pytest.raises(CheckpointError, match="before a change"):
            stream.seek(2)
    with Stream(recipe, 4, resume=stream.checkpoint()) as resumed:
        assert got + samples(resumed) == expected


def test_workers_take_turns_from_where_the_stream_stands_and_start_anew_in_each_epoch(recipe):
    with Stream(recipe, 5) as stream:
        next(iter(stream))
        workers = [stream.for_worker(index, 3) for index in range(3)]
        first, second = ([record(worker) for worker in workers] for _ in range(2))
        for worker in workers:
            worker.close()
        assert stream.step == 1
    assert [[batch.step for batch in loop.batches] for loop in first] == [[1, 4, 7], [2, 5, 8], [3, 6]]
    assert [loop.batches[0].step for loop in second] == [9, 10, 11]
    assert [sample[1:] for sample in merged(first + second)] == ORDER[5:86]


def test_a_sample_s_seed_follows_its_position_whatever_the_ranks(recipe):
    with Stream(recipe, 8) as one, Stream(recipe, 2, rank=3, world_size=4) as other, Stream(recipe, 8, seed=6) as third:
        seeds = one.batch_at(0).seed.tolist()
        assert seeds[6:] == other.batch_at(0).seed.tolist()
        assert len({*seeds, *third.batch_at(0).seed.tolist()}) == 16


def test_a_closed_stream_keeps_its_checkpoint_and_refuses_the_rest(recipe):
    stream = Stream(recipe, 4)
    batch = next(iter(stream))
    stream.close()
    stream.close()
    assert stream.checkpoint() == batch.checkpoint and samples([batch]) == ORDER[:4]
    for use in (lambda: list(stream), lambda: stream.seek(0), lambda: stream.reweight({"a": 1})):
        with pytest.raises(RiffleError, match="closed"):
            use()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        *(({"batch_size": size}, "batch_size") for size in (0, -1, 2.5, "8", True, {}, 2**30)),
        ({"batch_size": {"a": 1, "b": 1}}, "single_source"),
        ({"rank": 2, "world_size": 2}, "rank"),
        ({"world_size": 2}, "rank"),
        ({"rank": 0, "world_size": 0}, "world_size"),
        ({"last": "wrap"}, "last"),
        ({"last": "drop", "evaluation": True}, "drop"),
        ({"seed": 2**63}, "seed"),
        ({"split": "test"}, "test"),
        ({"job": ""}, "job"),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(recipe, arguments, named):
    with pytest.raises(riffle.RecipeError, match=named):
        Stream(recipe, **{"batch_size": 4} | arguments)


def test_the_example_in_the_manual_resumes_where_it_says(tmp_path, monkeypatch):
    write_recipe(tmp_path / "mix.yaml", {"sources": [write_source(tmp_path / "a", [500])[0]]})
    page = (Path(__file__).parents[3] / "docs" / "checkpoints.md").read_text()
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(page.split("```python")[1].split("```")[0], names)
    assert names["stream"].position == 160
