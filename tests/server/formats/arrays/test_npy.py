import numpy as np
import pytest

from riffle import DataError
from riffle_server.formats.arrays import npy
from riffle_server.formats.arrays.npy import Npy, Npz
from riffle_server.formats.contract import check_format
from tests.support.array_files import batches_of, pieces_of, refusals_of_damaged_copies, table_of, to_numpy


@pytest.fixture
def saved(tmp_path):
    def save(array):
        np.save(tmp_path / "part.npy", array)
        return tmp_path / "part.npy"

    return save


def numbers(*shape, dtype="uint16"):
    return np.random.default_rng(1).integers(0, 100, shape).astype(dtype)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["?", "i1", ">u2", "<f2", ">f8", "M8[ms]", ">M8[D]", "m8[s]"])
def test_arrays_keep_values_shape_and_dtype(saved, dtype, order):
    array = numbers(6, 3, 4, dtype=dtype).copy(order)
    column = to_numpy(table_of(Npy(), saved(array))["array"])
    assert column.dtype == array.dtype.newbyteorder("=")
    np.testing.assert_array_equal(column, array)


@pytest.mark.parametrize("values", [["007", "", "日本😀"], ["a\0b", "c"], [b"\xff\0\x01", b"", b"x"]], ids=repr)
def test_strings_are_what_numpy_gives(saved, values):
    check_format(Npy({"column": "text"}), saved(np.array(values)), [{"text": value} for value in values])


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_the_fields_of_records_are_columns(saved):
    dtype = np.dtype([("id", ">i2"), ("名前", "U3"), ("at", "f4", (2,)), ("in", [("n", "u1")])], align=True)
    path = saved(np.array([(1, "ab", [1, 2], (3,)), (4, "é", [5, 6], (7,))], dtype))
    rows = [{"id": 1, "名前": "ab", "at": [1, 2], "in": {"n": 3}}, {"id": 4, "名前": "é", "at": [5, 6], "in": {"n": 7}}]
    check_format(Npy(), path, rows)
    check_format(Npy({"column": "record"}), path, [{"record": row} for row in rows])


def test_a_large_row_is_a_piece_and_small_rows_share_one(saved):
    assert [piece.rows for piece in pieces_of(Npy(), saved(numbers(3, 10, 12, 64, 64)))] == [1, 1, 1]
    assert [piece.rows for piece in pieces_of(Npy(), saved(numbers(2100, 512)))] == [1024, 1024, 52]


@pytest.mark.parametrize("lane_bytes", [npy.LANE_BYTES, 1 << 20])
def test_fortran_order_is_gathered_piece_by_piece(saved, lane_bytes, monkeypatch):
    monkeypatch.setattr(npy, "LANE_BYTES", lane_bytes)
    array = np.asfortranarray(numbers(140_000, 2, 3, dtype="i8"))
    path = saved(array)
    assert len(pieces_of(Npy(), path)) > 1
    np.testing.assert_array_equal(to_numpy(table_of(Npy(), path)["array"]), array)


def test_an_array_of_no_rows_gives_no_pieces(saved):
    check_format(Npy(), saved(numbers(0, 4)), [])


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def test_objects_are_refused_without_being_loaded(saved, tmp_path):
    with pytest.raises(DataError, match=r"part\.npy holds pickled objects"):
        pieces_of(Npy(), saved(np.array([Trap()])))
    np.savez(tmp_path / "part.npz", x=np.arange(1), meta=np.array([Trap()]))
    with pytest.raises(DataError, match=r"'meta' in .*part\.npz holds pickled objects"):
        pieces_of(Npz(), tmp_path / "part.npz")
    check_format(Npz({"arrays": ["x"]}), tmp_path / "part.npz", [{"x": 0}])


@pytest.mark.parametrize("change", [lambda data: b"", lambda data: data[:-8], lambda data: data * 2])
def test_a_file_that_is_cut_short_or_goes_on_is_refused(saved, change):
    path = saved(np.arange(10))
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(DataError, match=r"part\.npy"):
        pieces_of(Npy(), path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_the_arrays_of_an_archive_are_columns(tmp_path, save):
    columns = {"x": numbers(5, 30, 4), "f": np.asfortranarray(numbers(5, 2, 3)), "é": np.array(list("abcde"))}
    save(tmp_path / "part.npz", **columns, settings={"trap": Trap()}, classes=np.arange(2))
    check_format(Npz(), tmp_path / "part.npz", [{name: it[n] for name, it in columns.items()} for n in range(5)])


@pytest.mark.parametrize(("save", "pieces"), [(np.savez, 3), (np.savez_compressed, 1)])
def test_stored_members_are_entered_anywhere_and_deflated_ones_streamed(tmp_path, save, pieces):
    save(tmp_path / "part.npz", x=np.zeros((3, 17 << 20), "u1"), id=np.arange(3))
    assert len(pieces_of(Npz(), tmp_path / "part.npz")) == pieces
    assert [batch["id"].to_pylist() for batch in batches_of(Npz(), tmp_path / "part.npz")] == [[0], [1], [2]]


def test_a_misspelt_array_is_shown_the_names_in_the_archive(tmp_path):
    np.savez(tmp_path / "a.npz", images=numbers(6, 4), labels=numbers(6))
    with pytest.raises(DataError, match=r"named 'lables'\. It has: images, labels\."):
        pieces_of(Npz({"arrays": ["images", "lables"]}), tmp_path / "a.npz")


def test_an_archive_of_two_splits_names_the_option(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=numbers(60, 4), y_train=numbers(60), x_test=numbers(9, 4), y_test=numbers(9))
    with pytest.raises(DataError, match=r'arrays: \["x_train", "y_train"\]'):
        pieces_of(Npz(), tmp_path / "a.npz")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_damaged_array_gives_an_error_or_valid_rows(saved):
    path = saved(np.array([(n, "text", [n, n]) for n in range(20)], [("id", "i4"), ("t", "U4"), ("at", "f4", (2,))]))
    assert refusals_of_damaged_copies(Npy(), path, 200) > 50


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_archive_gives_an_error_or_valid_rows(tmp_path, save):
    save(tmp_path / "part.npz", x=numbers(5, 3), y=numbers(5))
    assert refusals_of_damaged_copies(Npz(), tmp_path / "part.npz", 150) > 50
