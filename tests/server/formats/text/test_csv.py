import csv
import gzip
import io
import random
import re
from dataclasses import replace
from unittest.mock import Mock, create_autospec

import pyarrow as pa
import pyarrow.compute as pc
import pytest
import yaml

from riffle import DataError, RecipeError
from riffle_server.formats import Ambiguous
from riffle_server.formats.schema import join_schemas
from riffle_server.formats.text.csv import Csv, Tsv
from riffle_server.formats.text.csv_records import Dialect
from tests.support.commands import json_lines
from tests.support.streamed import advice
from tests.support.text_shards import damage, read_rows, shard_at, use_small_blocks

ROWS = [
    {"id": 1, "text": 'Café, "fine"; a|b', "code": "007", "score": 1.5, "ok": True},
    {"id": 2, "text": "two\nlines", "code": "NA", "score": None, "ok": False},
    {"id": 3, "text": "", "code": "1e5", "score": -2.0, "ok": True},
]


def written(rows=ROWS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


CLEAN = written()
HEADER, BODY = CLEAN.split("\r\n", 1)
SAVED = {
    "clean": CLEAN,
    "mark, no last line end": "\ufeff" + CLEAN.rstrip(),
    "line feeds": CLEAN.replace("\r\n", "\n"),
    "old mac": CLEAN.replace("\r\n", "\r"),
    "utf-16": written(delimiter="\t").encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(("\ufeffMy export\n\n" + CLEAN).encode()),
    "semicolons": written(delimiter=";"),
    "pipes": written(delimiter="|"),
    "all quoted": written(quoting=csv.QUOTE_ALL),
    "sep line": "sep=:\r\n" + written(delimiter=":"),
    "blank lines": "\n" + CLEAN.replace("\r\n", "\r\n\r\n  \r\n"),
    "separator rows": CLEAN.replace("\r\n", "\r\n,,,,\r\n"),
    "title": "Results\n" + CLEAN,
    "padded title": "Results,,,,\n,,,,\n" + CLEAN,
    "notes": "Exported by,someone\nOn,2024-01-02\n\n" + CLEAN,
    "trailing separators": CLEAN.replace("\r\n", ",,\r\n"),
    "trailing in rows": HEADER + "\n" + BODY.replace("\r\n", ",\r\n"),
    "trailing in header": HEADER + ",\n" + BODY,
    "padded header": HEADER.replace(",", " , ") + "\n" + BODY,
    "spaces but before quotes": written(delimiter="^").replace('^"', ',"').replace("^", ", "),
    "spaces": written(delimiter="^", quoting=csv.QUOTE_ALL).replace("^", ", "),
}


@pytest.fixture
def read(tmp_path):
    return lambda content, format=Csv, **options: read_rows(format(options), shard_at(tmp_path / "a.csv", content))


@pytest.mark.parametrize("block_bytes", [10, 1 << 20])
@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_rows_and_types(read, monkeypatch, way, block_bytes):
    use_small_blocks(monkeypatch, block_bytes)
    assert repr(read(SAVED[way])) == repr(ROWS)


@pytest.mark.parametrize("content", ["", "\ufeff\n", "a,b", "a,b\n\n,\n"])
def test_a_file_without_rows_has_no_pieces(tmp_path, content):
    assert len(Csv().scan(shard_at(tmp_path / "a.csv", content)).pieces) == 0


def test_three_megabytes_of_codes_and_quoted_newlines_stay_as_written(tmp_path):
    texts = ["null", "NA", "007", '1,"a"\n' * 200 + "\r\n"]
    rows = [{"id": n, "text": texts[n % 4]} for n in range(7600)]
    shard = shard_at(tmp_path / "a.csv", written(rows))
    scan = Csv().scan(shard)
    assert len(scan.pieces) == 3
    assert read_rows(Csv(), shard, scan) == rows
    assert read_rows(Csv(), shard, scan, ["text"]) == [{"text": row["text"]} for row in rows]


@pytest.mark.parametrize("delimiter", ",\t")
def test_whatever_python_writes_is_read_back_wherever_the_cuts_fall(read, monkeypatch, delimiter):
    generator = random.Random(0)
    for _ in range(100):
        use_small_blocks(monkeypatch, generator.randint(1, 40))
        cells = ["".join(generator.choices('a"",\t\n\r é\ufeff', k=generator.randint(0, 5))) for _ in range(16)]
        rows = [{"a": a, "b": "x" + b} for a, b in zip(cells[:8], cells[8:], strict=True)]
        assert read(written(rows, delimiter=delimiter), types="string", quote='"', header=True) == rows


def as_spark_writes(cell):
    needs_quotes = not cell or re.search('[,"\r\n]', cell)
    return '"' + cell.replace("\\", "\\\\").replace('"', '\\"') + '"' if needs_quotes else cell


def test_backslashed_quotes_are_read_back_wherever_the_cuts_fall(read, monkeypatch):
    generator = random.Random(0)
    for trial in range(100):
        use_small_blocks(monkeypatch, generator.randint(1, 80))
        cells = ["".join(generator.choices('a""\\\\,\nné', k=generator.randint(0, 5))) for _ in range(16)]
        rows = [{"a": a, "b": "x" + b} for a, b in zip(cells[:8], cells[8:], strict=True)]
        content = "a,b\n" + "".join(",".join(map(as_spark_writes, row.values())) + "\n" for row in rows)
        if trial % 2:
            content = written(rows, quoting=csv.QUOTE_ALL, doublequote=False, escapechar="\\")
        assert read(content, types="string", escape="backslash", header=True) == rows


@pytest.mark.parametrize("block_bytes", [1, 1 << 20])
@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "", " -2 ", str(2**63 - 1)], [1, None, -2, 2**63 - 1]),
        (["1", ".5", "1e-05", "1.5E3", "NaN", "-inf"], [1.0, 0.5, 1e-05, 1500.0, float("nan"), float("-inf")]),
        (["TRUE", "false", ""], [True, False, None]),
        (["", ""], [None, None]),
        *((["1", odd], None) for odd in ["007", "1e5", "+49", "0x1F", "#1", "true", "1.0e999", "٣", str(2**63)]),
        (["0.5", str(2**53 + 1)], None),
        (["Nan", "inf"], None),
        (["NA", "null", ""], None),
        (["1", "#N/A", "one"], None),
        (["2024-01-02", "2024-01-03"], None),
        (["1,2", "1,2,3"], None),
    ],
)
def test_a_column_is_typed_only_if_all_of_its_cells_plainly_are(read, monkeypatch, cells, values, block_bytes):
    use_small_blocks(monkeypatch, block_bytes)
    rows = read(written([{"key": "k", "x": cell} for cell in cells]))
    assert repr([row["x"] for row in rows]) == repr(values or cells)


