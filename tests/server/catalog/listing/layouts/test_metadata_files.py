import unicodedata

import pytest

from riffle import DataError, RecipeError
from tests.cases.streams import write
from tests.server.catalog.reading import advice

ROWS = [{"file": "a/é.png", "bytes": b"1", "text": "one"}, {"file": "b/2.png", "bytes": b"2", "text": "two"}]


@pytest.fixture(autouse=True)
def _pictures(tmp_path):
    for row in ROWS:
        write(tmp_path / row["file"], row["bytes"])


def rows_of(machine, **options):
    return sorted(machine.read(format={"name": "files", **options}).rows, key=lambda row: (row["file"], row["text"]))


@pytest.mark.parametrize(
    "tables",
    [
        {"metadata.csv": "file_name,text\na/é.png,one\nb/2.png,two\n"},
        {"metadata.csv": "text;File_Name\r\ntwo;.\\b\\2.png\r\none; a/é.png\r\n".encode("utf-16")},
        {"metadata.csv": unicodedata.normalize("NFD", "image_file_name,text\na/é.png,one\nb/2.png,two\n")},
        {"a/metadata.csv": "file_name,text\né.png,one\n", "b/metadata.jsonl": '{"file_name": "2.png", "text": "two"}'},
        {
            "a/Metadata.CSV": "file_name,text\né.png,one\n",
            "b/metadata.jsonl": '[{"file_name": "2.png", "text": "two"}]',
        },
    ],
    ids=range(5),
)
def test_metadata_gives_its_columns_however_it_was_saved(tmp_path, machine, tables):
    for name, content in tables.items():
        write(tmp_path / name, content)
    assert rows_of(machine) == ROWS


def test_rows_follow_the_metadata_and_a_file_that_it_lacks_gets_a_warning(tmp_path, machine):
    write(tmp_path / "metadata.csv", "file_name,text\nb/2.png,deux\nb/2.png,two\n")
    assert rows_of(machine) == [ROWS[1] | {"text": "deux"}, ROWS[1]]
    [note] = machine.read(format="files").notes
    assert "no metadata file names: a/é.png" in note
    assert [sorted(machine.read(**keys)["label"]) for keys in advice(note)] == [[0, 1]]
    assert machine.read(format={"name": "files", "metadata": True}).notes == ()


def test_an_assumed_encoding_of_the_table_warns_until_one_is_named(tmp_path, machine):
    write(tmp_path / "metadata.csv", "file_name,text\na/é.png,yağmur\nb/2.png,two\n".encode("cp1254"))
    [note] = machine.read(format="files").notes
    assert "metadata.csv: It is not UTF-8" in note
    named = machine.read(format={"name": "files", "metadata": {"encoding": "cp1254"}})
    assert (sorted(named["text"]), named.notes) == (["two", "yağmur"], ())


def test_a_question_about_the_table_is_settled_by_its_options(tmp_path, machine):
    write(tmp_path / "metadata.csv", "file_name,text\na/é.png,1\nb/2.png,NA\n")
    with pytest.raises(DataError, match=r"`format: \{name: files, metadata: \{\.\.\.\}\}`"):
        rows_of(machine)
    assert [row["text"] for row in rows_of(machine, metadata={"nulls": ["NA"]})] == [1, None]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file_name,text\na/é.png,one\nb/3.png,two\n", "row 2 of .*metadata.csv names 'b/3.png'"),
        ("file_name,text\n../outside.png,one\n", "names '../outside.png', which is not among the files"),
        ("file_name,text\n,one\nb/2.png,two\n", "row 1 of"),
        ("file_name,text\n", "metadata.csv has no rows"),
        ("", "metadata.csv has no rows"),
        ("path,text\na/é.png,one\n", "has no column `file_name`"),
        ("file_name,bytes\na/é.png,1\n", "has a column `bytes`"),
        ("file_name,mask_file_name\na/é.png,b/2.png\n", "names several files in a row"),
    ],
)
def test_metadata_that_does_not_fit_the_files_is_refused(tmp_path, machine, table, message):
    write(tmp_path / "metadata.csv", table)
    with pytest.raises((DataError, RecipeError), match=message) as error:
        rows_of(machine)
    *as_table, without = advice(error.value)
    assert sorted(machine.read(**without)["bytes"]) == [b"1", b"2"]
    assert all(machine.read(**keys)["file_name"] == ["a/é.png"] for keys in as_table)


def test_metadata_may_have_columns_named_as_a_file_s_own_facts(tmp_path, machine):
    table = "file_name,size,version,modified\na/é.png,large,2,yes\n"
    write(tmp_path / "metadata.csv", table)
    before = machine.read(format="files")
    assert before.rows == [{"file": "a/é.png", "bytes": b"1", "size": "large", "version": 2, "modified": "yes"}]
    write(tmp_path / "metadata.csv", table + "b/2.png,small,1,no\n")
    assert machine.read(format="files", pin=before.pin).rows == before.rows
