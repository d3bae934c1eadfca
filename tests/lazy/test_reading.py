"""What a lazy source gives, beside what a full scan of the same files gives."""

import gzip
import json
from collections import Counter
from itertools import islice

import pytest

import riffle
from riffle._wire.checkpoint import decode
from tests.promises.checkers import take
from tests.support import lazy_files
from tests.support.lazy_files import KINDS, recipe_of, rows_of, tokens_of, write_corpus, write_shard, write_tokenizer


def first_rows(recipe, count, **options):
    with riffle.Stream(recipe, 50, **options) as stream:
        return list(islice((row for batch in take(stream, count) for row in batch.rows()), count))


def rows_of_full_scan(recipe, **options):
    with riffle.Stream(recipe | {"scan": "full", "shuffle": False}, 50, **options) as stream:
        return [row for batch in stream for row in batch.rows()]


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


@pytest.mark.parametrize("kind", KINDS)
def test_each_pass_gives_every_row_once_in_a_new_order(tmp_path, kind):
    rows = write_corpus(tmp_path, kind)
    write_shard(tmp_path / f"small-0.{kind}", small := rows_of(900, 3))
    write_shard(tmp_path / f"small-1.{kind}", [])
    rows += small

    given = first_rows(recipe_of(tmp_path), 2 * len(rows))
    first, second = given[: len(rows)], given[len(rows) :]
    assert by_id(first) == by_id(second) == rows
    assert rows != first != second
    assert len({row["id"] // 150 for row in first[:100]}) > 1
    assert first_rows(recipe_of(tmp_path, shuffle=False), len(rows)) == rows


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.zst", "parquet"])
@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_every_token_comes_once_in_each_pass(tmp_path, kind, method):
    rows = write_corpus(tmp_path / "web", kind)
    keys = {
        "where": [["score", ">", 0]],
        "template": {"text": "{text} w{score}"},
        "pack": {"length": 8, "method": method},
    }
    recipe = recipe_of(tmp_path / "web", tokenize={"tokenizer": write_tokenizer(tmp_path)}, **keys)
    expected = Counter(
        token for row in rows if row["score"] for token in (*tokens_of(row["text"]), row["score"] + 1, 0)
    )

    passes, tokens = [], Counter()
    with riffle.Stream(recipe, 64) as stream:
        for row in (row for batch in stream for row in batch.rows()):
            tokens.update(token for token, real in zip(row["input_ids"], row["segment_ids"], strict=True) if real)
            if tokens.total() >= expected.total():
                passes, tokens = [*passes, tokens], Counter()
                if len(passes) == 2:
                    break
    assert passes == [expected, expected]


def test_stored_tokens_are_packed_with_their_labels(tmp_path):
    rows = [{"input_ids": [n + 1] * (1 + n % 7), "labels": [-n - 1] * (1 + n % 7)} for n in range(2000)]
    write_shard(tmp_path / "0.parquet", rows)
    recipe = recipe_of(tmp_path, pack={"length": 8, "method": "best_fit", "max_documents": 1})

    given = first_rows(recipe, len(rows))
    assert sorted((row["input_ids"][0], -row["labels"][0]) for row in given) == [(n, n) for n in range(1, 2001)]


@pytest.mark.parametrize(
    ("kind", "split_by"),
    [("jsonl.zst", "hash"), ("parquet", "content"), ("one-group.parquet", "hash"), ("jsonl", {"column": "id"})],
)
def test_splits_hold_the_rows_that_a_full_scan_deals_to_them(tmp_path, kind, split_by):
    write_corpus(tmp_path, kind, shards=3)
    recipe = recipe_of(tmp_path, splits={"train": 3, "test": 1}, split_by=split_by)

    for split in ("train", "test"):
        expected = rows_of_full_scan(recipe, split=split)
        assert by_id(first_rows(recipe, len(expected), split=split)) == expected
    with riffle.Stream(recipe, 50, split="test", evaluation=True) as stream:
        assert [row for batch in stream for row in batch.rows()] == expected


SAVED = {
    "plain": lambda text: text.encode(),
    "crlf and mark": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "no last line end": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("by", ["line", "paragraph", "file", "object"])
def test_text_is_cut_between_rows_however_it_was_saved(tmp_path, by, saved):
    texts = [f"é\u010a {row['text']}" * (200 if row["id"] == 70 else 1) for row in rows_of(0, 150)]
    lines = [json.dumps({"text": text}, ensure_ascii=False) for text in texts] if by == "object" else texts
    text = "".join(line + ("\n", "\n\n", "\n \t\n\n", "\n")[at % 4] for at, line in enumerate(lines))
    suffix = "jsonl" if by == "object" else "txt"
    (tmp_path / f"0.{suffix}").write_bytes(SAVED[saved](text))
    (tmp_path / f"1.{suffix}.gz").write_bytes(gzip.compress(SAVED[saved](text), 0))
    recipe = recipe_of(tmp_path, **({} if by == "object" else {"format": {"name": "text", "by": by}}))

    expected = sorted(row["text"] for row in rows_of_full_scan(recipe))
    assert sorted(row["text"] for row in first_rows(recipe, len(expected))) == expected


def test_hive_folders_and_fields_of_json_filter_as_in_a_full_scan(tmp_path):
    for number, lang in enumerate(("de", "en")):
        # The first rows make `score` and `meta.n` look like whole numbers.
        rows = [
            row | {"score": 1 if row["id"] % 300 < 100 else 0.5 + row["id"] % 2} for row in rows_of(300 * number, 300)
        ]
        write_shard(
            tmp_path / f"lang={lang}" / "0.jsonl", [row | {"meta": json.dumps({"n": row["score"]})} for row in rows]
        )
    recipe = recipe_of(tmp_path, where=[["lang", "=", "en"], ["score", ">", 0.7], ["meta.n", ">", 1.2]], columns=["id"])

    expected = rows_of_full_scan(recipe)
    assert len(expected) == 100
    assert by_id(first_rows(recipe, 100)) == expected


def test_its_epoch_is_endless_unless_a_number_is_given_and_older_servers_refuse_its_checkpoints(tmp_path):
    write_corpus(tmp_path, "jsonl", shards=1)

    with riffle.Stream(recipe_of(tmp_path), 10) as stream, pytest.raises(TypeError, match="endless"):
        len(stream)
    with riffle.Stream(recipe_of(tmp_path, epoch=95), 10) as stream:
        assert [len(batch["id"]) for batch in stream] == [10] * 9 + [5]
        assert (stream.sources[0].size, decode(stream.checkpoint()).order_version) == (0, 2)


def test_shares_follow_stated_sizes_or_else_the_bytes_of_files_with_a_warning(tmp_path, caplog):
    write_corpus(tmp_path / "a", "jsonl", shards=3)
    write_corpus(tmp_path / "b", "jsonl", shards=1)
    lazy, full = {"path": str(tmp_path / "a"), "scan": "lazy"}, {"path": str(tmp_path / "b")}

    with riffle.Stream({"sources": [lazy | {"expect": {"rows": 1350}}, full]}, 1) as stream:
        assert ([each.share for each in stream.sources], caplog.text) == (pytest.approx([0.9, 0.1]), "")
    with riffle.Stream({"sources": [lazy, full]}, 1) as stream:
        assert [each.share for each in stream.sources] == pytest.approx([0.75, 0.25], abs=0.02)
        assert "follow the bytes of their files" in caplog.text
    with pytest.raises(riffle.RecipeError, match=r"State `expect: .rows"):
        riffle.Stream({"sources": [lazy, full], "mix": {"unimax": {"budget": 100, "max_passes": 1}}}, 1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"limit": 5}, "`limit` needs all"),
        ({"partition": {"by": "score"}}, "`partition` needs all"),
        ({"epoch": "each_once"}, "`epoch: each_once` needs all"),
        ({"by": "tokens"}, "`by: tokens` without `pack`"),
        ({"shuffle": {"window": "all"}}, "`window: all` needs all"),
        ({"splits": "9,1"}, "split_by: {column: NAME}"),
        ({"splits": {"train": 9, "test": 1}}, "does not know its rows' numbers"),
        ({"format": "csv"}, "reads JSON Lines, text and Parquet"),
        ({"where": [["id", "<", 0]]}, "leaves it no samples"),
        ({"scan": "eager"}, "full.* lazy"),
    ],
)
def test_what_it_cannot_do_is_refused_with_the_reason(tmp_path, keys, message):
    write_corpus(tmp_path, "jsonl", shards=1)

    with pytest.raises(riffle.RecipeError, match=message):
        first_rows(recipe_of(tmp_path, **keys), 1)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("0.json", lambda rows: json.dumps(rows, indent=1).encode(), "one JSON object on each line"),
        ("0.jsonl", lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows).encode(), "on each line"),
        ("0.jsonl", lambda rows: gzip.compress("\n".join(map(json.dumps, rows)).encode()), "by its name"),
    ],
)
def test_files_that_cannot_be_cut_are_refused_even_where_damage_is_skipped(tmp_path, name, spoil, message):
    (tmp_path / name).write_bytes(spoil(lazy_files.rows_of(0, 500)))

    with pytest.raises(riffle.DataError, match=message):
        first_rows(recipe_of(tmp_path, on_error="skip"), 1)
