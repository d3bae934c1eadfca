import unicodedata

import pytest

from riffle import RecipeError


@pytest.mark.parametrize("name", ["manifest.txt", "web.txt", "web"])
@pytest.mark.parametrize(
    "content",
    [
        "# all of it\n\ntest.jsonl\n  sub/é b.jsonl  # the rest\npair\n".encode(),
        'test.jsonl\r\n"sub\\é b.jsonl"\r\npair.bin'.encode("utf-16"),
        "./test.jsonl\rsub/é b.jsonl\rpair.idx\r".encode("cp1252"),
        unicodedata.normalize("NFD", "test.jsonl\nsub/é b.jsonl\npair\n").encode("utf-8-sig"),
        "---\n- test.jsonl\n- 'sub/é b.jsonl'\n- pair\n".encode(),
        '["test.jsonl", "sub/é b.jsonl", "pair"]'.encode(),
    ],
    ids=range(6),
)
def test_a_manifest_means_the_same_however_it_was_saved(data, name, content):
    data.write(["d/test.jsonl", "d/sub/é b.jsonl", "d/pair.idx", "d/pair.bin", "d/unlisted.jsonl"])
    data.write(f"d/{name}", content)
    assert data.names(f"d/{name}") == {"train": "pair.idx test.jsonl é b.jsonl"}


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("a.jsonl\n\nb.jsnol", 3),
        ("a.jsnol", 1),
        ("/moved/x\n/moved/y", 1),
        ("corpus_0O", 1),
        ("x_text_document", 1),
        ("corpus_00\noops", 2),
    ],
)
def test_a_manifest_with_a_wrong_line_is_never_read_as_a_corpus(data, content, line):
    data.write("a.jsonl corpus_00.idx corpus_00.bin")
    data.write("web.txt", content)
    with pytest.raises(RecipeError, match=rf"web.txt line {line}: .* does not exist.*`format: text`"):
        data.listing("web.txt")


@pytest.mark.parametrize(
    "content",
    [
        "",
        "First Citizen:\nSpeak, and/or see a.txt for more.\n",
        "emma\nolivia\n",
        "https://x.test/a\n",
        "- milk\n- eggs\n",
        "x" * 50_000,
    ],
    ids=range(6),
)
def test_a_corpus_is_not_taken_for_a_manifest(data, content):
    data.write("input.txt", content)
    assert data.names("input.txt") == {"train": "input.txt"}


def test_the_format_settles_what_a_text_file_is(data):
    data.write("a.jsonl")
    data.write("web.txt web.csv", "a.jsonl\n")
    assert data.names("web.txt", format="text") == {"train": "web.txt"}
    assert data.names("web.txt", format="jsonl") == {"train": "a.jsonl"}
    assert data.names("web.csv", format="manifest") == {"train": "a.jsonl"}


def test_a_manifest_in_a_folder_of_text_is_not_data(data):
    data.write("a.txt")
    data.write("manifest.txt files.txt", "a.txt\n")
    assert data.names() == {"train": "a.txt"}
