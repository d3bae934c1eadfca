"""Text files that 1.0 misread or refused, as a training loop gets them. Each message's advice is followed."""

import bz2
import gzip
import json
import lzma

import pytest

from riffle import DataError
from riffle_server.formats.registry import BUILT_IN
from tests.support.streamed import advice, recipe_for, streamed

pytestmark = pytest.mark.usefixtures("private_server")

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d7a' * 16}\nsize 123456789\n".encode()
GENRES = ["Action|Comedy|Drama", "Horror|Crime|War", "Music|Sport|News"]
ONE_COLUMN = "\n".join(["genres", *GENRES])
SAID = ['say "hi", twice', 'ends in "x"', "C:\\dir"]
SPARK = 'n,text\n0,"say \\"hi\\", twice"\n1,"ends in \\"x\\""\n2,C:\\dir\n'


def saved(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def refusal(path, **keys):
    with pytest.raises(DataError) as error:
        streamed(path, **keys)
    return str(error.value)


@pytest.mark.parametrize(("ending", "compress"), [("xz", lzma.compress), ("bz2", bz2.compress)])
@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl", '{"text": "é"}'), ("a.json", '[{"text": "é"}]'), ("a.csv", "text\né"), ("a.txt", "é")],
)
def test_xz_and_bzip2_are_read(tmp_path, ending, compress, name, content):
    path = saved(tmp_path / "data" / f"{name}.{ending}", compress(content.encode()))
    assert streamed(path.parent) == ([{"text": "é"}], [])


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_an_assumed_code_page_warns_until_one_is_named(tmp_path, name):
    path = saved(tmp_path / name, "text\nyağmur yağıyor\n".encode("cp1254"))  # noqa: RUF001
    rows, [warning] = streamed(path)
    assert name in warning and "Windows-1252" in warning
    assert streamed(path, format=advice(warning, "encoding")) == (rows, [])
    rows, warnings = streamed(path, format={"encoding": "cp1254"})
    assert (rows[-1], warnings) == ({"text": "yağmur yağıyor"}, [])  # noqa: RUF001


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", "|"), ("a.csv", ";"), ("a.tsv", ", ")])
def test_one_column_whose_cells_hold_another_delimiter_is_a_question(tmp_path, name, delimiter):
    path = saved(tmp_path / name, ONE_COLUMN.replace("|", delimiter))
    error = refusal(path)
    rows = [{"genres": cell.replace("|", delimiter)} for cell in GENRES]
    assert streamed(path, format=advice(error, "delimiter")) == (rows, [])
    assert streamed(path, format=advice(error, "skip_rows")).rows[0] == {
        "Action": "Horror",
        "Comedy": "Crime",
        "Drama": "War",
    }


def test_one_column_whose_cells_hold_commas_warns(tmp_path):
    path = saved(tmp_path / "a.csv", ONE_COLUMN.replace("|", ","))
    [warning] = streamed(path).warnings
    rows = [{"genres": cell.replace("|", ",")} for cell in GENRES]
    assert streamed(path, format=advice(warning, "delimiter")) == (rows, [])


@pytest.mark.parametrize("title", ["Results\n", "sep=;\nResults\n\n"])
def test_a_title_that_is_left_out_warns_until_it_is_stated(tmp_path, title):
    path = saved(tmp_path / "a.csv", f"{title}a;b;c\nx;y;1\n")
    rows, [warning] = streamed(path)
    assert rows == [{"a": "x", "b": "y", "c": 1}]
    assert streamed(path, format=advice(warning, "skip_rows")) == (rows, [])


@pytest.mark.parametrize("delimiter", ",\t")
def test_the_advice_on_backslashed_quotes_reads_them(tmp_path, delimiter):
    path = saved(tmp_path / "a.csv", "\n".join(line.replace(",", delimiter, 1) for line in SPARK.split("\n")))
    rows = [{"n": n, "text": text} for n, text in enumerate(SAID)]
    assert streamed(path, format=advice(refusal(path), "escape")) == (rows, [])


def test_the_advice_on_rows_in_a_field_reads_them(tmp_path):
    path = saved(tmp_path / "a.json", json.dumps({"version": 1, "data": [{"n": 1}, {"n": 2}]}))
    assert streamed(path, format=advice(refusal(path), "field")) == ([{"n": 1}, {"n": 2}], [])


