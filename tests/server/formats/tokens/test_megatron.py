import struct

import numpy as np
import pytest

from riffle import DataError
from riffle_server.formats.tokens.megatron import Megatron
from riffle_server.order.constants import PIECE_TOKENS
from tests.support.format_reading import read_table, shard_at
from tests.support.token_files import write_megatron, write_sparse_megatron

FORMAT = Megatron()
DOCUMENTS = [[1, 2, 3], [4], [5, 6]]
LENGTHS_AT, POINTERS_AT, TABLE_AT = 34, 34 + 4 * 3, 34 + 12 * 3


@pytest.fixture
def index(tmp_path):
    return write_megatron(tmp_path / "corpus.v1", DOCUMENTS)


def overwrite(path, offset, code, value):
    content = bytearray(path.read_bytes())
    struct.pack_into(code, content, offset, value)
    path.write_bytes(content)


def test_an_index_without_its_tokens_names_the_missing_file(index):
    index.with_suffix(".bin").unlink()
    with pytest.raises(DataError, match=r"corpus\.v1\.bin are missing"):
        read_table(FORMAT, index)


@pytest.mark.parametrize("size", [0, 10, 11, 14])
def test_tokens_of_another_size_than_the_index_says_are_refused_with_both_sizes(index, size):
    index.with_suffix(".bin").write_bytes(bytes(size))
    with pytest.raises(DataError, match=rf"corpus\.v1\.bin has {size} bytes, but its index .* describes 12 "):
        FORMAT.scan(shard_at(FORMAT, index))


@pytest.mark.parametrize(
    ("offset", "code", "value", "message"),
    [
        (0, "B", 0, "does not start as a Megatron index"),
        (9, "<Q", 4, "version is 4"),
        (17, "B", 6, "floating-point"),
        (17, "B", 7, "floating-point"),
        (17, "B", 11, "code 11 is unknown"),
        (18, "<Q", 1 << 62, "has 102 bytes, but its header calls for"),
        (LENGTHS_AT, "<i", -3, "disagree at sequence 0"),
        (POINTERS_AT + 8, "<q", 4, "disagree at sequence 1"),
        (TABLE_AT, "<q", 1, "do not rise from 0"),
        (TABLE_AT + 8, "<q", 3, "do not rise from 0"),
        (TABLE_AT + 24, "<q", 2, "end at 2, not 3"),
    ],
)
def test_an_index_that_contradicts_itself_is_refused_at_the_scan(index, offset, code, value, message):
    overwrite(index, offset, code, value)
    with pytest.raises(DataError, match=f"{index.name}.*{message}"):
        FORMAT.scan(shard_at(FORMAT, index))


def test_each_sequence_is_a_document_if_the_writer_never_ended_one(index):
    overwrite(index, 26, "<Q", 1)
    index.write_bytes(index.read_bytes()[: TABLE_AT + 8])
    assert read_table(FORMAT, index)["input_ids"].to_pylist() == DOCUMENTS


def test_offsets_past_32_bits_read_right(tmp_path):
    lengths = [1 << 20] * 2560 + [5, 3]
    shard = shard_at(FORMAT, write_sparse_megatron(tmp_path / "big", lengths, ending=[7, 8, 9]))
    scan = FORMAT.scan(shard)

    assert shard.companions["bin"].size > 5 << 30
    assert scan.each_piece("tokens").sum() == sum(lengths)
    (batch,) = FORMAT.read(shard, scan, scan.piece(-1), ["input_ids"])
    assert batch["input_ids"].to_pylist() == [[0] * 5, [7, 8, 9]]


def test_a_document_too_long_for_a_row_needs_packing(tmp_path):
    shard = shard_at(FORMAT, write_sparse_megatron(tmp_path / "big", [(1 << 30) + 2], ending=[7]))
    with pytest.raises(DataError, match="Add `pack"):
        FORMAT.scan(shard)

    scan = FORMAT.scan_for_packing(shard)
    assert scan.each_piece("tokens").tolist() == [PIECE_TOKENS] * 1023 + [PIECE_TOKENS + 2]
    (batch,) = FORMAT.read(shard, scan, scan.piece(-1), ["input_ids"])
    assert batch["input_ids"][0][-1].as_py() == 7


@pytest.mark.parametrize(
    ("name", "dtype", "documents", "tokens"),
    [
        ("meg-gpt2-openwebtext_text_document", "uint16", 1000, 1_361_845),
        ("ag_news_prompt_targets_document", "int32", 100, 244),
    ],
)
def test_real_pairs_give_every_token_once(shared_data, name, dtype, documents, tokens):
    index = shared_data / "megatron" / f"{name}.idx"
    column = read_table(FORMAT, index)["input_ids"].combine_chunks()

    assert (len(column), len(column.values)) == (documents, tokens)
    assert np.array_equal(column.values, np.fromfile(index.with_suffix(".bin"), dtype))
    assert np.array_equal(column.value_lengths(), np.fromfile(index, "<i4", documents, offset=LENGTHS_AT))
