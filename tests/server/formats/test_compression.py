import bz2
import gzip
import lzma
import random

import pytest
import zstandard

from riffle import DataError
from riffle_server.formats import compression
from riffle_server.formats.compression import Content
from riffle_server.formats.text.jsonl import JsonLines
from tests.support.text_shards import json_lines, read_rows, shard_at

DATA = random.Random(0).randbytes(30_000).hex().encode()
compressors = pytest.mark.parametrize(
    "compress", [gzip.compress, zstandard.compress, bz2.compress, lzma.compress], ids=["gzip", "zstd", "bz2", "xz"]
)


def whole(file):
    return Content(file).read(1 << 30)


def with_window(data, window_log):
    parameters = zstandard.ZstdCompressionParameters(window_log=10)
    stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    frame = bytearray(stream.compress(data) + stream.flush())
    frame[5] = (window_log - 10) << 3  # the window descriptor
    assert zstandard.get_frame_parameters(frame).window_size == 1 << min(window_log, 31)
    return bytes(frame)


@compressors
def test_joined_parts_are_all_read(tmp_path, compress):
    file = shard_at(tmp_path / "any", compress(DATA) + compress(b"") + compress(b"two") + compress(DATA)).file
    assert whole(file) == DATA + b"two" + DATA


def test_a_skippable_zstd_frame_may_come_first(tmp_path):
    file = shard_at(tmp_path / "any", b"\x50\x2a\x4d\x18\x02\0\0\0ab" + zstandard.compress(DATA)).file
    assert whole(file) == DATA


@compressors
def test_a_file_cut_anywhere_inside_a_part_is_an_error(tmp_path, compress):
    first = compress(DATA)
    both = first + compress(DATA)
    for size in (
        4 if compress in (gzip.compress, zstandard.compress) else 10,
        len(first) * 6 // 10,
        len(first) - 1,
        len(first) + 1,
        len(first) + 5,
        len(both) - 1,
    ):
        with pytest.raises(DataError, match=r"cut\.bin is a damaged"):
            whole(shard_at(tmp_path / "cut.bin", both[:size]).file)


@compressors
def test_a_damaged_later_part_is_not_taken_for_the_end(tmp_path, compress):
    with pytest.raises(DataError, match="damaged"):
        whole(shard_at(tmp_path / "any", compress(DATA) + b"x" + compress(b"two")[1:]).file)


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_zeros_may_fill_the_last_block(tmp_path, compress):
    assert whole(shard_at(tmp_path / "any", compress(DATA) + bytes(512)).file) == DATA


@compressors
def test_other_bytes_after_the_last_part_are_an_error(tmp_path, compress):
    with pytest.raises(DataError, match="damaged"):
        whole(shard_at(tmp_path / "any", compress(DATA) + b"more rows").file)


def test_a_zstd_window_of_two_gibibytes_is_read_unless_the_option_forbids_it(tmp_path):
    rows = [{"id": n} for n in range(1000)]
    shard = shard_at(tmp_path / "a.jsonl.zst", with_window(json_lines(rows).encode(), 31))
    assert read_rows(JsonLines(), shard) == rows
    with pytest.raises(DataError, match=r"a\.jsonl\.zst needs a zstd window .*`max_window`"):
        JsonLines({"max_window": "128MiB"}).scan(shard)


@compressors
def test_a_bomb_is_refused(tmp_path, monkeypatch, compress):
    monkeypatch.setattr(compression, "MAX_ROW_BYTES", 1 << 20)
    with pytest.raises(DataError, match="expands more than 1,000 times"):
        whole(shard_at(tmp_path / "any", compress(bytes(8 << 20))).file)


@compressors
def test_a_compressed_shard_is_one_piece_of_its_decoded_size_and_comes_bit_by_bit(tmp_path, compress):
    rows = [{"id": n, "text": "x" * 1000} for n in range(3000)]
    shard = shard_at(tmp_path / "any", compress(json_lines(rows).encode()))
    scan = JsonLines().scan(shard)
    assert scan.pieces[:, :2].tolist() == [[3000, len(json_lines(rows))]]
    assert len(list(JsonLines().read(shard, scan, scan.piece(0), ["id"]))) == 3
    assert read_rows(JsonLines(), shard, scan) == rows
