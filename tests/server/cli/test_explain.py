"""Every row says where it lies, so a stream itself is the reference in both directions."""

import random
from collections import defaultdict
from itertools import chain, islice, repeat
from pathlib import Path

import click
import numpy as np
import pytest

import riffle
from tests.support.commands import json_lines, run_here, write_rows
from tests.support.servers import write_recipe
from tests.support.token_files import write_megatron

pytestmark = pytest.mark.usefixtures("private_server")


def write_mix(folder, **settings):
    for name, sizes in {"a": [40, 0, 25], "b": [9], "c": [20]}.items():
        for shard, rows in enumerate(sizes):
            place = f"{name}/{name}{shard}.jsonl"
            write_rows(folder / place, ({"id": f"{name}{shard}.jsonl:{n}", "kind": n % 3} for n in range(rows)))
    sources = [
        {"name": "a", "path": "a", "where": [["kind", ">", 0]], "splits": {"train": 3, "test": 1}},
        {"name": "g", "sources": [{"name": "b", "path": "b"}, {"name": "c", "path": "c", "shuffle": False}]},
    ]
    return write_recipe(folder / "mix.yaml", {"seed": 5, "mix": "equal", "sources": sources, **settings})


def take(stream, steps):
    """(step, position, source, id) for each sample, over as many epochs as it takes."""
    return [
        (batch.step, int(position), source, row)
        for batch in islice(chain.from_iterable(repeat(stream)), steps)
        for position, source, row in zip(batch.position, batch.source, batch["id"], strict=True)
    ]


def rest_of_epoch(stream):
    epoch, seen = stream.epoch, []
    while stream.epoch == epoch:
        seen += take(stream, 1)
    return seen


def explained(recipe, *flags):
    lines = json_lines("explain", recipe, "--json", *flags)
    return [(x.get("step"), x["position"], x["source"], f"{Path(x['shard']).name}:{x['row']}") for x in lines]


def without_steps(seen):
    return [(None, *rest) for _, *rest in seen]


def check_both_ways(recipe, seen, *flags):
    """`seen` is all that the search for a row should cover."""
    assert explained(recipe, *flags, "--positions", f"{seen[0][1]}:{seen[-1][1] + 1}") == seen
    assert explained(recipe, *flags, "--positions", seen[-3][1]) == [seen[-3]]
    if seen[0][0] is not None:
        assert explained(recipe, *flags, "--steps", f"{seen[0][0]}:{seen[-1][0] + 1}") == seen
        assert explained(recipe, *flags, "--steps", seen[-1][0]) == [each for each in seen if each[0] == seen[-1][0]]
    for *_, row in {seen[0], seen[-1], *random.Random(0).sample(seen, 4)}:
        assert explained(recipe, *flags, "--row", row) == [each for each in seen if each[3] == row]


def test_without_a_checkpoint_it_explains_the_first_epoch(tmp_path):
    recipe = write_mix(tmp_path, epoch=200)
    with riffle.Stream(recipe, 7, seed=9) as stream:
        check_both_ways(recipe, without_steps(rest_of_epoch(stream)), "--seed", 9)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        ({"epoch": "each_once"}, {"last": "drop"}),
        ({"epoch": "all_exhausted", "mix": "round_robin"}, {}),
        ({"schedule": [{"at": 30, "weights": {"a": 1, "g/b": 4}}, {"at": 90, "mix": "equal"}]}, {"seed": 2}),
        ({}, {"single_source": True}),
        ({"epoch": "each_once"}, {"single_source": True, "batch_size": {"a": 5, "g": 3}}),
    ],
)
def test_a_checkpoint_explains_the_run_up_to_the_end_of_its_epoch(tmp_path, settings, options):
    recipe = write_mix(tmp_path, **settings)
    with riffle.Stream(recipe, **{"batch_size": 7} | options) as stream:
        seen = rest_of_epoch(stream) + take(stream, 3)
        checkpoint = stream.checkpoint()
        seen += rest_of_epoch(stream)

    check_both_ways(recipe, seen, "--checkpoint", checkpoint)


def test_a_step_holds_the_samples_of_all_ranks(tmp_path):
    recipe, seen = write_mix(tmp_path), []
    for rank in range(2):
        with riffle.Stream(recipe, 4, rank=rank, world_size=2) as stream:
            seen += take(stream, 3)
            (tmp_path / "checkpoint.txt").write_text(stream.checkpoint() + "\r\n", "utf-8-sig")

    assert explained(recipe, "--checkpoint", tmp_path / "checkpoint.txt", "--steps", "0:3") == sorted(seen)


def test_the_checkpoint_of_an_evaluation_brings_its_split(tmp_path):
    recipe = write_mix(tmp_path)
    with riffle.Stream(recipe, 4, split="test", evaluation=True, single_source=True) as stream:
        batches = list(stream)
    seen = [(b.step, int(p), "a", row) for b in batches for p, row in zip(b.position, b["id"], strict=True)]

    check_both_ways(recipe, seen, "--checkpoint", batches[0].checkpoint)
    with pytest.raises(riffle.RecipeError, match="no position"):
        explained(recipe, "--checkpoint", batches[0].checkpoint, "--positions", len(seen))


