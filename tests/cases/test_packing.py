"""Packed batches, against a packer made of lists and loops."""

import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import riffle
from tests.cases.streams import batches, in_order, recipe_of, rows, segments, unpadded, write_jsonl, write_parquet
from tests.support.token_files import write_datatrove, write_megatron, write_raw

PIECE = 1 << 20  # a longer document is cut by range


def numbered_documents(lengths):
    """No token occurs twice."""
    ends = np.cumsum(lengths).tolist()
    return [list(range(10 + end - length, 10 + end)) for length, end in zip(lengths, ends, strict=True)]


def packed_plainly(documents, length, method="concat", too_long="split", shift=False, eos=None, pad=0):
    width = length + shift
    if too_long == "truncate":
        documents = [document[: width - (eos is not None)] for document in documents]
    documents = [[(number, token) for token in [*d, eos] if token is not None] for number, d in enumerate(documents)]

    def cut(tokens):
        return [tokens[at : at + width] for at in range(0, max(len(tokens) - shift, 1), length) if tokens]

    if method == "concat":
        sequences = cut([token for document in documents for token in document])
    else:
        sequences = []
        for span in sorted((span for document in documents for span in cut(document)), key=len, reverse=True):
            fitting = [sequence for sequence in sequences if len(sequence) + len(span) <= width]
            max(fitting, key=len).extend(span) if fitting else sequences.append(span)
    return [as_row(sequence, length, shift, pad) for sequence in sequences]


def as_row(sequence, length, shift, pad):
    row = {"input_ids": [], "position_ids": [], "segment_ids": [], "loss_mask": []}
    segment = position = 0
    for at in range(length):
        real = at < len(sequence)
        if real and (at == 0 or sequence[at][0] != sequence[at - 1][0]):
            segment, position = segment + 1, 0
        row["input_ids"].append(sequence[at][1] if real else pad)
        row["position_ids"].append(position if real else 0)
        row["segment_ids"].append(segment if real else 0)
        row["loss_mask"].append(at + shift < len(sequence))
        position += 1
    if shift:
        row["labels"] = [sequence[at + 1][1] if at + 1 < len(sequence) else -100 for at in range(length)]
    return row


@pytest.mark.parametrize("method", ["concat", "best_fit"])
@pytest.mark.parametrize("too_long", ["split", "truncate"])
@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("eos", [None, 0, 3])
def test_sequences_are_those_of_a_plain_packer(tmp_path, method, too_long, shift, eos):
    lengths = [0, 1, 7, 8, 9, 15, 16, 17, 0, 0, 25, *random.Random(5).choices(range(12), k=40), 0]
    documents = numbered_documents(lengths)
    write_megatron(tmp_path / "a", documents[:20])
    write_megatron(tmp_path / "b", documents[20:])
    pack = {"length": 8, "method": method, "too_long": too_long, "shift": shift, "eos": eos, "pad": 7}

    assert in_order(recipe_of(tmp_path, pack=pack), 5) == packed_plainly(documents, **pack)


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_each_pass_packs_anew_and_gives_every_token_once(tmp_path, method):
    documents = numbered_documents(random.Random(1).choices(range(40), k=300))
    write_megatron(tmp_path / "a", documents)
    firsts = {document[0] for document in documents if document}

    with riffle.Stream(recipe_of(tmp_path, pack={"length": 32, "method": method}), 50) as stream:
        passes = [[row for batch in stream for row in batch.rows()] for _ in range(2)]

    for sequences in passes:
        assert sorted(unpadded(sequences)) == [token for document in documents for token in document]
        for segment in (segment for sequence in sequences for segment in segments(sequence)):
            assert segment == list(range(segment[0], segment[-1] + 1))
            assert firsts.isdisjoint(segment[1:])
    assert sorted(row["input_ids"] for row in passes[0]) != sorted(row["input_ids"] for row in passes[1])


