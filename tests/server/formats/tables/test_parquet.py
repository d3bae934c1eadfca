import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import riffle
from riffle import AccessDenied, DataError, Unavailable
from riffle_server.formats import BLOCK_BYTES
from riffle_server.formats.base import VALUES_PER_ROW
from riffle_server.formats.contract import check_format
from riffle_server.formats.tables import parquet, parquet_footer
from riffle_server.formats.tables.parquet import Parquet
from riffle_server.storage.files import FileChanged
from tests.support.format_reading import damaged_copies, pieces_of, read_pieces, read_table, shard_at

FORMAT = Parquet()


@pytest.fixture
def write(tmp_path):
    def write(columns, **options):
        path = tmp_path / f"part-{len(list(tmp_path.iterdir()))}.parquet"
        pq.write_table(pa.table(columns), path, **options)
        return path

    return write


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(parquet, "HUGE_PIECE_BYTES", 20_000)
    monkeypatch.setattr(parquet, "READ_BATCH_BYTES", 10_000)


def noise(rows, size):
    rng = np.random.default_rng(0)
    return [rng.bytes(size) for _ in range(rows)]


def nested(array):
    values = pa.array(array.ravel())
    for size in reversed(array.shape[1:]):
        values = pa.ListArray.from_arrays(np.arange(0, len(values) + 1, size, dtype=np.int32), values)
    return values


def test_the_contract_is_kept(write):
    rows = [{"id": n, "text": str(n), "list": [n] * n} for n in range(9)]
    check_format(FORMAT, write(pa.Table.from_pylist(rows), row_group_size=4), rows)


@pytest.mark.parametrize("in_struct", [False, True])
def test_row_groups_with_dictionaries_of_their_own_can_be_joined(tmp_path, in_struct):
    words = [str(n) for n in range(300)]
    groups = [pa.array(words[at : at + 100], pa.dictionary(pa.int8(), pa.string())) for at in (0, 100, 200)]
    tables = [pa.table({"a": pa.StructArray.from_arrays([group], ["b"]) if in_struct else group}) for group in groups]
    with pq.ParquetWriter(tmp_path / "a.parquet", tables[0].schema) as writer:
        for table in tables:
            writer.write_table(table)
    assert read_table(FORMAT, tmp_path / "a.parquet").to_pylist() == pa.concat_tables(tables).to_pylist()


def test_tiny_row_groups_are_joined_and_come_as_one_batch_from_one_request(write):
    path = write({"id": range(2500), "blob": noise(2500, 1000)}, row_group_size=100)
    shard = shard_at(FORMAT, path)

    scan = FORMAT.scan(shard)
    assert len(shard.file.ranges) == 1
    assert [piece.rows for piece in pieces_of(scan)] == [1100, 1100, 300]
    assert BLOCK_BYTES <= scan.piece(0).size < 1.2 * BLOCK_BYTES

    table = read_pieces(FORMAT, shard, scan)
    assert table.equals(pq.read_table(path))
    assert table["blob"].num_chunks == 3
    assert len(shard.file.ranges) == 1 + 3


def test_a_large_row_group_is_not_split_and_a_large_unwanted_column_is_not_fetched(write):
    path = write({"a": range(300), "blob": noise(300, 10_000), "b": range(300)})
    shard = shard_at(FORMAT, path)
    scan = FORMAT.scan(shard)
    shard.file.ranges.clear()

    assert len(scan.pieces) == 1
    assert read_pieces(FORMAT, shard, scan, ["b", "a"]).equals(pq.read_table(path, columns=["b", "a"]))
    assert sum(stop - start for start, stop in shard.file.ranges) < 10_000


def test_a_row_group_of_some_megabytes_is_decoded_in_batches_and_served_as_by_the_release(
    write, release, private_server
):
    texts = [None if n % 11 == 0 else f"{n:05d}" * (n % 600) for n in range(3000)]
    path = write({"id": range(3000), "text": texts, "list": [[n] * (n % 5) for n in range(3000)]}, compression="none")
    table = read_table(FORMAT, path)
    assert table.equals(pq.read_table(path)) and 3 <= table["text"].num_chunks <= 5

    with riffle.Stream(path, 500) as stream:
        batches = [{"id": batch["id"].tolist(), "text": batch["text"], "list": batch["list"]} for batch in stream]
    assert batches == [each["columns"] for each in release.read(path, batch_size=500)]


