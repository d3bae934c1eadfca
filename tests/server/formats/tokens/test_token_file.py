"""What every token layout must do."""

from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from riffle import DataError, RiffleError, Unavailable
from riffle_server.formats.contract import check_format
from riffle_server.formats.tokens import megatron, token_file, token_tables
from riffle_server.formats.tokens.fast_llm import FastLlm
from riffle_server.formats.tokens.megatron import Megatron
from riffle_server.formats.tokens.raw_tokens import RawTokens
from riffle_server.order.constants import TOKEN_BYTES
from tests.support import token_files as write
from tests.support.format_reading import damaged_copies, pieces_of, read_pieces, shard_at

PIECE = 16
EOS = 99
INDEXED = {
    "megatron": (Megatron(), "a", write.write_megatron),
    "megatron int64": (Megatron(), "a", partial(write.write_megatron, dtype="int64")),
    "megatron sentences": (Megatron(), "a", partial(write.write_megatron, sentence_tokens=3)),
    "megatron multimodal": (Megatron(), "a", partial(write.write_megatron, modes=True)),
    "fairseq": (Megatron(), "a", partial(write.write_fairseq, dtype="uint32")),
    "tntidx": (Megatron(), "a", partial(write.write_tntidx, sentence_tokens=3)),
    "tntidx fairseq": (Megatron(), "a", partial(write.write_tntidx, fairseq=True)),
    "fast-llm 2": (Megatron(), "a", partial(write.write_fast_llm_legacy, version=2)),
    "fast-llm 3": (Megatron(), "a", write.write_fast_llm_legacy),
    "fast-llm": (FastLlm(), "a.fast_llm_dataset", write.write_fast_llm),
    "fast-llm int64": (FastLlm(), "a.fast_llm_dataset", partial(write.write_fast_llm, dtype="int64")),
    "olmo": (RawTokens({"dtype": "uint16"}), "a.npy", write.write_olmo),
    "datatrove": (RawTokens(), "a.ds", partial(write.write_datatrove, dtype="uint32")),
}
IN_BAND = {
    "nanogpt": (RawTokens({"dtype": "uint16", "eos": EOS}), "a.bin", write.write_raw),
    "llm.c": (RawTokens({"eos": EOS}), "a.bin", write.write_llm_c),
    "llm.c llama": (RawTokens({"eos": EOS}), "a.bin", partial(write.write_llm_c, dtype="uint32")),
}


def random_spans(documents):
    """Some overlap, and some run past their document's end."""
    rng = np.random.default_rng(1)
    starts = [rng.integers(0, len(document) + 1, rng.integers(0, 4)).tolist() for document in documents]
    return [[(start, start + int(rng.integers(1, 20))) for start in each] for each in starts]


def masks_of(documents):
    return [
        [not any(start <= at < stop for start, stop in spans) for at in range(len(document))]
        for document, spans in zip(documents, random_spans(documents), strict=True)
    ]


MASKED = {
    "fast-llm 2 spans": (
        Megatron(),
        "a",
        lambda p, d: write.write_fast_llm_legacy(p, d, version=2, spans=random_spans(d)),
    ),
    "fast-llm 3 spans": (Megatron(), "a", lambda p, d: write.write_fast_llm_legacy(p, d, spans=random_spans(d))),
    "fast-llm spans": (FastLlm(), "a.fast_llm_dataset", lambda p, d: write.write_fast_llm(p, d, spans=random_spans(d))),
    "datatrove loss": (RawTokens(), "a.ds", lambda p, d: write.write_datatrove(p, d, masks=masks_of(d))),
}
LAYOUTS = INDEXED | IN_BAND | MASKED


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    """So that a few dozen tokens cross the edges of pieces, and of the runs in which an index is read."""
    monkeypatch.setattr(token_file, "PIECE_TOKENS", PIECE)
    monkeypatch.setattr(token_tables, "RUN_ENTRIES", 7)
    monkeypatch.setattr(megatron, "_DOCUMENTS_PER_TOTAL", 5)


def random_documents(layout, seed, count=40):
    rng = np.random.default_rng(seed)
    lengths = rng.choice([1 if layout in IN_BAND else 0, 1, 2, 3, 5, 8, PIECE, PIECE + 1, 2 * PIECE, 55], count)
    return [[*rng.integers(0, EOS, length - 1).tolist(), EOS] if length else [] for length in lengths]


def written(layout, folder, documents, **options):
    format, name, writer = LAYOUTS[layout]
    return format, shard_at(format, writer(folder / name, documents), **options)


def expected_pieces(documents, packing):
    """For each piece: the lengths of its rows, `skip` and `unfinished`."""
    pieces, pending = [], []
    for length in map(len, documents):
        if packing and length > PIECE:
            pieces.append((pending, 0, 0))
            pending, skip = [], 0
            while length - skip >= 2 * PIECE:
                pieces.append(([PIECE], skip, 1))
                skip += PIECE
            pieces.append(([length - skip], skip, 0))
        else:
            pending.append(length)
            if sum(pending) >= PIECE:
                pieces.append((pending, 0, 0))
                pending = []
    return [piece for piece in [*pieces, (pending, 0, 0)] if piece[0]]