def test_too_long_error_names_the_row(tmp_path):
    path = write_megatron(tmp_path / "a", numbered_documents([3, 7, 8]))
    assert len(rows(recipe_of(path, pack={"length": 8, "too_long": "error"}))) == 3
    with pytest.raises(riffle.DataError, match=r"row 2 of .*a\.idx has 9 tokens"):
        rows(recipe_of(path, pack={"length": 8, "too_long": "error", "eos": 1}))


@pytest.mark.parametrize("kind", ["parquet", "fixed", "jsonl"])
def test_token_lists_pack_as_token_files_do(tmp_path, kind):
    documents = numbered_documents([4] * 6) if kind == "fixed" else [[], *numbered_documents([5, 11, 2]), None, [70000]]
    if kind == "jsonl":
        path = write_jsonl(tmp_path / "a.jsonl", [{"ids": ids, "url": "x"} for ids in documents])
    else:
        ids = pa.array(documents, pa.list_(pa.int32(), 4) if kind == "fixed" else pa.large_list(pa.int64()))
        path = write_parquet(tmp_path / "a.parquet", {"ids": ids, "url": ["x"] * 6}, row_group_size=4)

    for eos in (None, 2):
        found = in_order(recipe_of(path, pack={"length": 6, "column": "ids", "eos": eos}))
        assert found == packed_plainly([ids or [] for ids in documents], 6, eos=eos)


def test_columns_as_long_as_the_tokens_are_packed_with_them(tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl",
        [
            {"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "loss_mask": [0, 256, 1], "gain": [0.5, 1.5, 2.5]},
            {"input_ids": [4], "labels": [-100], "loss_mask": [0], "gain": [3.5], "embedding": [1, 2]},
            {"input_ids": [5, 6], "labels": None},
            {"input_ids": []},
        ],
    )

    [row] = in_order(recipe_of(path, pack={"length": 12, "eos": 9}))
    assert row == {
        "input_ids": [1, 2, 3, 9, 4, 9, 5, 6, 9, 9, 0, 0],
        "position_ids": [0, 1, 2, 3, 0, 1, 0, 1, 2, 0, 0, 0],
        "segment_ids": [1, 1, 1, 1, 2, 2, 3, 3, 3, 4, 0, 0],
        "loss_mask": [False, True, True, True, False, False, True, True, True, True, False, False],
        "labels": [-100, 2, 3, 9, -100, -100, 5, 6, 9, 9, -100, -100],
        "gain": [0.5, 1.5, 2.5, 2.5, 3.5, 3.5, 0, 0, 0, 0, 0, 0],
    }
    [shifted] = in_order(recipe_of(path, pack={"length": 11, "eos": 9, "shift": True}))
    assert shifted == {
        name: values[1:] if name in ("labels", "loss_mask") else values[:-1] for name, values in row.items()
    }


def test_labels_and_masks_of_floats_keep_their_fractions(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 2], "labels": [0.5, 1.5], "loss_mask": [0.25, 1.0]}])
    [row] = rows(recipe_of(path, pack={"length": 3}))
    assert (row["labels"], row["loss_mask"]) == ([0.5, 1.5, -100], [0.25, 1, 0])


def test_sources_and_shards_without_a_mask_or_labels_count_every_token(tmp_path):
    write_datatrove(tmp_path / "flags" / "a.ds", [[1, 2]], masks=[[0, 1]])
    write_datatrove(tmp_path / "flags" / "b.ds", [[3]])
    write_jsonl(tmp_path / "numbers.jsonl", [{"input_ids": [4, 5], "loss_mask": [1, 0], "labels": [4, -100]}])
    write_megatron(tmp_path / "bare", [[6, 7]])
    recipe = {"sources": [str(tmp_path / name) for name in ("flags", "numbers.jsonl", "bare")], "pack": {"length": 4}}

    assert [(row["loss_mask"], row["labels"]) for row in in_order(recipe)] == [
        ([False, True, True, False], [1, 2, 3, -100]),
        ([True, False, False, False], [4, -100, -100, -100]),
        ([True, True, False, False], [6, 7, -100, -100]),
    ]
    assert ["labels" in batch for batch in batches(recipe, evaluation=True, single_source=True)] == [False, True, False]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"input_ids": [1, 2], "labels": [1]}, "b.jsonl has rows whose 'labels'"),
        ({"input_ids": [1, None]}, "b.jsonl has a null among the token IDs"),
        ({"tokens": [1, 2]}, "b.jsonl has no column 'input_ids'"),
    ],
)
def test_rows_that_cannot_be_packed_are_refused_by_shard(tmp_path, bad, message):
    write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 2]}])
    write_jsonl(tmp_path / "b.jsonl", [bad])
    with pytest.raises(riffle.DataError, match=message):
        rows(recipe_of(tmp_path, pack={"length": 4}))


