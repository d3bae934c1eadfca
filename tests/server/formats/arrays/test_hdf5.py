import gc
import subprocess
import sys
import zlib

import numpy as np
import pyarrow as pa
import pytest

from riffle import DataError, RecipeError
from riffle_server.formats.arrays import hdf5, hdf5_files
from riffle_server.formats.arrays.hdf5 import Hdf5
from riffle_server.formats.base import VALUES_PER_ROW, VARIES
from riffle_server.formats.contract import check_format
from riffle_server.storage.backends.local import LocalFile
from tests.support.array_files import batches_of, pieces_of, shard_at, table_of, to_numpy

h5py = pytest.importorskip("h5py")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "part.h5"


def write(path, file_options=None, **datasets):
    """A dataset is an array, or the arguments of create_dataset."""
    with h5py.File(path, "w", **(file_options or {})) as file:
        for name, dataset in datasets.items():
            file.create_dataset(name, **(dataset if isinstance(dataset, dict) else {"data": dataset}))
    return path


def numbers(*shape, dtype="uint16"):
    return np.random.default_rng(1).integers(0, 2000, shape).astype(dtype)


def rows_by_h5py(path):
    with h5py.File(path) as file:
        columns = {name: (it.asstr() if h5py.check_string_dtype(it.dtype) else it)[:] for name, it in file.items()}
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


@pytest.fixture
def requests(monkeypatch):
    made, fetch = [], LocalFile._fetch
    monkeypatch.setattr(LocalFile, "_fetch", lambda file, *edges: made.append(edges) or fetch(file, *edges))
    return made


def test_real_files_give_what_h5py_reads(shared_data):
    paths = sorted(shared_data.glob("hdf5/*/*.h5"))
    assert len(paths) == 5
    for path in paths:
        check_format(Hdf5(), path, rows_by_h5py(path))