@pytest.mark.parametrize("block_bytes", [1, 1 << 20])
@pytest.mark.parametrize("mark", ["#N/A", "#DIV/0!", "#NAME?", "#WERT!", "NA", "n/a", "NULL", "\\N"])
@pytest.mark.parametrize(("cell", "value"), [("7", 7), ("0.5", 0.5), ("TRUE", True)])
def test_a_mark_for_a_missing_value_does_not_turn_a_column_into_text(read, monkeypatch, mark, cell, value, block_bytes):
    use_small_blocks(monkeypatch, block_bytes)
    content = written([{"key": "k", "x": x} for x in (cell, "", mark, cell)])
    with pytest.raises(DataError, match=r"line 4: .* in column 'x' .*`types: {x: string}`") as error:
        read(content)
    advice = yaml.safe_load(re.search("`(nulls: .*?)`", str(error.value))[1])
    assert [row["x"] for row in read(content, **advice)] == [value, None, None, value]
    assert [row["x"] for row in read(content, types={"x": "string"})] == [cell, "", mark, cell]


@pytest.mark.parametrize("label", ["Total", "GRAND TOTAL:", " Sum "])
def test_the_advice_on_a_line_of_totals_leaves_it_out(tmp_path, label):
    (tmp_path / "a.csv").write_text(f"item,price\ntea,2\n,3\n{label},5\n")
    with pytest.raises(DataError, match=r"line 4: .*totals") as error:
        Csv().scan(shard_at(tmp_path / "a.csv"))
    advice = yaml.safe_load("\n".join(re.findall(r"`(\w+: .*?)`", str(error.value))))
    source = {"path": str(tmp_path / "a.csv"), "format": {"types": advice["types"]}, "where": advice["where"]}
    (tmp_path / "mix.yaml").write_text(yaml.safe_dump({"sources": [source]}))
    rows = json_lines("peek", tmp_path / "mix.yaml", "--in-order", "--cache", tmp_path / "cache")
    assert rows == [{"item": "tea", "price": 2}, {"item": "", "price": 3}]


@pytest.mark.parametrize("block_bytes", [1, 1 << 20])
@pytest.mark.parametrize("content", ["a,b\nx,1.234\ny,0.500\n", "a;b\nx;1.234\ny;0.500\n", "a;b\nx;1.234\ny;0.5\n"])
def test_a_point_is_decimal_where_it_cannot_separate_thousands(read, monkeypatch, content, block_bytes):
    use_small_blocks(monkeypatch, block_bytes)
    assert [row["b"] for row in read(content)] == [1.234, 0.5]


