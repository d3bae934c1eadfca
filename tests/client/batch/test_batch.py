import copy
import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import riffle

pytestmark = pytest.mark.usefixtures("private_server")


def batches(folder, table, size):
    pq.write_table(table, folder / "rows.parquet")
    with riffle.Stream({"sources": [folder], "shuffle": False}, size) as stream:
        return list(stream)


def test_numbers_are_arrays_of_their_own_type_and_the_rest_is_lists(tmp_path):
    columns = {
        "small": pa.array([1, 2, 3], pa.uint8()),
        "half": pa.array(np.array([0.5, 1, 2], np.float16)),
        "flag": [True, False, True],
        "text": ["a", None, "ç"],
        "blob": [b"\0", b"", b"x"],
        "ragged": [[1], [2, 3], [4, 5, 6, 7]],
        "object": [{"a": 1}, None, {"a": None}],
    }
    [batch] = batches(tmp_path, pa.table(columns), 3)

    assert list(batch) == list(columns)
    assert [batch[name].dtype for name in ("small", "half", "flag")] == [np.uint8, np.float16, np.bool_]
    assert (batch["small"].tolist(), batch["flag"].tolist()) == ([1, 2, 3], [True, False, True])
    assert all(batch[name] == columns[name] for name in ("text", "blob", "ragged", "object"))
    assert batch.rows() == pa.table(columns).to_pylist() == batch.arrow.to_pylist()
    with pytest.raises(KeyError, match=r"no column 'txt'.*small, half"):
        batch["txt"]


def test_numbers_with_nulls_are_masked_and_never_floats(tmp_path):
    big = 2**62 + 1
    first, second = batches(tmp_path, pa.table({"n": [big, None, 3, 4], "flag": [None, True, False, True]}), 2)

    assert first["n"].dtype == np.int64
    assert (first["n"].tolist(), first["flag"].tolist()) == ([big, None], [None, True])
    assert not np.ma.isMaskedArray(second["n"])


def test_regular_nested_lists_are_one_array(tmp_path):
    values = np.arange(5 * 2 * 3).reshape(5, 2, 3)
    found = batches(tmp_path, pa.table({"x": pa.array(values.tolist(), pa.list_(pa.list_(pa.int16())))}), 2)

    assert [batch["x"].shape for batch in found] == [(2, 2, 3), (2, 2, 3), (1, 2, 3)]
    assert found[0]["x"].dtype == np.int16
    assert (np.concatenate([batch["x"] for batch in found]) == values).all()


@pytest.mark.parametrize("width", [4, 200_000])
def test_a_batch_is_safe_to_keep_write_to_and_pickle(tmp_path, width):
    values = np.arange(40 * width, dtype=np.int32).reshape(40, width)
    found = batches(tmp_path, pa.table({"x": pa.FixedSizeListArray.from_arrays(values.ravel(), width)}), 2)

    found[1]["x"][:] = -1
    values[2:4] = -1
    assert (np.concatenate([batch["x"] for batch in found]) == values).all()
    for batch in found[:3]:
        for twin in (pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch)):
            assert (twin["x"] == batch["x"]).all()
            assert twin["x"].flags.writeable
            assert (twin.step, twin.checkpoint, twin.source) == (batch.step, batch.checkpoint, batch.source)
            assert (twin.seed == batch.seed).all()
    assert len(pickle.dumps(found[5])) < 2 * found[5]["x"].nbytes + 2000


def test_seeds_follow_the_position_whatever_the_batch_size(tmp_path):
    table = pa.table({"n": range(60)})
    seeds = [np.concatenate([batch.seed for batch in batches(tmp_path, table, size)]).tolist() for size in (4, 7)]

    assert seeds[0] == seeds[1]
    assert len(set(seeds[0])) == 60
    assert min(seeds[0]) >= 0
    with riffle.Stream(tmp_path, 60, seed=1) as other:
        assert not set(next(iter(other)).seed.tolist()) & set(seeds[0])


def test_torch_puts_arrays_on_the_device_leaves_lists_and_refuses_nulls(tmp_path):
    torch = pytest.importorskip("torch")
    whole, with_null = batches(tmp_path, pa.table({"n": pa.array([1, 2, 3, None], pa.int16()), "s": [*"abcd"]}), 2)

    tensors = whole.torch()
    assert (tensors["n"].dtype, tensors["n"].tolist(), tensors["s"]) == (torch.int16, [1, 2], ["a", "b"])
    assert whole.torch("meta")["n"].is_meta
    with pytest.raises(riffle.DataError, match=r"column 'n' has nulls.*filled"):
        with_null.torch()


def test_importing_riffle_loads_no_framework_and_no_server():
    code = "import riffle, sys; print({'torch', 's3fs', 'fsspec', 'riffle_server', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