def test_a_source_of_empty_documents_is_refused(tmp_path):
    with pytest.raises(riffle.RecipeError, match="tokens"):
        rows(recipe_of(write_megatron(tmp_path / "a", [[], []]), pack={"length": 4}))


def test_files_of_different_widths_are_widened(tmp_path):
    documents = {"uint8": [255], "uint16": [65535, 1], "int32": [70000], "uint32": [2**32 - 1], "int64": [2**40]}
    for dtype, document in documents.items():
        write_megatron(tmp_path / dtype, [document], dtype)
    expected = [documents[dtype] for dtype in sorted(documents)]

    assert [row["input_ids"] for row in in_order(recipe_of(tmp_path))] == expected
    assert segments(in_order(recipe_of(tmp_path, pack={"length": 8}))[0]) == expected


def test_an_eos_or_pad_wider_than_the_file_does_not_wrap(tmp_path):
    path = write_megatron(tmp_path / "a", [[65535]], "uint16")
    [row] = rows(recipe_of(path, pack={"length": 4, "eos": 70000, "pad": 80000, "shift": True}))
    assert (row["input_ids"], row["labels"]) == ([65535, 70000, 80000, 80000], [70000, -100, -100, -100])


@pytest.mark.parametrize(("largest", "kind"), [(255, pa.uint8()), (256, pa.uint16()), (65536, pa.uint32())])
def test_only_lengths_and_narrow_tokens_cross_the_wire(tmp_path, largest, kind):
    path = write_parquet(tmp_path / "a.parquet", {"input_ids": [[1, largest]]})
    [batch] = batches(recipe_of(path, pack={"length": 4, "shift": True}))

    assert batch._part.table.rows.schema.types == [pa.list_(kind, 5), pa.list_(pa.int32())]
    assert {name: str(values.dtype) for name, values in batch.items()} == {
        **dict.fromkeys(["input_ids", "position_ids", "segment_ids", "labels"], "int64"),
        "loss_mask": "bool",
    }


def real_tokens(recipe, **options):
    found = batches(recipe, 256, **options)
    return np.concatenate([batch["input_ids"][batch["segment_ids"] > 0] for batch in found])


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_a_document_longer_than_a_block_comes_whole_with_one_eos(tmp_path, method):
    documents = np.split(np.arange(10, 3 * PIECE + 5000), [100, 3 * PIECE + 4000])
    write_megatron(tmp_path / "a", documents, "int32")
    recipe = recipe_of(tmp_path, {"expect": {"rows": 3}}, pack={"length": 1000, "method": method, "eos": 1})

    assert np.array_equal(np.sort(real_tokens(recipe)), np.concatenate([[1, 1, 1], *documents]))
    if method == "concat":
        expected = np.concatenate([np.append(document, 1) for document in documents])
        assert np.array_equal(real_tokens(recipe, evaluation=True), expected)


