import gzip

import numpy as np
import pyarrow as pa
import pytest

from riffle import DataError
from riffle_server.formats.archives import mds
from riffle_server.formats.archives.mds import Mds
from riffle_server.formats.base import VALUES_PER_ROW, VARIES
from riffle_server.formats.contract import check_format
from tests.support.array_files import (
    MDS_COMPRESSORS,
    NUMBERS,
    batches_of,
    pieces_of,
    read_mds_plainly,
    refusals_of_damaged_copies,
    table_of,
    write_mds,
)


def every_encoding(n):
    """A row whose columns are named for their encodings."""
    return {
        **dict.fromkeys(NUMBERS, n),
        **dict.fromkeys(["bytes", "jpeg", "png", "pil", "pkl"], b"\x80\0" * n),
        **{
            name: [b"x" * size for size in range(n)]
            for name in ["list[pil]", "list[jpeg]", "list[png]", "jpeg_array", "jpegarray"]
        },
        "int": -n << 40,
        "str": "é" * n,
        "json": f'{{"n": {n}}}',
        "str_int": -n,
        "str_float": [1e-7, float("inf"), float("nan"), -0.5][n],
        "str_decimal": f"{n}.10",
        "ndarray:int16:2,3": np.arange(6, dtype="int16").reshape(2, 3) - n,
        "ndarray:uint8": np.arange(1 + 100 * n).astype("uint8"),
        "ndarray": np.arange((n + 1) * (4 - n) * 2, dtype="float32").reshape(n + 1, 4 - n, 2),
    }


ROWS = [every_encoding(n) for n in range(4)]
ENCODINGS = {name: name for name in ROWS[0]}


def test_real_shards_give_what_a_plain_reader_gives(shared_data):
    paths = sorted(shared_data.glob("mds/*/*/*.mds"))
    assert len(paths) == 4
    for path in paths:
        check_format(Mds(), path, read_mds_plainly(path))


@pytest.mark.parametrize("suffix", MDS_COMPRESSORS)
def test_every_encoding_is_read_under_every_compression(tmp_path, suffix):
    check_format(Mds(), write_mds(tmp_path / f"shard.00000.mds{suffix}", ENCODINGS, ROWS), ROWS)


def test_arrays_keep_their_dtype_and_say_whether_their_shape_varies(tmp_path):
    schema = table_of(Mds(), write_mds(tmp_path / "a.mds", ENCODINGS, ROWS)).schema
    assert schema.field("ndarray:int16:2,3").type == pa.list_(pa.list_(pa.int16(), 3), 2)
    assert schema.field("ndarray").type == pa.list_(pa.list_(pa.list_(pa.float32())))
    assert schema.field("ndarray").metadata == {VALUES_PER_ROW: VARIES}
    path = write_mds(tmp_path / "b.mds", {"ids": "ndarray:int32"}, [{"ids": np.arange(8, dtype="int32")}] * 3)
    assert table_of(Mds(), path).schema.field("ids").metadata == {VALUES_PER_ROW: b"8"}


@pytest.mark.parametrize("other", [np.ones(2, "int32"), np.ones((1, 2), "float32")])
def test_arrays_of_two_dtypes_or_ranks_are_refused(tmp_path, other):
    path = write_mds(tmp_path / "a.mds", {"x": "ndarray"}, [{"x": np.ones(2, "float32")}, {"x": other}])
    with pytest.raises(DataError, match=r"a\.mds.*column 'x', its arrays do not have one"):
        table_of(Mds(), path)


def test_a_number_too_long_for_64_bits_names_the_option_that_keeps_it(tmp_path):
    path = write_mds(tmp_path / "a.mds", {"n": "str_int"}, [{"n": 10**30}])
    with pytest.raises(DataError, match="parse_numbers: false"):
        table_of(Mds(), path)
    check_format(Mds({"parse_numbers": False}), path, [{"n": str(10**30)}])


def test_a_plain_shard_is_cut_into_pieces_and_a_compressed_one_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(mds, "READ_BATCH_BYTES", 1_000_000)
    rows = [{"data": bytes([n]) * size} for n, size in enumerate([400_000, 400_000, 400_000, 2_000_000, 5])]
    for name, piece_rows in {"a.mds": [2, 1, 1, 1], "b.mds.zstd": [5]}.items():
        path = write_mds(tmp_path / name, {"data": "bytes"}, rows)
        assert [piece.rows for piece in pieces_of(Mds(), path)] == piece_rows
        assert [batch.to_pylist() for batch in batches_of(Mds(), path)] == [rows[:2], rows[2:3], rows[3:4], rows[4:]]


def test_a_count_of_samples_that_looks_like_gzip_is_a_count(tmp_path):
    path = write_mds(tmp_path / "a.mds", {"n": "uint8"}, [{"n": b"\x07"}] * 0x8B1F)
    assert path.read_bytes()[:2] == gzip.compress(b"")[:2]
    assert table_of(Mds(), path)["n"].to_pylist() == [7] * 0x8B1F


def test_a_shard_of_no_samples_gives_no_pieces(tmp_path):
    check_format(Mds(), write_mds(tmp_path / "a.mds", ENCODINGS, []), [])


def test_the_compressed_twin_of_an_unpacked_shard_is_no_second_shard():
    assert "/d/shard.00000.mds.zstd" in Mds().companions("/d/shard.00000.mds").values()
    assert not Mds().companions("/d/shard.00000.mds.zstd")


@pytest.mark.parametrize("suffix", MDS_COMPRESSORS)
def test_a_shard_cut_short_is_refused_by_the_scan(tmp_path, suffix):
    data = write_mds(tmp_path / f"a.mds{suffix}", ENCODINGS, ROWS).read_bytes()
    for kept in (0, len(data) * 3 // 5, len(data) - 1):
        (path := tmp_path / f"{kept}.mds{suffix}").write_bytes(data[:kept])
        with pytest.raises(DataError, match=path.name):
            pieces_of(Mds(), path)


@pytest.mark.parametrize("suffix", MDS_COMPRESSORS)
def test_a_damaged_shard_gives_an_error_or_valid_rows(tmp_path, suffix):
    encodings = {name: name for name in ["str", "str_int", "ndarray", "list[png]", "ndarray:int16:2,3"]}
    trials = 30 if suffix else 300
    assert refusals_of_damaged_copies(Mds(), write_mds(tmp_path / f"a.mds{suffix}", encodings, ROWS), trials) > 10
