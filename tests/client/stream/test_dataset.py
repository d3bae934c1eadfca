import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import riffle
from tests.support.commands import numbered_source, write_rows
from tests.support.servers import write_recipe
from tests.support.token_files import write_megatron

pytestmark = pytest.mark.usefixtures("private_server")


def mix(folder, **settings):
    return {"mix": "equal", "sources": [numbered_source(folder, "a", 50), numbered_source(folder, "b", 9)], **settings}


def epochs(recipe, count=1, **options):
    with riffle.Stream(recipe, 7, **options) as stream:
        return [[row for batch in stream for row in batch.rows()] for _ in range(count)]


@pytest.mark.parametrize("epoch", [2500, "each_once", "first_exhausted", "all_exhausted"])
def test_each_epoch_is_that_of_a_stream(tmp_path, epoch):
    recipe = mix(tmp_path, epoch=epoch, schedule=[{"at": 30, "weights": {"a": 3, "b": 1}}])
    for number, expected in enumerate(epochs(recipe, 3, seed=4)):
        with riffle.Dataset(recipe, seed=4, epoch=number) as dataset:
            assert len(dataset) == len(expected)
            assert list(dataset) == expected
            assert dataset[::-3] == expected[::-3]


def test_an_evaluation_is_its_split_in_order(tmp_path):
    rows = [{"n": n} for n in range(5)]
    write_rows(tmp_path / "train.jsonl", [{"n": -1}])
    write_rows(tmp_path / "test.jsonl", rows)
    with riffle.Dataset(tmp_path, split="test", evaluation=True) as dataset:
        assert dataset[:] == rows


def test_indexes_work_as_on_a_list(tmp_path):
    [rows] = epochs(mix(tmp_path))
    with riffle.Dataset(mix(tmp_path)) as dataset:
        for index in (0, 58, -1, -59, np.int32(7), np.array(7), slice(5, 9), slice(-3, 900), slice(9, 5)):
            assert dataset[index] == rows[index]
        for indexes in ([7, -1, 7, 0], (3,), np.array([9, 2]), range(4), []):
            assert dataset[indexes] == dataset.__getitems__(indexes) == [rows[index] for index in indexes]
        for index in (59, -60, [0, 59], 1 << 70):
            with pytest.raises(IndexError, match="59 samples"):
                dataset[index]
        for index in ("id", 1.0, None, [True, False], np.array([True]), [[1]]):
            with pytest.raises(TypeError):
                dataset[index]


def test_values_have_the_types_of_a_batch_whatever_is_fetched_with_them(tmp_path):
    columns = {
        "pair": pa.array([[1, 2], None], pa.list_(pa.int16(), 2)),
        "number": pa.array([3, None], pa.int8()),
        "text": ["x", None],
    }
    table = pa.table(columns)
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as file:  # pyarrow 21 cannot read "pair" from Parquet
        file.write_table(table)
    with riffle.Dataset(tmp_path / "a.arrow", evaluation=True) as dataset:
        for sample in (dataset[0], dataset[:][0]):
            assert [type(value) for value in sample.values()] == [np.ndarray, np.int8, str]
            assert (sample["pair"].dtype, sample["pair"].tolist(), sample["number"]) == (np.int16, [1, 2], 3)
        assert dataset[1] == dataset[:][1] == dict.fromkeys(columns)


def test_packed_samples_are_arrays(tmp_path):
    recipe = {"sources": [write_megatron(tmp_path / "t", [[n] * n for n in range(1, 20)])], "pack": {"length": 16}}
    with riffle.Dataset(recipe, epoch=1) as dataset:
        samples = [{name: values.tolist() for name, values in sample.items()} for sample in dataset]

    assert samples == epochs(recipe, 2)[1]


def test_an_epoch_may_be_longer_than_any_list(tmp_path):
    recipe = mix(tmp_path, epoch=10**15)
    with riffle.Dataset(recipe) as dataset, riffle.Stream(recipe, 10) as stream:
        assert len(dataset) == 10**15
        assert dataset[-10:] == stream.batch_at(10**14 - 1).rows()


def test_threads_each_get_their_own_answers(tmp_path):
    with riffle.Dataset(mix(tmp_path)) as dataset, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(dataset.__getitem__, range(59))) == dataset[:]


def test_an_interrupted_fetch_does_not_answer_the_next(tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    with riffle.Dataset(mix(tmp_path), evaluation=True) as dataset:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(dataset._connection, "receive", interrupt)
            dataset[1]
        assert dataset[2] == {"id": "a-2"}


def test_a_copy_outlives_the_original_and_keeps_its_files(tmp_path):
    write_rows(tmp_path / "0.jsonl", [{"n": n} for n in range(20)])
    with riffle.Dataset(tmp_path, epoch=2) as dataset:
        expected, pickled = dataset[:], pickle.dumps(dataset)
    write_rows(tmp_path / "1.jsonl", [{"n": -1}])

    with pytest.raises(riffle.RiffleError, match="closed"):
        dataset[0]
    with pickle.loads(pickled) as copy:
        assert copy[:] == expected


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_torch_loader_with_workers_gives_the_same_samples(tmp_path, start):
    data = pytest.importorskip("torch.utils.data")
    with riffle.Dataset(mix(tmp_path)) as dataset:
        expected = [sample["id"] for sample in dataset]
        loader = data.DataLoader(dataset, 8, num_workers=2 if start == "fork" else 1, multiprocessing_context=start)

        assert [each for batch in loader for each in batch["id"]] == expected
        assert dataset[0]["id"] == expected[0]


def test_it_rides_out_a_restart(tmp_path, serve):
    recipe = write_recipe(tmp_path / "mix.yaml", mix(tmp_path))
    server = serve(recipe)
    with riffle.Dataset("mix", server=server.address, epoch=1) as dataset:
        expected = epochs(recipe, 2)[1]
        assert dataset[3] == expected[3]
        server.kill()
        server.launch()
        assert dataset[:] == expected


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [({"epoch": "endless"}, {}, "needs a length"), ({}, {"epoch": -1}, "epoch is -1"), ({}, {"split": "test"}, "test")],
)
def test_what_has_no_such_epoch_is_refused(tmp_path, settings, options, message):
    with pytest.raises(riffle.RecipeError, match=message):
        riffle.Dataset(mix(tmp_path, **settings), **options)