@pytest.mark.parametrize("cell", ["(2.5)", "2.5-", "\u22122.5", "-\uff12\uff0e\uff15"])
@pytest.mark.parametrize("before", [1, 20])
def test_numbers_in_other_spellings_warn_and_the_advice_reads_them(tmp_path, cell, before):
    shard = shard_at(tmp_path / "a.csv", "code,x\n" + "007,1\n" * before + f"(a),{cell}\n")
    [warning] = Csv().scan(shard).warnings
    assert (warning.column, read_rows(Csv(), shard)[-1]["x"]) == ("x", cell)
    format = Csv(advice(warning.text, "types"))
    assert ([row["x"] for row in read_rows(format, shard)], format.scan(shard).warnings) == ([1] * before + [-2.5], ())


@pytest.mark.parametrize("rows", [3, 20])
def test_more_columns_take_no_more_patterns_or_trips_through_the_rows(tmp_path, monkeypatch, rows):
    compiled, trips = (
        Mock(wraps=pc.match_substring_regex),
        create_autospec(Dialect.records, side_effect=Dialect.records),
    )
    monkeypatch.setattr(pc, "match_substring_regex", compiled)
    monkeypatch.setattr(Dialect, "records", trips)

    def calls(copies):
        lines = [[f"c{n}" for n in range(7 * copies)], *[["1", "0.5", "w", "true", "NA", "(5)", ""] * copies] * rows]
        schema = Csv().scan(shard_at(tmp_path / "a.csv", "\n".join(map(";".join, lines)))).schema
        assert (
            list(map(str, schema.types)) == ["int64", "double", "string", "bool", "string", "string", "null"] * copies
        )
        return compiled.call_count + trips.call_count

    few = calls(1)
    assert calls(200) == 2 * few


def test_a_shard_of_numbers_is_read_as_written_when_another_holds_text(tmp_path):
    numbers, codes = shard_at(tmp_path / "a", "k,x\na,1.50\nb,\n"), shard_at(tmp_path / "b", "k,x\na,007\n")
    scan = Csv().scan(numbers)
    schema = join_schemas([("a", scan.schema), ("b", Csv().scan(codes).schema)])
    assert (scan.schema.field("x").type, schema.field("x").type) == (pa.float64(), pa.string())
    assert read_rows(Csv(), numbers, replace(scan, schema=schema), ["x"]) == [{"x": "1.50"}, {"x": ""}]


def test_a_cell_of_twenty_megabytes_arrives_whole(read):
    rows = [{"id": n, "text": "one, two\n" * (2_200_000 if n == 1 else 1)} for n in range(3)]
    assert read(written(rows)) == rows


def test_repeated_and_missing_names_are_numbered(read):
    assert read(",a,a,a_2\n1,2,3,4\n") == [{"column_1": 1, "a": 2, "a_3": 3, "a_2": 4}]


def test_one_column_is_not_split_at_other_delimiters(read):
    assert read("my text\na;b\nc;d\n") == [{"my text": "a;b"}, {"my text": "c;d"}]


def test_skipping_no_rows_keeps_a_header_that_looks_like_a_title(read):
    assert read("text,,\nhello,x,y\nbye,z,w\n", skip_rows=0)[0] == {"text": "hello", "column_2": "x", "column_3": "y"}


@pytest.mark.parametrize("texts", [['"Hi," she said', "b"], ['"Whole"', 'a 5" nail'], ['"Open', "b"]])
def test_quotes_in_a_tsv_without_quoting_are_text(read, monkeypatch, texts):
    use_small_blocks(monkeypatch, 1)
    content = "id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts))
    assert [row["text"] for row in read(content, Tsv)] == texts


def test_a_broken_tsv_is_blamed_on_the_broken_line_and_not_on_its_quoting(read):
    with pytest.raises(DataError, match="line 3: 'broken'"):
        read('a\tb\n1\t"x\ty"\nbroken\n', Tsv)


def test_a_tsv_that_a_spreadsheet_quoted_is_unquoted(read):
    assert read(written(delimiter="\t"), Tsv) == ROWS


