import gzip
import json
import math
import random
import tracemalloc

import pyarrow as pa
import pytest

from riffle import DataError, RecipeError
from riffle_server.blocks.budget import Budget
from riffle_server.formats.base import VALUES_PER_ROW
from riffle_server.formats.schema import TypeConflict, conform, join_schemas
from riffle_server.formats.text import text_file
from riffle_server.formats.text.json_array import Json
from riffle_server.formats.text.jsonl import JsonLines
from riffle_server.order.constants import BLOCK_BYTES
from riffle_server.workers.pool import POOL
from tests.support.text_shards import damage, json_lines, read_rows, shard_at, use_small_blocks

ROWS = [{"id": n, "text": f'é "}}\n{{" {n} 😀', "day": "2024-01-02", "tags": [{"k": n / 2}]} for n in range(20)]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n").rstrip(),
    "old mac": CLEAN.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n  \n\n"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "joined files": "".join("\ufeff" + line for line in CLEAN.splitlines(keepends=True)),
    "indented": "\n".join(json.dumps(row, indent=0) for row in ROWS),
}


@pytest.fixture
def read(tmp_path):
    return lambda content, **options: read_rows(JsonLines(options), shard_at(tmp_path / "a.jsonl", content))


@pytest.mark.parametrize("block_bytes", [100, BLOCK_BYTES])
@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_rows(read, monkeypatch, way, block_bytes):
    use_small_blocks(monkeypatch, block_bytes)
    assert read(SAVED[way]) == ROWS


@pytest.mark.parametrize("content", ["", "\ufeff", " \n\n"])
def test_an_empty_file_has_no_pieces(tmp_path, content):
    assert len(JsonLines().scan(shard_at(tmp_path / "a", content)).pieces) == 0


def test_pieces_end_at_the_first_line_end_past_a_block(tmp_path):
    line = json_lines([{"text": "x" * 987}])
    scan = JsonLines().scan(shard_at(tmp_path / "a", line * 2500))
    assert len(line) == 1000
    assert scan.each_piece("rows").tolist() == [1049, 1049, 402]
    assert scan.each_piece("stop").tolist() == [1_049_000, 2_098_000, 2_500_000]


def test_the_digest_tells_files_of_one_size_apart(tmp_path):
    digests = [JsonLines().scan(shard_at(tmp_path / str(n), f'{{"a": {a}}}')).digest for n, a in enumerate([1, 1, 2])]
    assert digests[0] == digests[1] != digests[2]


def test_drifting_shards_get_one_schema_from_all_rows(tmp_path):
    early = {"note": None, "items": [], "score": 1}
    late = {"note": "text", "items": [{"k": 1}], "score": 1.5}
    contents = [[early] * 50_000 + [late], [early], [{**early, "last": True}]]
    shards = [shard_at(tmp_path / f"{n}.jsonl", json_lines(rows)) for n, rows in enumerate(contents)]
    scans = [JsonLines().scan(shard) for shard in shards]
    schema = join_schemas((shard.file.path, scan.schema) for shard, scan in zip(shards, scans, strict=True))
    assert schema.types == [pa.string(), pa.list_(pa.struct({"k": pa.int64()})), pa.float64(), pa.bool_()]
    for shard, scan, rows in zip(shards, scans, contents, strict=True):
        batch = pa.RecordBatch.from_pylist(read_rows(JsonLines(), shard, scan), scan.schema)
        assert conform(batch, schema).to_pylist() == [{"last": None, **row} for row in rows]

    odd = JsonLines().scan(shard_at(tmp_path / "odd.jsonl", '{"score": "high"}'))
    with pytest.raises(TypeConflict, match=r"'score'.*odd\.jsonl"):
        join_schemas([("0.jsonl", scans[0].schema), ("odd.jsonl", odd.schema)])


def test_a_line_of_twenty_megabytes_arrives_whole(read):
    rows = [{"text": "x" * 20_000_000 if n == 5000 else "short"} for n in range(10_001)]
    assert read(json_lines(rows)) == rows


def test_a_line_past_the_limit_is_refused(read, monkeypatch):
    use_small_blocks(monkeypatch, 100)
    monkeypatch.setattr(text_file, "MAX_ROW_BYTES", 1000)
    with pytest.raises(DataError, match="a row of more than 1,000 bytes"):
        read(json_lines([{"text": "x" * 2000}]))


