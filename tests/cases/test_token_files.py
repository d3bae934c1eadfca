"""Blends of token files: real ones, huge ones and faulty ones."""

import shutil
import struct
from itertools import pairwise

import numpy as np
import pytest

import riffle
from tests.cases.streams import batches, in_order, recipe_of, rows, write
from tests.support.token_files import write_megatron, write_sparse_megatron

WEB, NEWS = "meg-gpt2-openwebtext_text_document", "ag_news_prompt_targets_document"


def documents_in(prefix, dtype):
    index = prefix.with_suffix(".idx").read_bytes()
    lengths = np.frombuffer(index, "<i4", struct.unpack_from("<Q", index, 18)[0], 34)
    return np.split(np.fromfile(prefix.with_suffix(".bin"), dtype), np.cumsum(lengths)[:-1])


def check_one_pass(found, documents):
    """Each document is there once: whole, or with the rest of it at the start of other sequences."""
    left = {document.astype(np.int64).tobytes(): None for document in documents}
    heads, rests = [], []
    for batch in found:
        for tokens, positions, numbers in zip(
            *(batch[n] for n in ("input_ids", "position_ids", "segment_ids")), strict=True
        ):
            edges = [*np.flatnonzero(np.diff(numbers, prepend=0) > 0), np.count_nonzero(numbers)]
            for number, (start, stop) in enumerate(pairwise(edges), 1):
                assert (numbers[start:stop] == number).all()
                assert np.array_equal(positions[start:stop], np.arange(stop - start))
                segment = tokens[start:stop].tobytes()
                if segment in left:
                    del left[segment]
                else:
                    assert start == 0 or stop == len(tokens)
                    (heads if start else rests).append(segment)
    parts = sorted(heads + rests, key=len, reverse=True)
    for document in left:
        while document:
            part = next(
                part
                for part in parts
                if document.startswith(part) and (len(part) > 8 or part in heads or part == document)
            )
            parts.remove(part)
            document = document[len(part) :]
    assert not parts


@pytest.fixture(params=["disk", "s3"])
def real_pairs(request, shared_data):
    """Where the pairs are, and the settings to reach them."""
    if request.param == "disk":
        return str(shared_data / "megatron"), {}
    s3 = request.getfixturevalue("s3")
    return s3.upload(shared_data / "megatron").rstrip("/"), {"storage": s3.options}


def test_one_pass_gives_each_token_of_openwebtext_once(real_pairs, shared_data):
    folder, settings = real_pairs
    documents = documents_in(shared_data / "megatron" / WEB, "<u2")
    found = batches(recipe_of(f"{folder}/{WEB}.bin", pack={"length": 2048}, **settings), 64)

    assert sum(int(batch["loss_mask"].sum()) for batch in found) == 1_361_845
    check_one_pass(found, documents)


def test_a_fast_llm_recipe_blends_the_real_pairs(real_pairs):
    folder, settings = real_pairs
    datasets = [
        {"path": f"{folder}/{WEB}", "target_proportion": 0.6, "expect": {"rows": 1000, "tokens": 1_361_845}},
        {"path": f"{folder}/{NEWS}.idx", "target_proportion": 0.4, "expect": {"rows": 100, "tokens": 244}},
    ]
    found = batches({"datasets": datasets, "pack": {"length": 2048}, "epoch": 1024, **settings}, 256)

    tokens = np.concatenate([batch["loss_mask"].sum(axis=1) for batch in found])
    is_web = np.array([name.startswith(WEB) for batch in found for name in batch.source])
    assert tokens[is_web].sum() / tokens.sum() == pytest.approx(0.6, abs=0.005)


def test_a_manifest_and_a_folder_give_the_same_stream(tmp_path):
    for number in range(3):
        write_megatron(tmp_path / "web" / f"{number}", [[number] * n for n in range(1, 10 * number + 2)])
    manifest = write(tmp_path / "web" / "manifest.txt", "# web\n2.idx\n\n0\n1.bin\n")
    assert rows(recipe_of(manifest, pack={"length": 8})) == rows(recipe_of(tmp_path / "web", pack={"length": 8}))


def test_proportions_that_do_not_sum_to_one_are_normalised_with_a_note(tmp_path, caplog):
    datasets = [
        {"path": str(write_megatron(tmp_path / name, [[1, 2]])), "target_proportion": proportion}
        for name, proportion in (("a", 0.3), ("b", 0.1))
    ]
    with riffle.Stream({"datasets": datasets}, 1) as stream:
        assert [source.share for source in stream.sources] == pytest.approx([0.75, 0.25])
    assert "0.4" in caplog.text


def test_counts_and_offsets_go_past_32_bits(tmp_path):
    lengths = [1 << 28] * 10 + [3]
    path = write_sparse_megatron(tmp_path / "huge", lengths, ending=[7, 8, 9])
    settings = {"pack": {"length": 8}, "splits": "10,1"}

    [row] = rows(recipe_of(path, {"expect": {"tokens": sum(lengths)}}, **settings), split="validation")
    assert row["input_ids"] == [7, 8, 9, 0, 0, 0, 0, 0]
    with pytest.raises(riffle.DataError, match=r"has 2,684,354,563 tokens.*says 2,684,354,564"):
        rows(recipe_of(path, {"expect": {"tokens": sum(lengths) + 1}}, **settings))


@pytest.mark.parametrize(
    ("path", "source", "message"),
    [
        ("lone.idx", {}, r"lone\.bin are missing"),
        ("short", {}, r"short\.(bin|idx).* (10\b.* 12|12\b.* 10)\b"),
        ("odd.bin", {"format": {"name": "tokens", "dtype": "uint32"}}, r"odd\.bin.*1,002.* 4\b"),
        ("odd.bin", {}, r"odd\.bin.*dtype"),
        ("absent-manifest.txt", {}, r"absent-manifest\.txt.*line 2.*nothing-here"),
        ("twice-manifest.txt", {}, r"twice-manifest\.txt.*line 2.*good"),
        ("good", {"expect": {"rows": 3}}, r"has 2 rows.*says 3"),
    ],
)
def test_bad_input_is_named_when_the_stream_opens(tmp_path, path, source, message):
    write_megatron(tmp_path / "good", [[1, 2, 3], [4, 5, 6]])
    shutil.copy(tmp_path / "good.idx", tmp_path / "lone.idx")
    shutil.copy(tmp_path / "good.idx", tmp_path / "short.idx")
    write(tmp_path / "short.bin", bytes(10))
    write(tmp_path / "odd.bin", bytes(1002))
    write(tmp_path / "absent-manifest.txt", "good.idx\nnothing-here.idx\n")
    write(tmp_path / "twice-manifest.txt", "good.idx\ngood.bin\n")

    with pytest.raises((riffle.DataError, riffle.RecipeError), match=message):
        len(riffle.Stream(recipe_of(tmp_path / path, source, pack={"length": 4}), 1))


def test_range_splits_cut_documents_across_files_as_megatron_does(tmp_path):
    for number, (first, stop) in enumerate(pairwise([0, 500, 980, 1000])):
        write_megatron(tmp_path / str(number), [[n] for n in range(first, stop)])
    recipe = {"blend": f"1 {tmp_path}", "splits": "969,30,1"}

    found = [[row["input_ids"][0] for row in in_order(recipe, split=split)] for split in ("train", "valid", "test")]
    assert found == [list(range(969)), list(range(969, 999)), [999]]
