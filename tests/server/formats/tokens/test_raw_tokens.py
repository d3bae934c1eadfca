import gzip
import struct

import numpy as np
import pytest

from riffle import DataError, RecipeError
from riffle_server.formats.tokens.raw_tokens import RawTokens
from tests.support.format_reading import read_table
from tests.support.token_files import write_datatrove, write_llm_c, write_olmo, write_raw


def documents_in(path, **options):
    return read_table(RawTokens(options), path)["input_ids"].to_pylist()


@pytest.mark.parametrize(
    ("options", "documents"),
    [
        ({}, [[0, 1, 0, 0, 2]]),
        ({"eos": 0}, [[0], [1, 0], [0], [2]]),
        ({"bos": 0}, [[0, 1], [0], [0, 2]]),
        ({"bos": 2}, [[0, 1, 0, 0], [2]]),
        ({"eos": 7}, [[0, 1, 0, 0, 2]]),
    ],
)
def test_a_token_can_close_or_open_documents(tmp_path, options, documents):
    assert documents_in(write_raw(tmp_path / "a.bin", [[0, 1, 0, 0, 2]]), dtype="uint16", **options) == documents


def test_a_width_that_the_file_does_not_reveal_is_asked_for(tmp_path):
    documents = [range(100)]
    for path in write_raw(tmp_path / "a.bin", documents), write_datatrove(tmp_path / "a.ds", documents, metadata=False):
        with pytest.raises(RecipeError, match=path.name + ".*format: {name: tokens, dtype: uint16}"):
            documents_in(path)


def test_an_empty_file_needs_no_width(tmp_path):
    assert documents_in(write_raw(tmp_path / "a.bin", []), eos=50256) == []


def test_a_size_that_is_no_multiple_of_the_width_is_refused_with_both(tmp_path):
    with pytest.raises(DataError, match=r"a\.bin has 1,002 bytes.* 4 bytes of one uint32"):
        documents_in(write_raw(tmp_path / "a.bin", [range(501)]), dtype="uint32")


@pytest.mark.parametrize("write", [write_llm_c, write_datatrove])
def test_a_width_that_contradicts_the_file_is_refused(tmp_path, write):
    with pytest.raises(RecipeError, match="are uint16, but the recipe has `dtype: uint32`"):
        documents_in(write(tmp_path / "a.ds", [[1, 2]]), dtype="uint32")


@pytest.mark.parametrize(
    "options",
    [{"dtype": "float32"}, {"dtype": [1]}, {"eos": "</s>"}, {"eos": True}, {"bos": -1}, {"eos": 1, "bos": 2}, {"x": 1}],
)
def test_wrong_options_are_refused(options):
    with pytest.raises(RecipeError, match=next(iter(options))):
        RawTokens(options)


def test_an_end_token_too_wide_for_the_file_is_refused(tmp_path):
    with pytest.raises(RecipeError, match="`eos: 70000` cannot occur"):
        documents_in(write_raw(tmp_path / "a.bin", [[70000 % 65536]]), dtype="uint16", eos=70000)


def test_an_llm_c_file_must_hold_the_tokens_that_its_header_counts(tmp_path):
    path = write_llm_c(tmp_path / "a.bin", [[1, 2, 3]])
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(DataError, match="has 1,028 bytes, but its header calls for 1,030"):
        documents_in(path)


def test_an_llm_c_evaluation_file_is_not_taken_for_tokens(tmp_path):
    (tmp_path / "a.bin").write_bytes(struct.pack("<i", 20240522).ljust(2048, b"\0"))
    with pytest.raises(DataError, match="multiple-choice"):
        documents_in(tmp_path / "a.bin", dtype="uint16")


def test_the_header_of_a_true_npy_file_is_not_taken_for_tokens(tmp_path):
    np.save(tmp_path / "flat.npy", np.array([1, 70000], np.uint32))
    assert documents_in(tmp_path / "flat.npy") == [[1, 70000]]

    np.save(tmp_path / "square.npy", np.zeros((2, 2), np.uint16))
    with pytest.raises(DataError, match="format: npy"):
        documents_in(tmp_path / "square.npy", dtype="uint16")


@pytest.mark.parametrize(
    ("lines", "message"),
    [(b"0,1\n2,3\n", "do not follow one another"), (b"0,1\n1,2\n", "holds 3 tokens"), (b"0,\n", "not a gzipped list")],
)
def test_an_olmo_list_must_cover_its_tokens(tmp_path, lines, message):
    path = write_olmo(tmp_path / "a.npy", [[1], [2, 3]])
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(lines))
    with pytest.raises(DataError, match=message):
        documents_in(path, dtype="uint16")


def test_a_loss_file_must_have_a_byte_for_each_token(tmp_path):
    with pytest.raises(DataError, match=r"a\.ds\.loss.* 1 bytes for 2 tokens"):
        documents_in(write_datatrove(tmp_path / "a.ds", [[1, 2]], masks=[[True]]))