@pytest.mark.parametrize(
    ("format", "start", "filling"),
    [(JsonLines, b'{"a": "', b"x"), (Json, b'[{"a": [', b"1234567,"), (Json, b'{"a": "', b"x, ")],
)
def test_a_line_too_long_for_the_memory_is_refused_before_it_is_all_read(tmp_path, monkeypatch, format, start, filling):
    monkeypatch.setattr(POOL, "budget", Budget(128 << 20).workers)
    parts = [gzip.compress(start), *[gzip.compress(filling * ((1 << 20) // len(filling)))] * 3072]
    shard = shard_at(tmp_path / "a.gz", b"".join(parts))
    tracemalloc.start()
    try:
        with pytest.raises(RecipeError, match=r"a\.gz has a row of more than 67,108,864 bytes.*--memory"):
            format().scan(shard)
        assert tracemalloc.get_traced_memory()[1] < 128 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "values",
    [[2**63 - 1, -(2**63)], [1, 2**64 - 1], [-1, 2**64 - 1], [10**37, 1], [1e300, 2**53], [math.inf, -math.inf], [{}]],
)
def test_extreme_values_keep_their_value_wherever_they_come(read, values):
    for rows in ([{"a": value} for value in values], [{"a": [value]} for value in [values[0]] * 20 + values]):
        assert read(json_lines(rows)) == rows


def test_nan_is_not_null(read):
    assert str(read('{"a": NaN}\n{"a": null}')) == "[{'a': nan}, {'a': None}]"


@pytest.mark.parametrize("block_bytes", [50, BLOCK_BYTES])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"a": 1', "not valid JSON"),
        ('{"a": 1,}', "not valid JSON"),
        ("null", "must be a JSON object"),
        ("\0\0", "must be a JSON object"),
        ('{"t": "\\udc00"}', "lone surrogate"),
        ("[1]", "must be a JSON object"),
        ('{"a": 1, "a": 2}', "the key 'a' twice"),
        ('{"a": "one"}', "'a' is text here, but a number earlier"),
        ('{"a": 9007199254740993}', "a float would round"),
        ('{"n": 0.5}', "a float would round"),
        ('{"a": 1e999}', "too large for a float"),
        ('{"n": 1' + "0" * 40 + "}", "more than 38 digits"),
        ('{"n": 1' + "0" * 5000 + "}", "thousands of digits"),
        ('{"t": "\\ud800"}', "lone surrogate"),
        ('{"\\udc00": 1}', "lone surrogate"),
        ('{"t": "\udcff"}', "0xff is not valid utf-8.*`encoding`"),
        ('{"d": ' + "[" * 100 + "]" * 100 + "}", "nested more than 64"),
        ('{"a": ' + "[" * 200_000 + "]" * 200_000 + "}", "nested more than 64"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_line_is_named_with_its_cause(read, monkeypatch, line, cause, block_bytes):
    if len(line) < 10_000:
        use_small_blocks(monkeypatch, block_bytes)
    good = '{"a": 0.5, "n": 1, "t": "x"}\r\n'
    content = good * 20 + '{"n": 9007199254740993}\n' + good * 20 + line + "\n" + good
    with pytest.raises(DataError, match=rf"a\.jsonl, line 42: .*{cause}"):
        read(content.encode(errors="surrogateescape"))


def test_a_column_of_mixed_types_can_be_ignored(read):
    assert read('{"a": 1, "b": 1}\n{"a": 2, "b": "x"}', ignore=["b"]) == [{"a": 1}, {"a": 2}]


def test_keys_that_are_data_are_refused_before_they_fill_memory(read):
    with pytest.raises(DataError, match="different keys"):
        read(json_lines({"counts": {f"k{n}": 1}} for n in range(20_000)))


@pytest.mark.parametrize(
    ("last", "values"),
    [([[1, 2.5, 3]] * 2, b"6"), ([[1, 2]] * 3, None), ([[1, 2, None]] * 2, None), (None, None), ([], None)],
)
def test_lists_of_one_shape_are_marked(tmp_path, last, values):
    rows = [{"x": [[1, 2, 3]] * 2, "words": ["a"]}] * 20 + [{"x": last, "words": ["a"]}]
    schema = JsonLines().scan(shard_at(tmp_path / "a", json_lines(rows))).schema
    assert (schema.field("x").metadata or {}).get(VALUES_PER_ROW) == values
    assert not schema.field("words").metadata


def test_a_damaged_file_gives_an_error_or_what_python_reads(tmp_path, monkeypatch):
    use_small_blocks(monkeypatch, 300)
    generator, accepted = random.Random(1), 0
    for _ in range(300):
        content = damage(CLEAN.encode(), generator)
        shard = shard_at(tmp_path / "a", content)
        try:
            scan = JsonLines().scan(shard)
        except DataError:
            continue
        text, expected = content.decode().strip(), []
        while text:
            row, end = json.JSONDecoder().raw_decode(text)
            text = text[end:].strip()
            expected.append(row)
        assert read_rows(JsonLines(), shard, scan) == pa.Table.from_pylist(expected, scan.schema).to_pylist()
        accepted += 1
    assert 10 < accepted < 290


def test_real_files_give_what_python_reads(shared_data):
    for name in ("gsm8k/train.jsonl", "blimp/causative.jsonl", "xcopa/th/test.th.jsonl"):
        path = shared_data / "nlp" / name
        assert read_rows(JsonLines(), shard_at(path)) == [json.loads(line) for line in path.read_bytes().splitlines()]
