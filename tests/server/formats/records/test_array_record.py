import random

import pytest

from riffle import DataError
from riffle_server.formats.contract import check_format
from riffle_server.formats.records.array_record import ArrayRecord
from tests.server.catalog.reading import Machine
from tests.support.format_reading import read_table, shard_at
from tests.support.record_files import example, some_rows, write_array_record

pytest.importorskip("array_record")
RAW = ArrayRecord({"records": "bytes"})


@pytest.mark.parametrize(
    "options", ["group_size:1", "uncompressed,group_size:3", "snappy", "transpose,brotli,group_size:7"]
)
def test_it_keeps_the_contract(tmp_path, options):
    write_array_record(path := tmp_path / "a.array_record", map(example, rows := some_rows()), options)
    check_format(ArrayRecord(), path, rows)


def test_only_the_footer_and_a_piece_are_fetched_even_where_the_footer_is_large(tmp_path):
    generator = random.Random(0)
    records = [generator.randbytes(10) for _ in range(150_000)]
    write_array_record(path := tmp_path / "a.array_record", records, "group_size:1,uncompressed")
    scan = RAW.scan(shard := shard_at(RAW, path))
    assert 1 << 20 < sum(stop - start for start, stop in shard.file.ranges) < shard.file.size / 3
    shard.file.ranges.clear()
    first, piece = scan.piece(0).rows, scan.piece(1)
    found = [record for batch in RAW.read(shard, scan, piece, ["record"]) for record in batch[0].to_pylist()]
    assert (found, shard.file.ranges) == (records[first : first + piece.rows], [(piece.start, piece.stop)])


def test_a_changed_byte_of_a_record_is_found(tmp_path):
    write_array_record(path := tmp_path / "a.array_record", [b"first", b"second"], "uncompressed")
    path.write_bytes(path.read_bytes().replace(b"second", b"secant"))
    with pytest.raises(DataError, match=r"a\.array_record cannot be read as ArrayRecord: .*hash"):
        read_table(RAW, path)


def test_the_shards_of_tfds_are_read_from_s3_and_one_may_be_empty(tmp_path, s3):
    (tmp_path / "d").mkdir()
    for number, ids in enumerate([[1, 2], []]):
        write_array_record(
            tmp_path / f"d/set-train.array_record-{number:05}-of-00002", [example({"id": n}) for n in ids]
        )
    reading = Machine(tmp_path).read(s3.upload(tmp_path / "d"), storage=s3.options)
    assert (reading["id"], reading.notes) == ([1, 2], ())
