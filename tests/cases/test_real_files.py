"""Files that other programs wrote give, through a shuffled stream, what their owners' libraries read."""

import math
import re

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import riffle
from tests.cases.streams import batches, in_order, recipe_of, rows
from tests.support.array_files import read_mds_plainly

REFUSED = ("encrypt_columns_and_footer.parquet.encrypted", "datapage_v1-corrupt-checksum.parquet")
BEYOND_DATETIME = "nested_structs.rust.parquet"  # only Arrow can hold its timestamps


def comparable(value):
    """Plain values, in which a NaN equals a NaN."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: comparable(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [comparable(each) for each in value]
    return "NaN" if isinstance(value, float) and math.isnan(value) else value


def check(recipe, expected):
    expected = comparable(expected)
    found = comparable(in_order(recipe))
    assert found == expected, recipe
    shuffled = [row for batch in batches(recipe) for row in zip(*map(comparable, batch.values()), strict=True)]
    assert sorted(map(repr, shuffled)) == sorted(repr(tuple(row.values())) for row in found), recipe


def test_parquet_files_give_what_pyarrow_reads(shared_data):
    paths = [path for path in (shared_data / "parquet-testing").rglob("*") if path.is_file()]
    assert len(paths) > 30
    for path in sorted(paths):
        if path.name in REFUSED:
            with pytest.raises(riffle.DataError, match=re.escape(path.name)):
                rows(recipe_of(path))
        elif (table := pq.read_table(path)).num_rows > 2000 or path.name == BEYOND_DATETIME:
            found = pa.Table.from_batches(batch.arrow for batch in batches(recipe_of(path), evaluation=True))
            assert found.cast(table.schema).equals(table), path.name  # a stream's columns may all hold nulls
        elif table.num_rows:
            check(recipe_of(path), table.to_pylist())
        else:
            with pytest.raises(riffle.DataError, match=f"no rows in {re.escape(path.name)}"):
                rows(recipe_of(path))


def rows_by_h5py(path):
    with h5py.File(path) as file:
        columns = {name: (it.asstr() if h5py.check_string_dtype(it.dtype) else it)[:] for name, it in file.items()}
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def test_hdf5_files_give_what_h5py_reads(shared_data):
    paths = sorted(shared_data.glob("hdf5/*/*.h5"))
    assert len(paths) == 5
    for path in paths:
        check(recipe_of(path), rows_by_h5py(path))
    unlike_labels = sorted(shared_data.glob("hdf5/caffe/sample_data*.h5"))
    check(recipe_of(shared_data / "hdf5/caffe/sample_data*.h5"), [r for p in unlike_labels for r in rows_by_h5py(p)])


def test_tars_give_what_webdataset_reads(shared_data):
    library = pytest.importorskip("webdataset.tariterators")
    paths = sorted(shared_data.glob("webdataset/*"))
    assert len(paths) == 3
    for path in paths:
        with path.open("rb") as stream:
            samples = list(library.group_by_keys(library.tar_file_expander([{"url": "", "stream": stream}])))
        expected = [{name: value for name, value in sample.items() if name != "__url__"} for sample in samples]
        check(recipe_of(path, {"format": {"name": "webdataset", "decode": False}}), expected)


@pytest.mark.parametrize("folder", ["naive", "joining/x", "joining/color"])
def test_mds_folders_give_what_a_plain_reader_gives(shared_data, folder):
    paths = sorted((shared_data / "mds" / folder).rglob("*.mds"))
    check(recipe_of(shared_data / "mds" / folder), [row for path in paths for row in read_mds_plainly(path)])