LAYOUTS = {
    "contiguous": {},
    "chunked": {"chunks": (4, 3, 3)},
    "gzip": {"chunks": (4, 5, 2), "compression": "gzip"},
    "all filters": {"chunks": (3, 3, 7), "compression": "gzip", "shuffle": True, "fletcher32": True},
    "checksum": {"chunks": (3, 3, 3), "fletcher32": True},
    "growing": {"chunks": (16, 8, 8), "maxshape": (None, None, None)},
    "shuffle": {"shuffle": True},
    "lzf": {"compression": "lzf"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("file_options", [{}, {"libver": "latest"}, {"userblock_size": 512}], ids=str)
def test_arrays_keep_values_shape_and_dtype_in_every_layout(path, layout, file_options):
    arrays = {
        dtype: numbers(10, 5, 7, dtype=dtype) for dtype in ("u1", ">u2", "<i4", ">i8", "<f2", ">f2", ">f4", "<f8")
    }
    arrays["bool"] = numbers(10, 5, 7) > 1000
    write(path, file_options, **{name: {"data": array, **LAYOUTS[layout]} for name, array in arrays.items()})
    table = table_of(Hdf5(), path)
    for name, array in arrays.items():
        assert to_numpy(table[name]).dtype == array.dtype.newbyteorder("=")
        np.testing.assert_array_equal(to_numpy(table[name]), array)


def test_random_chunks_give_any_run_of_rows(path):
    random = np.random.default_rng(2)
    arrays = {f"d{n}": numbers(23, *random.integers(1, 6, random.integers(3))) for n in range(12)}
    chunks = {name: tuple(int(random.integers(size)) + 1 for size in array.shape) for name, array in arrays.items()}
    shard = shard_at(write(path, **{name: {"data": arrays[name], "chunks": chunks[name]} for name in arrays}))
    scan = Hdf5().scan(shard)
    for _ in range(20):
        start, stop = sorted(random.choice(24, 2, replace=False).tolist())
        piece = scan.piece(0)._replace(rows=stop - start, start=start, stop=stop)
        table = pa.Table.from_batches(Hdf5().read(shard, scan, piece, list(arrays)))
        assert table.to_pydict() == {name: array[start:stop].tolist() for name, array in arrays.items()}


@pytest.mark.parametrize("layout", ["contiguous", "all filters"])
def test_common_layouts_are_read_in_one_request_and_without_h5py(path, layout, monkeypatch, requests):
    shard = shard_at(write(path, x={"data": numbers(10, 5, 7), **LAYOUTS[layout]}))
    scan = Hdf5().scan(shard)
    if layout != "contiguous":
        list(Hdf5().read(shard, scan, scan.piece(0), ["x"]))  # finds the chunks
    monkeypatch.setattr(hdf5, "with_h5py", None)
    requests.clear()
    (batch,) = Hdf5().read(shard, scan, scan.piece(0), ["x"])
    assert batch["x"].to_pylist() == numbers(10, 5, 7).tolist()
    assert len(requests) == 1


def test_a_contiguous_row_is_a_view_of_what_the_file_gave(path, monkeypatch):
    shard = shard_at(write(path, x=numbers(2, 3, 4)))
    scan, given, read = Hdf5().scan(shard), [], shard.file.read
    monkeypatch.setattr(shard.file, "read", lambda *edges: given.append(read(*edges)) or given[-1])
    (batch,) = Hdf5().read(shard, scan, scan.piece(0), ["x"])
    assert batch["x"].values.values.buffers()[1].address == given[0].address


def test_a_scan_makes_few_requests(path, requests):
    write(path, x=numbers(5, 10, 12, 64, 64), id=np.arange(5), label=np.arange(5))
    assert [piece.rows for piece in pieces_of(Hdf5(), path)] == [1] * 5
    assert len(requests) <= 3


def test_a_piece_never_splits_the_chunks_of_a_large_dataset(path):
    x, y = numbers(14, 300_000), numbers(14, 200_000)
    write(path, x={"data": x, "chunks": (3, 100_000)}, y={"data": y, "chunks": (2, 200_000)})
    assert [piece.rows for piece in pieces_of(Hdf5(), path)] == [6, 6, 2]


def test_labels_in_one_chunk_do_not_force_a_huge_piece(path):
    write(path, x=numbers(6, 400_000), label={"data": np.arange(6), "chunks": (6,), "compression": "gzip"})
    assert [batch["label"].to_pylist() for batch in batches_of(Hdf5(), path)] == [[n] for n in range(6)]


def test_a_huge_chunk_comes_bit_by_bit(path, monkeypatch):
    monkeypatch.setattr(hdf5, "DECODE_BYTES", 50 << 20)
    x = np.broadcast_to(np.arange(7, dtype="u1")[:, None], (7, 12 << 20))
    write(path, x={"data": x, "chunks": (7, 1 << 20)})
    assert len(pieces_of(Hdf5(), path)) == 1
    firsts = [[row.values[0].as_py() for row in batch["x"]] for batch in batches_of(Hdf5(), path)]
    assert firsts == [[0, 1], [2, 3], [4, 5], [6]]


def test_what_was_never_written_is_the_fill_value(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("empty", (9, 4), ">i4", fillvalue=7)
        file.create_dataset("no_chunks", (9, 4), "f4", chunks=(2, 2), fillvalue=0.5)
        file.create_dataset("some", (9, 4), ">i2", chunks=(2, 3), fillvalue=-3, compression="gzip")[3:5, :2] = 1
    check_format(Hdf5(), path, rows_by_h5py(path))


def test_compact_datasets_unfiltered_chunks_and_odd_integers_are_read(path):
    with h5py.File(path, "w") as file:
        settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        settings.set_layout(h5py.h5d.COMPACT)
        h5py.h5d.create(file.id, b"compact", h5py.h5t.STD_I16LE, h5py.h5s.create_simple((4,)), settings)
        twelve_bits = h5py.h5t.STD_I16LE.copy()
        twelve_bits.set_precision(12)
        h5py.h5d.create(file.id, b"odd", twelve_bits, h5py.h5s.create_simple((4,)))
        file["compact"][:] = file["odd"][:] = [-1, 2, -3, 4]
        mixed = file.create_dataset("mixed", (4,), "i1", chunks=(2,), compression="gzip")
        mixed.id.write_direct_chunk((0,), b"\xff\x02", filter_mask=1)
        mixed.id.write_direct_chunk((2,), zlib.compress(b"\xfd\x04"))
    check_format(Hdf5(), path, [dict.fromkeys(["compact", "odd", "mixed"], value) for value in (-1, 2, -3, 4)])


def test_strings_enums_compounds_and_ragged_arrays_are_read(path):
    record = np.dtype([("id", ">i2"), ("at", "f4", (2,)), ("tag", "S3")], align=True)
    with h5py.File(path, "w") as file:
        file["fixed"] = np.array([b"007", "né".encode()])
        file["meta/variable"] = np.array([["", "日本"], ["a", "b"]], h5py.string_dtype())
        file["enum"] = np.array([2, 1], h5py.enum_dtype({"cat": 1, "dog": 2}, "u1"))
        file["record"] = np.array([(1, [1.5, 2], b"ab"), (2, [3, 4], b"")], record)
        file["note"] = np.array([(1, "x"), (2, "yy")], [("n", "i4"), ("text", h5py.string_dtype())])
        file["wave"] = np.array([1 + 2j, 3j])
        file.create_dataset("pair", (2,), np.dtype(("i2", (2,))))[...] = [[1, 2], [3, 4]]
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))[0] = [5, 6, 7]
    columns = {
        "fixed": ["007", "né"],
        "meta/variable": [["", "日本"], ["a", "b"]],
        "enum": [2, 1],
        "record": [{"id": 1, "at": [1.5, 2], "tag": "ab"}, {"id": 2, "at": [3, 4], "tag": ""}],
        "note": [{"n": 1, "text": "x"}, {"n": 2, "text": "yy"}],
        "wave": [{"real": 1, "imag": 2}, {"real": 0, "imag": 3}],
        "pair": [[1, 2], [3, 4]],
        "ragged": [[5, 6, 7], []],
    }
    check_format(Hdf5(), path, [{name: values[row] for name, values in columns.items()} for row in range(2)])
    assert table_of(Hdf5(), path).schema.field("ragged").metadata == {VALUES_PER_ROW: VARIES}


def test_strings_that_are_not_text_name_the_option_that_reads_them(path):
    write(path, blob=np.array([b"\xff\0\xd8", b"ok"]))
    with pytest.raises(DataError, match=r"'blob' of .*part\.h5.*strings: bytes"):
        table_of(Hdf5(), path)
    assert table_of(Hdf5({"strings": "bytes"}), path)["blob"].to_pylist() == [b"\xff\0\xd8", b"ok"]


@pytest.mark.parametrize("rows", [0, 50])
def test_scalars_and_side_tables_are_left_out(path, rows):
    write(path, x=numbers(rows, 12, 64), id=np.arange(rows), version=3, wavelengths=np.arange(12.0))
    table = table_of(Hdf5(), path)
    assert (table.column_names, len(table)) == (["id", "x"], rows)


@pytest.mark.parametrize(
    "shapes",
    [
        {"train/x": (900,), "train/y": (900,), "test/x": (10,), "test/y": (10,)},
        {"x_train": (900, 4), "x_test": (10, 4)},
        {"x": (50, 100), "id": (50,), "label": (49,)},
        {"x": (0, 2), "id": (0,), "names": (100,)},
    ],
    ids=["splits in groups", "splits by name", "a label is missing", "no rows"],
)
def test_an_unclear_choice_of_datasets_names_the_option(path, shapes):
    write(path, **{name: numbers(*shape) for name, shape in shapes.items()})
    with pytest.raises(DataError, match=r"part\.h5 differ in length.*(datasets: \[|groups: .train)"):
        pieces_of(Hdf5(), path)


def test_the_option_names_datasets_or_groups(path):
    write(path, **{"train/x": np.arange(3), "train/y": np.arange(3), "test/x": np.arange(2)})
    assert table_of(Hdf5({"datasets": "/train"}), path).column_names == ["train/x", "train/y"]
    assert table_of(Hdf5({"datasets": ["test/x"]}), path).to_pydict() == {"test/x": [0, 1]}
    with pytest.raises(DataError, match="no array of rows named 'tes'"):
        pieces_of(Hdf5({"datasets": ["tes"]}), path)


@pytest.mark.parametrize("options", [{"datasets": 3}, {"strings": "utf8"}])
def test_a_wrong_option_is_refused(options):
    with pytest.raises(RecipeError, match="of format hdf5"):
        Hdf5(options)


@pytest.mark.parametrize("how", ["link", "storage", "virtual"])
def test_other_files_are_never_read(path, tmp_path, how):
    other = str(write(tmp_path / "other.h5", x=np.arange(3)))
    with h5py.File(path, "w") as file:
        file["own"] = np.arange(3)
        if how == "link":
            file["far"] = h5py.ExternalLink(other, "x")
        elif how == "storage":
            file.create_dataset("far", (3,), "u1", external=[(other, 0, 3)])
        else:
            layout = h5py.VirtualLayout((3,), "i8")
            layout[:] = h5py.VirtualSource(other, "x", (3,))
            file.create_virtual_dataset("far", layout)
        file["alias"] = h5py.SoftLink("/far")
    with pytest.raises(DataError, match=r"'far' in .*part\.h5 is kept in other files"):
        pieces_of(Hdf5(), path)
    assert table_of(Hdf5({"datasets": ["own"]}), path).column_names == ["own"]


@pytest.mark.parametrize("options", [{"fletcher32": True}, {"compression": "gzip"}], ids=str)
def test_a_flipped_bit_in_a_checked_chunk_is_damage(path, options):
    with h5py.File(write(path, x={"data": numbers(10, 50), **options})) as file:
        offset = file["x"].id.get_chunk_info(0).byte_offset
    data = bytearray(path.read_bytes())
    data[offset + 100] ^= 4
    path.write_bytes(data)
    with pytest.raises(DataError, match=r"'x' of .*part\.h5 is damaged"):
        table_of(Hdf5(), path)


@pytest.mark.parametrize("kept", [0, 0.1, 0.6, 0.999])
def test_a_file_cut_short_is_refused_by_the_scan(path, kept):
    data = write(path, x=numbers(100, 50)).read_bytes()
    path.write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(DataError, match=r"part\.h5"):
        pieces_of(Hdf5(), path)


@pytest.mark.parametrize("shape", [(1 << 50,), (1, 1 << 40), (1 << 50, 0)])
def test_a_small_file_that_claims_a_huge_dataset_is_refused(path, shape):
    with pytest.raises(DataError, match="over"):
        pieces_of(Hdf5(), write(path, x={"shape": shape, "dtype": "u1"}))


def test_open_files_stay_bounded(tmp_path):
    before = len(h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE))
    for number in range(2 * hdf5_files.MAX_OPEN_FILES):
        path = write(tmp_path / f"{number}.h5", text=[str(number)])
        assert table_of(Hdf5(), path).to_pydict() == {"text": [str(number)]}
    assert len(h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE)) <= before + hdf5_files.MAX_OPEN_FILES
    assert gc.isenabled()