def test_a_footer_longer_than_the_first_request_is_read(write):
    path = write({f"c{n}": range(10) for n in range(100)}, row_group_size=1)
    assert pq.read_metadata(path).serialized_size > 1 << 16
    assert read_table(FORMAT, path).equals(pq.read_table(path))


def test_a_name_with_a_dot_is_not_taken_for_a_nested_field(write):
    path = write({"a": [{"b": 1, "c": 2}], "a.b": ["x"]})
    assert read_table(FORMAT, path, ["a.b"]).to_pylist() == [{"a.b": "x"}]
    assert read_table(FORMAT, path, ["a"]).to_pylist() == [{"a": {"b": 1, "c": 2}}]


def test_a_file_of_no_rows_has_a_schema_and_no_pieces(write):
    scan = FORMAT.scan(shard_at(FORMAT, write({"a": pa.array([], pa.int8())})))
    assert (scan.schema, len(scan.pieces)) == (pa.schema({"a": pa.int8()}), 0)


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(["x" * 1000, "y" * 1000] * 5000, id="repeated text"),
        pytest.param(["x" * 6000] * 1000, id="repeated text too long for statistics"),
        pytest.param(noise(500, 1000), id="distinct bytes"),
        pytest.param(np.zeros(100_000, np.int64), id="constant numbers"),
        pytest.param(nested(np.zeros((10, 100, 100), np.uint8)), id="nested uint8"),
    ],
)
@pytest.mark.parametrize("recorded", [True, False], ids=["with size statistics", "as older writers"])
def test_the_size_of_a_piece_is_near_what_it_decodes_to(write, monkeypatch, values, recorded):
    if not recorded:
        monkeypatch.setattr(parquet_footer, "_SIZE_STATISTICS", None)
    scan = FORMAT.scan(shard_at(FORMAT, write({"value": values}, compression="zstd")))
    assert 0.6 < scan.piece(0).size / pa.array(values).nbytes < 1.5


def test_the_digest_follows_the_content(write):
    first, copy, other = (FORMAT.scan(shard_at(FORMAT, write({"a": [1, n]}))).digest for n in (2, 2, 3))
    assert first == copy != other


def test_lists_of_numbers_that_seem_regular_are_marked(write):
    columns = {
        "image": nested(np.zeros((4, 2, 3), np.uint8)),
        "ragged": [[1], [1, 2], [1], [1]],
        "differs_by_group": [[1], [1], [1, 2], [1, 2]],
        "missing": [[1], None, [1], [1]],
        "words": [["a"]] * 4,
    }
    schema = FORMAT.scan(shard_at(FORMAT, write(columns, row_group_size=2))).schema
    marks = {field.name: (field.metadata or {}).get(VALUES_PER_ROW) for field in schema}
    assert marks == dict.fromkeys(columns) | {"image": b"6"}


@pytest.mark.parametrize(("shape", "rows"), [((12, 40, 100), [2] * 6), ((3, 200, 100), [1] * 3)])
def test_a_huge_row_group_comes_in_batches(write, small_batches, shape, rows):
    path = write({"image": nested(np.random.default_rng(0).integers(0, 256, shape, np.uint8))})
    table = read_table(FORMAT, path)
    assert [len(chunk) for chunk in table["image"].chunks] == rows
    assert table.equals(pq.read_table(path))


@pytest.mark.parametrize("kind", [Unavailable, AccessDenied, FileChanged])
@pytest.mark.parametrize("rows", [2, 200], ids=["whole", "streamed"])
def test_a_storage_fault_comes_out_as_itself(write, small_batches, kind, rows):
    shard = shard_at(FORMAT, write({"blob": noise(rows, 1000)}))
    scan = FORMAT.scan(shard)
    shard.file.fault = kind("the store said no")
    with pytest.raises(kind) as caught:
        read_pieces(FORMAT, shard, scan)
    assert caught.value is shard.file.fault