def rows_as_cut(documents, pieces):
    flat = [value for document in documents for value in document]
    lengths = [length for lengths, _, _ in pieces for length in lengths]
    return [flat[end - length : end] for length, end in zip(lengths, accumulate(lengths), strict=True)]


@pytest.mark.parametrize("packing", [False, True], ids=["rows", "packing"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_documents_in_the_same_pieces(tmp_path, layout, packing):
    for seed, count in enumerate([40, 40, 14, 7, 1, 0]):
        documents = random_documents(layout, seed, count)
        format, shard = written(layout, tmp_path / str(seed), documents, mapped=seed % 2)
        scan = format.scan_for_packing(shard) if packing else format.scan(shard)
        pieces, expected = pieces_of(scan), expected_pieces(documents, packing)

        assert [(format.lengths(shard, scan, p).tolist(), p.skip, p.unfinished) for p in pieces] == expected
        assert [(p.tokens, p.size) for p in pieces] == [(sum(n), sum(n) * TOKEN_BYTES) for n, _, _ in expected]
        table = read_pieces(format, shard, scan)
        table.validate(full=True)
        columns = {"input_ids": documents} | ({"loss_mask": masks_of(documents)} if layout in MASKED else {})
        assert table.to_pydict() == {name: rows_as_cut(rows, expected) for name, rows in columns.items()}


@pytest.mark.parametrize("layout", ["megatron", "megatron sentences", "fairseq", "fast-llm 3 spans"])
def test_the_scan_and_the_lengths_read_no_tokens_and_a_piece_reads_only_its_own(tmp_path, layout):
    format, shard = written(layout, tmp_path, random_documents(layout, 0, count=400))
    scan = format.scan(shard)
    piece = next(piece for piece in pieces_of(scan)[50:] if piece.rows > 1)
    format.lengths(shard, scan, piece)
    assert shard.companions["bin"].ranges == []

    shard.file.ranges.clear()
    (batch,) = format.read(shard, scan, piece, scan.schema.names)
    ((start, stop),) = shard.companions["bin"].ranges
    assert stop - start == batch["input_ids"].values.nbytes
    assert sum(stop - start for start, stop in shard.file.ranges) < 200


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_contract_is_kept(tmp_path, layout):
    documents = random_documents(layout, 0, count=10)
    rows = [{"input_ids": document} for document in documents]
    if layout in MASKED:
        rows = [row | {"loss_mask": mask} for row, mask in zip(rows, masks_of(documents), strict=True)]
    format, shard = written(layout, tmp_path, documents)
    check_format(format, shard.file.path, rows)


def test_tokens_are_a_view_of_the_mapped_file(tmp_path):
    format, shard = written("megatron", tmp_path, [[1, 2], [3]], mapped=True)
    tokens = read_pieces(format, shard, format.scan(shard))["input_ids"].chunk(0).values
    assert tokens.type == pa.uint16()
    assert tokens.buffers()[1].address == shard.companions["bin"].read(0, 6).address


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_storage_fault_comes_out_as_itself(tmp_path, layout):
    format, shard = written(layout, tmp_path, [[1, EOS], [2, EOS]])
    for file in [shard.file, *shard.companions.values()]:
        file.fault = Unavailable("the store did not answer")
    with pytest.raises(Unavailable):
        format.scan(shard)


@pytest.mark.parametrize("layout", INDEXED | MASKED)
def test_a_file_of_tokens_that_is_cut_short_is_refused_at_the_scan(tmp_path, layout):
    format, shard = written(layout, tmp_path, random_documents(layout, 0))
    data = Path(shard.companions.get("bin", shard.file).path)
    data.write_bytes(data.read_bytes()[:-8])
    with pytest.raises(DataError, match=str(tmp_path)):
        format.scan(shard_at(format, shard.file.path))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_damage_gives_a_riffle_error_or_valid_rows(tmp_path, layout):
    format, shard = written(layout, tmp_path / "sound", random_documents(layout, 3, count=6))
    files = {path.name: path.read_bytes() for path in (tmp_path / "sound").iterdir()}
    for name, content in files.items():
        for number, damaged in enumerate(damaged_copies(content, 150 if name.endswith(("idx", "set")) else 25)):
            folder = tmp_path / f"{name}-{number}"
            folder.mkdir()
            for other, sound in files.items():
                (folder / other).write_bytes(damaged if other == name else sound)
            copy = shard_at(format, shard.file.path.replace(str(tmp_path / "sound"), str(folder)))
            try:
                scan = format.scan_for_packing(copy) if number % 2 else format.scan(copy)
            except RiffleError as error:
                assert str(folder) in str(error)
                continue
            table = read_pieces(format, copy, scan)  # what the scan accepts can be read
            table.validate(full=True)
            assert sum(map(len, table["input_ids"].to_pylist())) == scan.each_piece("tokens").sum()