def test_a_file_without_boundaries_is_cut_by_range_and_shuffled(tmp_path):
    tokens = np.arange(4 * PIECE + 123)
    path = write_raw(tmp_path / "all.bin", [tokens], "uint32")
    found = real_tokens(recipe_of(path, {"format": {"name": "tokens", "dtype": "uint32"}}, pack={"length": 2048}))

    assert np.array_equal(np.sort(found), tokens)
    assert len(set(found[: 32 * 2048] // PIECE)) == 4


@pytest.mark.parametrize("splits", [{"train": 1, "validation": 1}, "1,1"])
def test_splits_keep_each_cut_document_in_one_piece(tmp_path, splits):
    lengths = [50, 2 * PIECE + 7, *[50] * 20, 2 * PIECE + 9, 50]
    write_megatron(tmp_path / "a", [np.full(length, number + 1) for number, length in enumerate(lengths)])
    recipe = recipe_of(tmp_path, splits=splits, pack={"length": 2048})

    train, validation = (np.bincount(real_tokens(recipe, split=s), minlength=25)[1:] for s in ("train", "validation"))

    assert (train + validation).tolist() == lengths
    assert not (train * validation).any()
    unpacked = batches(recipe_of(tmp_path, splits=splits), 1, split="validation", evaluation=True)
    assert [batch.arrow["input_ids"][0][0].as_py() for batch in unpacked] == list(np.flatnonzero(validation) + 1)


@pytest.mark.parametrize(("too_long", "longest"), [("split", 700), ("truncate", 12000)])
def test_padding_is_under_half_a_percent_however_small_the_files(tmp_path, too_long, longest):
    generator = np.random.default_rng(0)
    for number in range(150):
        write_megatron(
            tmp_path / str(number), [np.ones(n) for n in generator.integers(1, longest, 25000 // longest * 2)]
        )

    found = batches(recipe_of(tmp_path, pack={"length": 2048, "too_long": too_long}), 256)

    assert np.concatenate([batch["segment_ids"] == 0 for batch in found]).mean() < 0.005


def test_a_packed_run_resumes_from_every_step_on_other_ranks(tmp_path):
    write_megatron(tmp_path / "short", numbered_documents([3, 5, 2] * 8))
    write_megatron(tmp_path / "long", [[900 + token for token in d] for d in numbered_documents([70, 45, 90])])
    sources = [{"path": str(tmp_path / name), "weight": 1} for name in ("short", "long")]
    recipe = {"sources": sources, "pack": {"length": 16, "eos": 1}, "epoch": 48}
    unbroken = batches(recipe, 6)
    expected = [row for batch in unbroken for row in batch.rows()]

    for done, batch in enumerate(unbroken[:-1], 1):
        ranks = [batches(recipe, 1, rank=rank, world_size=3, resume=batch.checkpoint) for rank in range(3)]
        assert [row for step in zip(*ranks, strict=True) for own in step for row in own.rows()] == expected[6 * done :]


@pytest.fixture
def unlike_sources(tmp_path):
    """Mean lengths of 10 and 500. The tokens of the first are 1, and those of the second 2."""
    generator = np.random.default_rng(3)
    write_megatron(tmp_path / "short", [np.full(n, 1) for n in generator.integers(1, 20, 2000)])
    write_megatron(tmp_path / "long", [np.full(n, 2) for n in generator.integers(1, 1000, 100)])
    return [{"path": str(tmp_path / name), "target_proportion": p} for name, p in (("short", 0.6), ("long", 0.4))]


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_packed_shares_are_shares_of_real_tokens(unlike_sources, method):
    counts = np.bincount(
        real_tokens({"datasets": unlike_sources, "pack": {"length": 256, "method": method}, "epoch": 10_000})
    )
    assert abs(counts[1] / counts.sum() - 0.6) < 0.005


def test_unpacked_shares_are_shares_of_tokens_after_twenty_passes(unlike_sources):
    found = batches({"datasets": unlike_sources, "epoch": 160_000}, 8000)
    counts = sum(np.bincount(batch.arrow["input_ids"].flatten(), minlength=3) for batch in found)

    assert Counter(name for batch in found for name in batch.source)["long"] >= 20 * 100
    assert abs(counts[1] / counts.sum() - 0.6) < 0.005