@pytest.mark.parametrize("single_source", [False, True])
def test_a_reweighted_checkpoint_explains_what_followed_the_change(tmp_path, single_source):
    recipe = write_mix(tmp_path, epoch=200)
    with riffle.Stream(recipe, 6, single_source=single_source) as stream:
        take(stream, 5)
        stream.reweight({"a": 1, "g/b": 3})
        seen = take(stream, 5)
        checkpoint = stream.checkpoint()
        seen += rest_of_epoch(stream)

    check_both_ways(recipe, seen, "--checkpoint", checkpoint)
    for flags in (["--steps", 4], ["--positions", 29]):
        with pytest.raises(riffle.CheckpointError, match="earlier checkpoint"):
            explained(recipe, "--checkpoint", checkpoint, *flags)


def test_before_a_new_batch_size_positions_are_known_but_steps_are_not(tmp_path):
    recipe = write_mix(tmp_path, epoch=200)
    with riffle.Stream(recipe, 6) as first:
        seen = without_steps(take(first, 10))
        with riffle.Stream(recipe, 11, resume=first.checkpoint()) as second:
            seen += rest_of_epoch(second)
            checkpoint = second.checkpoint()

    check_both_ways(recipe, seen, "--checkpoint", checkpoint)


def test_far_into_an_endless_run_nothing_is_replayed(tmp_path):
    recipe = write_mix(tmp_path, epoch="endless")
    with riffle.Stream(recipe, 8) as stream:
        start = take(stream, 20)
        stream.seek(10**9)
        seen, checkpoint = take(stream, 2), stream.checkpoint()

    assert explained(recipe, "--checkpoint", checkpoint, "--steps", f"{10**9}:{10**9 + 2}") == seen
    assert explained(recipe, "--checkpoint", checkpoint, "--positions", f"{8 * 10**9}:{8 * 10**9 + 16}") == seen
    assert explained(recipe, "--row", start[9][3]) == without_steps([next(x for x in start if x[3] == start[9][3])])


@pytest.mark.parametrize("window", ["3MiB", "all"])
def test_rows_of_a_source_with_many_blocks_are_found(tmp_path, window):
    np.save(tmp_path / "n.npy", np.arange(1_100_000))  # more than are ever permuted by sorting
    source = {"name": "n", "path": "n.npy", "shuffle": {"window": window}}
    recipe = write_recipe(tmp_path / "mix.yaml", {"sources": [source]})
    with riffle.Dataset(recipe) as dataset:
        for position in (0, 500_000, 1_099_999):
            [row] = dataset[position].values()
            expected = [(None, position, "n", f"n.npy:{row}")]
            assert explained(recipe, "--positions", position) == explained(recipe, "--row", f"n.npy:{row}") == expected


def check_packed(recipe, documents, eos, rows):
    """Rebuilds each sequence of an epoch from the token spans, and looks for `rows` again."""
    with riffle.Stream(recipe, 16) as stream:
        sequences = [
            ids[segments > 0].tolist()
            for batch in stream
            for ids, segments in zip(batch["input_ids"], batch["segment_ids"], strict=True)
        ]
        length = len(next(iter(stream))["input_ids"][0])
    lines, rebuilt = json_lines("explain", recipe, "--json", "--positions", f"0:{len(sequences)}"), defaultdict(list)
    for line in lines:
        assert line["offset"] == len(rebuilt[line["position"]])
        rebuilt[line["position"]] += [*documents[line["row"]][slice(*line["tokens"])], *[eos] * line["eos"]]

    assert [tokens[:length] for tokens in rebuilt.values()] == sequences  # with `shift` there is one more, a label
    for row in rows:
        expected = [line for line in lines if line["row"] == row]
        assert json_lines("explain", recipe, "--json", "--row", f"{lines[0]['shard']}:{row}") == expected


@pytest.mark.parametrize(
    "pack",
    [{}, {"eos": 1, "shift": True}, {"eos": 1, "method": "best_fit"}, {"eos": 1, "too_long": "truncate"}],
)
def test_token_spans_rebuild_packed_sequences(tmp_path, pack):
    lengths = [0, 40, 16, 15, *random.Random(1).choices(range(30), k=40)]
    documents = [list(range(100 * (n + 1), 100 * (n + 1) + length)) for n, length in enumerate(lengths)]
    source = write_megatron(tmp_path / "tokens", documents)
    recipe = write_recipe(tmp_path / "mix.yaml", {"sources": [source], "pack": {"length": 16, **pack}, "epoch": 100})

    check_packed(recipe, documents, 1, [0, 1, 2, 3, 43])


