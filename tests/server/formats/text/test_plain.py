import gzip

import pytest

from riffle import DataError, RecipeError
from riffle_server.formats.text.plain import Text
from tests.support.text_shards import read_rows, shard_at, use_small_blocks

CLEAN = "\nCafé one\n  two\n\n \n\nthree\n\t\nfour\nfive\n\nsix\n"
EXPECTED = {
    "line": ["Café one", "  two", "three", "four", "five", "six"],
    "paragraph": ["Café one\n  two", "three", "four\nfive", "six"],
    "file": [CLEAN],
}
SAVED = [
    CLEAN,
    "\ufeff" + CLEAN.replace("\n", "\r\n"),
    CLEAN.replace("\n", "\r"),
    CLEAN.encode("utf-16"),
    CLEAN.encode("cp1252"),
    gzip.compress(CLEAN.encode()),
]


@pytest.mark.parametrize("by", EXPECTED)
def test_rows_do_not_depend_on_how_the_file_is_saved_or_cut(tmp_path, monkeypatch, by):
    for block_bytes in (*range(1, 20), 1 << 20):
        use_small_blocks(monkeypatch, block_bytes)
        for content in SAVED:
            rows = read_rows(Text({"by": by}), shard_at(tmp_path / "a.txt", content))
            assert [row["text"] for row in rows] == EXPECTED[by]


@pytest.mark.parametrize("by", EXPECTED)
def test_a_blank_file_has_no_pieces(tmp_path, by):
    assert len(Text({"by": by}).scan(shard_at(tmp_path / "a.txt", " \n")).pieces) == 0


@pytest.mark.parametrize(("text", "encoding"), [("Привет", "cp1251"), ("こんにちは", "shift_jis"), ("你好世界", "gbk")])
def test_another_alphabet_is_not_taken_for_windows_1252(tmp_path, text, encoding):
    shard = shard_at(tmp_path / "a.txt", f"one\n{text}\n".encode(encoding))
    with pytest.raises(DataError, match=r"a\.txt, line 2: .*`encoding`"):
        Text().scan(shard)
    assert read_rows(Text({"encoding": encoding}), shard) == [{"text": "one"}, {"text": text}]


def test_damaged_utf_8_is_not_taken_for_windows_1252(tmp_path):
    with pytest.raises(DataError, match="line 2: byte 0xff"):
        Text().scan(shard_at(tmp_path / "a.txt", "café\n".encode() + b"a\xff\n"))


@pytest.mark.parametrize("head", [b"PK\x03\x04", b"\x04\x22\x4d\x18", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_file_that_is_not_text_is_refused(tmp_path, head):
    with pytest.raises(DataError, match=r"a\.txt is not text"):
        Text().scan(shard_at(tmp_path / "a.txt", head))


@pytest.mark.parametrize("options", [{"by": "word"}, {"by": []}, {"encoding": "hex"}, {"max_window": "3GiB"}])
def test_a_bad_option_is_named(options):
    with pytest.raises(RecipeError, match=f"option `{next(iter(options))}`"):
        Text(options)


def test_a_real_file_gives_what_python_reads(shared_data):
    path = shared_data / "text/tinyshakespeare/input.txt"
    paragraphs = [part.strip("\n") for part in path.read_text().split("\n\n")]
    assert [row["text"] for row in read_rows(Text({"by": "paragraph"}), shard_at(path))] == paragraphs