@pytest.mark.parametrize(
    ("content", "message", "options", "rows"),
    [
        ("a;b\nx;1.234,5\n", "line 2: '1.234,5' .*`decimal`", {"decimal": ","}, [["x", 1234.5]]),
        ('a,b\nx,7\ny,"1,234"\n', "line 3: '1,234' .*`decimal`", {"decimal": "."}, [["x", 7], ["y", 1234]]),
        ("a\tb\nx\t3,17\n", "`types: {b: string}`", {"types": {"b": "string"}}, [["x", "3,17"]]),
        ("x,1\ny,2\n", "line 1: .*`column_names`", {"column_names": ["a", "b"]}, [["x", 1], ["y", 2]]),
        ("a,b\na,c\na,d\n", "line 1: .*'a' is also a value", {"header": False}, [["a", "b"], ["a", "c"], ["a", "d"]]),
        ("a,b\nx,1\nTotal,1\n", "line 3: .*totals", {"types": {"a": "string"}}, [["x", 1], ["Total", 1]]),
        ("a,b\nx,#N/A\n", "line 2: '#N/A' .*`nulls", {"nulls": ["#N/A"]}, [["x", None]]),
        ("a;b\nx;7\ny;12.000\n", "line 3: '12.000' .*`decimal`", {"decimal": ","}, [["x", 7], ["y", 12000]]),
        ("a;b\nx;1.234\n", "line 2: '1.234' .*`decimal`", {"decimal": "."}, [["x", 1.234]]),
        ("0,1\n5,6\n", "`header: true`", {"header": True}, [[5, 6]]),
        ("a,b\nkg,m\n1,2\n3,4\n", "units", {"skip_rows": 2, "column_names": ["a", "b"]}, [[1, 2], [3, 4]]),
        ('a,b\n"x" y,z\n', "line 2: a quote .*`quote: none`", {"quote": "none"}, [['"x" y', "z"]]),
        ('a\tb\n1\t"x\n2\ty"\n', "line 2: a quote .*`quote`", {"quote": "none"}, [[1, '"x'], [2, 'y"']]),
        ("a\nx, y\nz\n", "line 2: .*2 cells.*`delimiter: none`", {"delimiter": "none"}, [["x, y"], ["z"]]),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(read, content, message, options, rows):
    with pytest.raises(Ambiguous, match=message):
        read(content)
    assert [list(row.values()) for row in read(content, **options)] == rows


@pytest.mark.parametrize("block_bytes", [20, 1 << 20])
@pytest.mark.parametrize(
    ("line", "cause"),
    [("1", "has 1 cells"), ("1,x,y", "has 3 cells"), ('1,"cut', "does not close"), ("a,b", "header comes again")],
)
def test_a_bad_line_is_named_with_its_cause(read, monkeypatch, line, cause, block_bytes):
    use_small_blocks(monkeypatch, block_bytes)
    with pytest.raises(DataError, match=rf"a\.csv, line 22: .*{cause}"):
        read("a,b\n" + '1,"x\ny"\n' * 10 + line + "\n2,z\n")


def test_stated_types_and_nulls_are_checked_by_the_scan(read):
    assert read("a,b\nx,007\nNA,NA\n", types={"b": "int8"}, nulls=["NA"]) == [
        {"a": "x", "b": 7},
        {"a": None, "b": None},
    ]
    with pytest.raises(DataError, match="line 3: '300' in column 'b' is not of type int8"):
        read("a,b\nx,1\ny,300\nz,2\n", types={"b": "int8"})
    with pytest.raises(DataError, match="no column 'c'"):
        read("a,b\nx,1\n", types={"c": "int8"})


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": "::"},
        {"quote": 1},
        {"escape": ","},
        {"header": "yes"},
        {"skip_rows": -1},
        {"types": {"a": "date"}},
        {"nulls": "NA"},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(RecipeError, match=f"option `{next(iter(options))}`"):
        Csv(options)


def test_a_damaged_file_is_refused_by_the_scan_or_reads_in_full(tmp_path, monkeypatch):
    use_small_blocks(monkeypatch, 30)
    generator, accepted = random.Random(2), 0
    for _ in range(400):
        content = generator.choice(list(SAVED.values()))
        shard = shard_at(tmp_path / "a", damage(content.encode() if isinstance(content, str) else content, generator))
        try:
            scan = Csv().scan(shard)
        except DataError:
            continue
        assert len(read_rows(Csv(), shard, scan)) == scan.each_piece("rows").sum()
        accepted += 1
    assert 20 < accepted < 380


@pytest.mark.parametrize(
    ("name", "format", "dialect"),
    [
        ("banking77/train.csv", Csv, {}),
        ("gap/gap-development.tsv", Tsv, {"delimiter": "\t", "quoting": csv.QUOTE_NONE}),
    ],
)
def test_real_files_give_what_python_reads(shared_data, name, format, dialect):
    path = shared_data / "nlp" / name
    with path.open(newline="", encoding="utf-8") as file:
        assert read_rows(format({"types": "string"}), shard_at(path)) == list(csv.DictReader(file, **dialect))
