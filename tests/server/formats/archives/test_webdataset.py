import gzip
import random
import tarfile

import pyarrow as pa
import pytest
import zstandard

from riffle import DataError
from riffle_server.formats.archives import webdataset
from riffle_server.formats.archives.webdataset import WebDataset
from riffle_server.formats.contract import check_format
from riffle_server.storage.backends.local import LocalFile
from tests.support.array_files import batches_of, pieces_of, refusals_of_damaged_copies, table_of, write_tar
from tests.support.text_shards import shard_at

MEMBERS = [
    ("a/1.seg.PNG", b"\x89PNG"),
    ("a/1.cls", b"0\n"),
    ("a/1.txt", "né".encode()),
    ("a/2.cls", b"-12"),
    ("a/2.json", b'{"n": 1}'),
    ("a/2.txt", b""),
    ("a/1.note.txt.gz", gzip.compress(b"again")),
]
ROWS = [
    {"__key__": "a/1", "seg.png": b"\x89PNG", "cls": 0, "txt": "né"},
    {"__key__": "a/2", "cls": -12, "json": '{"n": 1}', "txt": ""},
    {"__key__": "a/1", "note.txt.gz": "again"},
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "part.tar"


def rows_by_webdataset(path):
    library = pytest.importorskip("webdataset.tariterators")
    with path.open("rb") as stream:
        samples = list(library.group_by_keys(library.tar_file_expander([{"url": "", "stream": stream}])))
    return [{name: value for name, value in sample.items() if name != "__url__"} for sample in samples]


def test_real_shards_give_what_webdataset_reads(shared_data):
    paths = sorted(shared_data.glob("webdataset/*"))
    assert len(paths) == 3
    decoders = {"cls": int, "txt.gz": lambda value: gzip.decompress(value).decode()}
    for path in paths:
        rows = rows_by_webdataset(path)
        check_format(WebDataset({"decode": False}), path, rows)
        decoded = [{name: decoders[name](it) if name in decoders else it for name, it in row.items()} for row in rows]
        check_format(WebDataset(), path, decoded)


@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz", "zstd"])
def test_adjacent_members_with_one_key_are_a_row(path, compression):
    write_tar(path, MEMBERS, "w" if compression == "zstd" else f"w:{compression}")
    if compression == "zstd":
        path.write_bytes(zstandard.compress(path.read_bytes()))
    check_format(WebDataset({"group": "adjacent"}), path, ROWS)


@pytest.mark.parametrize("dialect", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_and_accented_names_are_kept_in_every_dialect(path, dialect):
    keys = ["./v1.0/" + "é" * 60 + "/" + "n" * 80, "short"]
    write_tar(path, [(f"{key}.bin", b"x") for key in keys], format=dialect, pax_headers={"comment": "all"})
    check_format(WebDataset(), path, [{"__key__": key, "bin": b"x"} for key in keys])


def test_the_times_of_an_incremental_gnu_tar_are_no_part_of_a_name(path):
    data = bytearray(write_tar(path, [("1.bin", b"x")], format=tarfile.GNU_FORMAT).read_bytes())
    data[345:369] = b"14712345670\0" * 2
    path.write_bytes(with_checksums(data))
    check_format(WebDataset(), path, [{"__key__": "1", "bin": b"x"}])


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_members_in_any_order_are_joined_by_key(path, mode):
    members = [(f"{n}.{end}", bytes([n]) * 300_000) for n in range(4) for end in "ab"]
    random.Random(0).shuffle(members)
    keys = dict.fromkeys(name[0] for name, _ in members)
    rows = [{"__key__": key} | dict.fromkeys("ab", bytes([int(key)]) * 300_000) for key in keys]
    check_format(WebDataset({"group": "key"}), write_tar(path, members, mode), rows)


def test_a_key_that_comes_again_with_the_same_columns_is_another_row(path):
    scan = WebDataset().scan(shard_at(write_tar(path, [("0.a", b"x"), ("1.a", b"y"), ("0.a", b"z")])))
    assert (scan.each_piece("rows").tolist(), scan.warnings) == ([3], ())


def test_what_belongs_to_no_sample_is_passed_over(path):
    names = ["__meta__/x.json", "d/1.a", "README", ".hidden.a", "d/._1.b", "d/1.b"]
    write_tar(path, [(name, b"x") for name in names])
    with tarfile.open(path, "a") as archive:
        for kind in (tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE):
            info = tarfile.TarInfo("d/2.a")
            info.type, info.linkname = kind, "d/1.a"
            archive.addfile(info)
    check_format(WebDataset(), path, [{"__key__": "d/1", "a": b"x", "b": b"x"}])


@pytest.mark.parametrize("label", ["cat", "007", ""])
def test_classes_stay_text_unless_all_are_plain_integers(path, label):
    write_tar(path, [("1.cls", b"1"), ("2.cls", label.encode()), ("3.cls", b"3")])
    assert table_of(WebDataset(), path)["cls"].to_pylist() == ["1", label, "3"]


def test_text_that_is_not_utf8_names_the_option_that_reads_it(path):
    write_tar(path, [("1.txt", b"caf\xe9")])
    with pytest.raises(DataError, match=r"1\.txt in .*part\.tar.*decode: false"):
        pieces_of(WebDataset(), path)
    assert table_of(WebDataset({"decode": False}), path).schema.field("txt").type == pa.binary()


def test_a_repeated_column_in_a_sample_is_refused(path):
    with pytest.raises(DataError, match="sample '1' has two values for 'jpg'"):
        pieces_of(WebDataset(), write_tar(path, [("1.jpg", b"a"), ("1.JPG", b"b")]))


def test_a_plain_tar_is_read_by_range_and_a_compressed_one_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(webdataset, "READ_BATCH_BYTES", 700_000)
    members = [(f"{n}.bin", bytes([n]) * 400_000) for n in range(5)]
    rows = [{"__key__": name[0], "bin": data} for name, data in members]
    for mode, piece_rows in {"w": [2, 2, 1], "w:gz": [5]}.items():
        path = write_tar(tmp_path / f"{len(mode)}.tar", members, mode)
        assert [piece.rows for piece in pieces_of(WebDataset(), path)] == piece_rows
        assert [batch.to_pylist() for batch in batches_of(WebDataset(), path)] == [rows[:2], rows[2:4], rows[4:]]


def test_a_remote_tar_takes_few_requests_to_scan_and_one_for_a_piece(path, monkeypatch):
    write_tar(path, [(f"{n}.bin", bytes(10_000)) for n in range(300)])
    requests, fetch = [], LocalFile._fetch
    monkeypatch.setattr(LocalFile, "is_local", False)
    monkeypatch.setattr(LocalFile, "_fetch", lambda file, *edges: requests.append(edges) or fetch(file, *edges))
    assert len(list(batches_of(WebDataset(), path))) == 3
    assert len(requests) == 1 + 3


def test_a_tar_cut_anywhere_before_its_end_mark_is_refused_by_the_scan(path):
    data = write_tar(path, MEMBERS).read_bytes()
    for kept in range(0, -(-len(data.rstrip(b"\0")) // 512) * 512 + 512, 256):
        for name, content in {f"{kept}.tar": data[:kept], f"{kept}.tgz": gzip.compress(data[:kept])}.items():
            path.with_name(name).write_bytes(content)
            with pytest.raises(DataError, match=f"{name}.*cut short"):
                pieces_of(WebDataset(), path.with_name(name))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data * 2,
        lambda data: data[:1024] + bytes(512) + data[1536:],
        lambda data: data.replace(b"a/2", b"a/3"),
    ],
    ids=["joined by cat", "a blank header", "a changed header"],
)
def test_damage_never_gives_a_shorter_pass(path, damage):
    path.write_bytes(damage(write_tar(path, MEMBERS).read_bytes()))
    with pytest.raises(DataError, match=r"part\.tar cannot be read"):
        pieces_of(WebDataset(), path)


def test_a_tar_of_no_members_gives_no_pieces(path):
    check_format(WebDataset(), write_tar(path, []), [])


def with_checksums(data):
    """Makes damaged headers look sound, so that what is behind the checksum is tested too."""
    for start in range(0, len(data) - 511, 512):
        if data[start + 257 : start + 262] == b"ustar":
            data[start + 148 : start + 156] = b" " * 8
            data[start + 148 : start + 155] = b"%06o\0" % sum(data[start : start + 512])
    return bytes(data)


@pytest.mark.parametrize(("mode", "trials"), [("w", 300), ("w:gz", 40), ("w:bz2", 20), ("w:xz", 20)])
def test_a_damaged_tar_gives_an_error_or_valid_rows(path, mode, trials):
    write_tar(path, [("é.bin", b"x"), *MEMBERS], mode)
    assert refusals_of_damaged_copies(WebDataset({"group": "adjacent"}), path, trials, with_checksums) > 10