def test_a_document_that_is_cut_over_blocks_keeps_its_row_and_its_token_numbers(tmp_path):
    documents = [[5, 6], np.random.default_rng(0).integers(2, 60_000, 3_400_000).tolist(), [7, 8, 9]]
    source = write_megatron(tmp_path / "tokens", documents)
    recipe = write_recipe(tmp_path / "mix.yaml", {"sources": [source], "pack": {"length": 2000, "eos": 1}})

    check_packed(recipe, documents, 1, [0, 1, 2])


def test_spans_of_tokenized_text_count_its_tokens(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(50)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "words.json"))
    documents = [random.Random(n).choices(range(2, 50), k=1 + n % 13) for n in range(40)]
    rows = ({"text": " ".join(f"w{word}" for word in words), "odd": n % 2} for n, words in enumerate(documents))
    source = {"path": write_rows(tmp_path / "text.jsonl", rows), "where": [["odd", "=", 1]]}
    settings = {"tokenize": {"tokenizer": "words.json"}, "pack": {"length": 8, "eos": 1}}

    check_packed(write_recipe(tmp_path / "mix.yaml", {"sources": [source], **settings}), documents, 1, [1, 2, 39])


def test_the_table_has_a_line_for_each_sample(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"n": 0}, {"n": 1}])
    recipe = write_recipe(tmp_path / "mix.yaml", {"sources": [{"name": "a", "path": path, "shuffle": False}]})

    assert [line.split() for line in run_here("explain", recipe, "--positions", "1:3")[0].splitlines()] == [
        ["position", "source", "pass", "shard", "row"],
        ["1", "a", "0", str(path), "1"],
        ["2", "a", "1", str(path), "0"],
    ]


def test_a_row_that_is_not_seen_gets_a_reason(tmp_path):
    recipe = write_mix(tmp_path, epoch="endless", schedule=[{"at": 0, "weights": {"a": 1}}])

    for row, reason in {"a0.jsonl:3": "`where` or `splits`", "b/b0.jsonl:0": "not drawn"}.items():
        out, err = run_here("explain", recipe, "--row", row)
        assert out == ""
        assert reason in err


def test_changed_weights_are_refused_even_where_a_resume_would_accept_them(tmp_path):
    with riffle.Stream(write_mix(tmp_path), 4) as stream:
        take(stream, 2)
        checkpoint = stream.checkpoint()
    recipe = write_mix(tmp_path, mix="proportional", accept_changes=["weights"])

    with pytest.raises(riffle.CheckpointError, match="as it was when"):
        explained(recipe, "--checkpoint", checkpoint, "--steps", 2)


@pytest.mark.parametrize(
    ("flags", "error", "message"),
    [
        ([], click.UsageError, "one of"),
        (["--positions", "1", "--row", "a:1"], click.UsageError, "one of"),
        (["--steps", "1:2"], click.UsageError, "needs --checkpoint"),
        (["--positions", "5:5"], click.BadParameter, "A:B"),
        (["--row", "b0.jsonl"], click.BadParameter, "a row from 0"),
        (["--row", "0.jsonl:1"], riffle.RecipeError, "no shard"),
        (["--row", "b0.jsonl:9"], riffle.RecipeError, "has 9 rows"),
        (["--steps", "1", "--checkpoint", "riffle1_abc"], riffle.CheckpointError, "damaged"),
        (["--steps", "1", "--checkpoint", "ck.tx"], riffle.CheckpointError, "'ck.tx' does not exist"),
    ],
)
def test_a_wrong_question_is_refused(tmp_path, flags, error, message):
    with pytest.raises(error, match=message):
        run_here("explain", write_mix(tmp_path), *flags)


def test_either_file_of_a_megatron_pair_names_its_rows(tmp_path):
    source = write_megatron(tmp_path / "tokens", [[5, 6], [7, 8, 9]])
    recipe = write_recipe(tmp_path / "mix.yaml", {"sources": [source]})
    for name in ("tokens.idx", "tokens.bin", tmp_path / "tokens.bin"):
        assert [row for *_, row in explained(recipe, "--row", f"{name}:1")] == ["tokens.idx:1"]


def test_positions_before_a_new_batch_size_keep_the_order_that_the_sources_had_then(tmp_path):
    sources = [
        {"name": name, "path": write_rows(tmp_path / name, ({"id": f"{name}:{n}"} for n in range(30))), "weight": 1}
        for name in ("a.jsonl", "b.jsonl")
    ]
    with riffle.Stream(write_recipe(tmp_path / "mix.yaml", {"sources": sources}), 4) as stream:
        seen, checkpoint = take(stream, 5), stream.checkpoint()
    recipe = write_recipe(tmp_path / "mix.yaml", {"sources": sources[::-1]})
    with riffle.Stream(recipe, 6, resume=checkpoint) as stream:
        checkpoint = stream.checkpoint()

    assert explained(recipe, "--checkpoint", checkpoint, "--positions", "0:20") == without_steps(seen)