STORE_WITH_A_THREAD = """
import gc, sys, h5py
from concurrent.futures import ThreadPoolExecutor
from riffle_server.formats.arrays.hdf5 import Hdf5
from riffle_server.storage.backends.local import LocalFile
from tests.support.array_files import table_of

def fetch_on_thread(file, start, stop, fetch=LocalFile._fetch, thread=ThreadPoolExecutor(1)):
    garbage = [h5py.h5s.create_simple((1,))]
    garbage.append(garbage)
    del garbage
    thread.submit(lambda: [[] for _ in range(5000)]).result()  # enough to start a collection there
    return fetch(file, start, stop)

LocalFile.is_local, LocalFile._fetch = False, fetch_on_thread
print(len(table_of(Hdf5(), sys.argv[1])))
"""


def test_a_store_with_its_own_thread_neither_deadlocks_nor_crashes_at_exit(path, pytestconfig):
    write(path, text=["x" * 1000] * 600)
    command = [sys.executable, "-c", STORE_WITH_A_THREAD, str(path)]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=60, check=True)
    assert done.stdout == "600\n"


def test_a_missing_h5py_gives_the_install_command(path, monkeypatch):
    write(path, x=np.arange(3))
    monkeypatch.setitem(sys.modules, "h5py", None)
    hdf5_files.load_h5py.cache_clear()
    with pytest.raises(RecipeError, match=r'pip install "riffle-data\[hdf5\]"'):
        pieces_of(Hdf5(), path)