@pytest.mark.parametrize("suffix", sorted({suffixes[0] for _, suffixes in BUILT_IN.values() if suffixes} | {".tar.gz"}))
def test_a_git_lfs_pointer_is_refused_by_name_in_every_format(tmp_path, suffix):
    path = saved(tmp_path / f"a{suffix}", POINTER)
    saved(tmp_path / "a.bin", POINTER) if suffix == ".idx" else None
    keys = {"format": {"dtype": "uint16"}} if suffix == ".bin" else {}
    assert f"a{suffix} is a Git LFS pointer" in refusal(path, on_error="skip", **keys)


@pytest.mark.parametrize("other", [POINTER, bytes(2000)])
def test_a_git_lfs_pointer_is_no_loose_image(tmp_path, other):
    saved(tmp_path / "data" / "0.jpg", POINTER)
    assert "0.jpg is a Git LFS pointer" in refusal(saved(tmp_path / "data" / "1.jpg", other).parent)


def test_a_git_annex_pointer_is_no_row_of_text(tmp_path):
    assert "`git annex get`" in refusal(saved(tmp_path / "a.csv", "/annex/objects/MD5E-s1024--0123456789abcdef.txt\n"))


QUESTIONS = {
    "a missing value": "k,n\na,1\nb,NA\n",
    "decimals": 'k,n\na,"1,5"\n',
    "no header": "a,1\nb,2\n",
    "totals": "k,n\na,1\nTotal,1\n",
    "backslashes": SPARK,
    "quotes as text": 'k,n\n"a" b,1\n',
    "one column": "k\na, b\nc\n",
    "another alphabet": "k,n\nПривет,1\n".encode("cp1251"),  # noqa: RUF001
}
DAMAGE = {
    "a short row": "k,n\na,1\nb\n",
    "an open quote": 'k,n\na,1\n"b',
    "broken UTF-8": "k,n\ncafé,1\n".encode() + b"\xff,2\n",
    "a cut gzip": gzip.compress(b"k,n\na,1\n")[:-9],
}


@pytest.mark.parametrize("kind", [*QUESTIONS, *DAMAGE])
def test_only_damage_is_skipped(tmp_path, kind):
    saved(tmp_path / "data" / "0.csv", "k,n\nz,0\n")
    folder = saved(tmp_path / "data" / "1.csv", (QUESTIONS | DAMAGE)[kind]).parent
    if kind in QUESTIONS:
        assert "1.csv, line" in refusal(folder, on_error="skip")
    else:
        rows, [warning] = streamed(folder, on_error="skip")
        assert rows == [{"k": "z", "n": 0}] and "1.csv" in warning


RELEASED = {
    "skipped for a question": ({"0.csv": "k,n\na,1\nb,2\n", "1.csv": QUESTIONS["a missing value"]}, {}, "nulls"),
    "one column": ({"0.csv": ONE_COLUMN}, {}, "`delimiter: none`"),
    "backslashes as text": ({"0.tsv": 'k\ttext\na\tb\nc\t"say \\"hi\\""\n'}, {}, "`escape: backslash`"),
    "a pointer as tokens": ({"0.bin": POINTER[:-1], "1.bin": POINTER[:-1]}, {"format": {"dtype": "uint8"}}, "Git LFS"),
    "xz skipped": ({"0.jsonl": '{"n": 1}\n{"n": 2}', "1.jsonl": lzma.compress(b'{"n": 3}')}, {}, "xz"),
}


@pytest.mark.parametrize("kind", RELEASED)
def test_a_checkpoint_of_the_release_resumes_with_its_rows_and_warns(tmp_path, release, kind):
    files, keys, said = RELEASED[kind]
    for name, content in files.items():
        folder = saved(tmp_path / "data" / name, content).parent
    first, *rest = release.read(recipe_for(folder, on_error="skip", **keys), batch_size=1)
    rows, warnings = streamed(folder, resume=first["checkpoint"], on_error="skip", **keys)
    assert rows == [{name: values[0] for name, values in batch["columns"].items()} for batch in rest] != []
    assert any(said in warning for warning in warnings), warnings


def test_a_checkpoint_of_the_release_resumes_without_the_xz_files_that_it_passed_over(tmp_path, release):
    saved(tmp_path / "data" / "0.jsonl", '{"n": 1}\n{"n": 2}')
    folder = saved(tmp_path / "data" / "1.jsonl.xz", lzma.compress(b'{"n": 3}')).parent
    first, _ = release.read(recipe_for(folder), batch_size=1)
    assert streamed(folder, resume=first["checkpoint"]).rows == [{"n": 2}]
    assert streamed(folder).rows == [{"n": 1}, {"n": 2}, {"n": 3}]