@pytest.mark.parametrize("share", [0, 0.6, 0.999])
def test_a_file_cut_short_is_refused_by_name(write, share):
    path = write({"a": range(1000)})
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(DataError, match=path.name):
        FORMAT.scan(shard_at(FORMAT, path))


def test_a_page_with_a_wrong_checksum_is_refused(write):
    path = write({"a": ["some text"]}, write_page_checksum=True, compression="none", write_statistics=False)
    path.write_bytes(path.read_bytes().replace(b"some text", b"same text"))
    with pytest.raises(DataError, match=f"{path.name}.*checksum"):
        read_table(FORMAT, path)


def test_a_chunk_of_another_type_than_its_schema_does_not_end_the_process(write):
    path = write({"a": ["x"]})
    text_chunk, float_chunk = b"\x1c\x15\x0c\x19", b"\x1c\x15\x08\x19"
    assert path.read_bytes().count(text_chunk) == 1
    path.write_bytes(path.read_bytes().replace(text_chunk, float_chunk))
    assert read_table(FORMAT, path).to_pylist() == [{"a": "x"}]  # asking pyarrow for this chunk's statistics aborts


def test_two_columns_of_one_name_are_refused(write):
    with pytest.raises(DataError, match="2 columns named 'a'"):
        read_table(FORMAT, write(pa.table([[1], [2]], names=["a", "a"])))


@pytest.mark.parametrize("plaintext_footer", [False, True])
def test_an_encrypted_file_is_refused(write, plaintext_footer):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, name):
            return key.hex()

    settings = encryption.EncryptionConfiguration("f", column_keys={"c": ["a"]}, plaintext_footer=plaintext_footer)
    factory = encryption.CryptoFactory(lambda _: Keys())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), settings)
    path = write({"a": [1], "b": [2]}, encryption_properties=properties)
    with pytest.raises(DataError, match=f"{path.name} is an encrypted"):
        read_table(FORMAT, path)


def test_a_damaged_file_gives_a_data_error_or_rows(write, tmp_path):
    columns = {"id": range(20), "text": ["a", "bc"] * 10, "list": [[1, 2]] * 20}
    refused = 0
    for number, content in enumerate(damaged_copies(write(columns, row_group_size=10).read_bytes(), 600)):
        path = tmp_path / f"{number}.parquet"
        path.write_bytes(content)
        try:
            read_table(FORMAT, path).validate()
        except DataError as error:
            assert path.name in str(error)
            refused += 1
    assert refused > 200


def test_files_from_other_writers_give_what_pyarrow_reads(shared_data):
    refused = []
    for path in sorted((shared_data / "parquet-testing").rglob("*.parquet*")):
        try:
            table = read_table(FORMAT, path)
        except DataError as error:
            assert path.name in str(error)
            refused.append(path.name)
            continue
        expected = pq.read_table(path)
        assert table.schema.equals(expected.schema), path.name
        assert table.equals(expected) or repr(table.to_pydict()) == repr(expected.to_pydict()), path.name  # NaN
    assert refused == ["encrypt_columns_and_footer.parquet.encrypted", "datapage_v1-corrupt-checksum.parquet"]


def test_reading_imports_neither_pandas_nor_arrow_datasets(write):
    program = (
        "import sys; from riffle_server.formats import Shard\n"
        "from riffle_server.formats.tables import parquet\n"
        "from riffle_server.storage.access import Storage\n"
        "storage, format = Storage(), parquet.Parquet(); shard = Shard(storage.file(storage.stat(sys.argv[1])))\n"
        "scan = format.scan(shard); print(next(format.read(shard, scan, scan.piece(0), ['a'])).num_rows)\n"
        "print({'pandas', 'pyarrow.dataset'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, write({"a": ["x", "y"]})], text=True)
    assert output.split() == ["2", "set()"]
