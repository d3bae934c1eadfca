"""Where a message about a source's files suggests a key, following it gives the right rows and ends the message."""

import numpy as np
import pytest

import riffle
from tests.cases.streams import lines_of, rows, write
from tests.server.catalog.reading import advice
from tests.support.servers import write_recipe


def ids(*numbers):
    return lines_of({"id": number} for number in numbers)


class Attempt:
    def __init__(self, folder, caplog):
        self.folder, self._caplog = folder, caplog

    def write(self, files):
        for name, content in files.items():
            write(self.folder / name, content)

    def recipe(self, source, **settings):
        return write_recipe(
            self.folder / "mix.yaml", {"sources": [{"name": "data", "path": "d", **source}], **settings}
        )

    def message(self, recipe, **arguments):
        """The error, or else the warnings."""
        self._caplog.clear()
        try:
            rows(recipe, **arguments)
        except riffle.RiffleError as error:
            return str(error)
        return " ".join(self._caplog.messages)

    def values(self, recipe, column="id", **arguments):
        """Of a stream that has nothing to warn of."""
        self._caplog.clear()
        found = sorted(np.asarray(row[column]).tolist() for row in rows(recipe, **arguments))
        assert self._caplog.messages == []
        return found


@pytest.fixture
def attempt(tmp_path, caplog):
    return Attempt(tmp_path, caplog)


HUB = "train-00000-of-00001.jsonl"

# The files, the keys of the source, words of the message, and the ids that each of its offers gives when pasted.
PASTED = {
    "two_splits_in_a_name": ({"d/train_test.jsonl": ids(1)}, {}, "more than one split", [[1]]),
    "unnamed_beside_train": ({"d/train.jsonl": ids(1), "d/x.jsonl": ids(2)}, {}, "for no split", [[1], [1, 2]]),
    "several_formats": ({"d/a.jsonl": ids(1), "d/b.csv": "id\n2\n"}, {}, "several formats", [[1], [2]]),
    "several_configs": ({f"d/de/{HUB}": ids(1), f"d/en/{HUB}": ids(2)}, {}, "several configs", [[2], [1, 2]]),
    "passed_over": ({"d/a.jsonl": ids(1), "d/b.dump": "?"}, {}, "do not seem to be data", [[1]]),
    "only_a_manifest": ({"d/manifest.txt": "../a.jsonl", "a.jsonl": ids(1)}, {}, "If it is a manifest", [[1]]),
    "none_of_that_split": (
        {"d/test.jsonl": ids(1), "d/valid.jsonl": ids(2)},
        {"path": {"train": "d"}},
        "none of them 'train'",
        [[1]],
    ),
    "two_sets": (
        {"d/a-0-of-1.jsonl": ids(1, 2), "d/a-0-of-2.jsonl": ids(1), "d/a-1-of-2.jsonl": ids(2)},
        {},
        "in sets of 1 and of 2",
        [[1, 2]],
    ),
    "key_of_a_card": (
        {"d/README.md": "---\nconfigs: [{config_name: x, data_files: a.jsonl, nrows: 1}]\n---\n", "d/a.jsonl": ids(1)},
        {},
        "does not follow this key",
        [[1]],
    ),
    "configs_without_files": (
        {
            "d/README.md": "---\nconfigs:\n- config_name: de\n- config_name: en\n---\n",
            "d/de/train.jsonl": ids(1),
            "d/en/train.jsonl": ids(2),
        },
        {},
        "several configs",
        [[2], [1, 2]],
    ),
}


@pytest.mark.parametrize("name", PASTED)
def test_each_offer_can_be_pasted(attempt, name):
    files, keys, words, expected = PASTED[name]
    attempt.write(files)
    message = attempt.message(attempt.recipe(keys))
    assert words in message
    assert [attempt.values(attempt.recipe(keys | offer)) for offer in advice(message)] == expected


TOKENS = np.array([5, 6, 7], "<u2").tobytes()

# The files, the keys of the source, the advice, the keys that follow it, and a column with its values.
FOLLOWED = {
    "folder_as_manifest": ({"d/a.jsonl": ids(1)}, {"format": "manifest"}, "remove `format`", {}, "id", [1]),
    "manifest_in_a_manifest": (
        {
            "manifest.txt": "a.jsonl\nd/manifest.txt",
            "d/manifest.txt": "b.jsonl",
            "a.jsonl": ids(1),
            "d/b.jsonl": ids(2),
        },
        {"path": "manifest.txt"},
        "Move it from this one to the list under `path`",
        {"path": ["a.jsonl", "d/manifest.txt"]},
        "id",
        [1, 2],
    ),
    "text_like_paths": (
        {"a.txt": "x/y.png\n"},
        {"path": "a.txt"},
        "add `format: text`",
        {"path": "a.txt", "format": "text", "expect": {"rows": 1}},
        "text",
        ["x/y.png"],
    ),
    "manifest_as_text": (
        {"a.txt": "x/y.png\n"},
        {"path": "a.txt", "format": "text"},
        "`expect: {rows: N}`",
        {"path": "a.txt", "format": "text", "expect": {"rows": 1}},
        "text",
        ["x/y.png"],
    ),
    "unknown_format": ({"d/a.dump": "id\n1\n"}, {}, "as in `format: jsonl`", {"format": "csv"}, "id", [1]),
    "hidden_names": ({"d/_a.jsonl": ids(1)}, {}, "Name the data", {"path": "d/_a.jsonl"}, "id", [1]),
    "held_out_names": (
        {"d/a.jsonl": ids(1), "d/unit_test.jsonl": ids(2)},
        {},
        "A list or manifest takes files whatever their names",
        {"path": ["d/a.jsonl", "d/unit_test.jsonl"]},
        "id",
        [1, 2],
    ),
    "tokens_with_no_index": (
        {"d/a.bin": TOKENS},
        {"path": "d/a"},
        "`format: {name: tokens, dtype: ...}`",
        {"path": "d/a.bin", "format": {"name": "tokens", "dtype": "uint16"}},
        "input_ids",
        [[5, 6, 7]],
    ),
    "another_count": (
        {"d/a.jsonl": ids(1)},
        {"expect": {"rows": 2}},
        "correct `expect`",
        {"expect": {"rows": 1}},
        "id",
        [1],
    ),
    "a_copy_that_is_meant": (
        {"d/a.jsonl": ids(1), "d/a (1).jsonl": ids(2)},
        {},
        "`expect: {rows: N}`",
        {"expect": {"rows": 2}},
        "id",
        [1, 2],
    ),
    "config_with_no_card": ({"d/a.jsonl": ids(1)}, {"config": "en"}, "remove `config`", {}, "id", [1]),
    "share_in_no_split": (
        {"d/train.jsonl": ids(*range(20)), "d/test.jsonl": ids(20)},
        {"splits": {"train": 1, "test": 1}},
        "set `splits: null`",
        {"splits": None},
        "id",
        list(range(20)),
    ),
    "types_that_clash": (
        {"d/a.jsonl": '{"id": 1, "x": 1}', "d/b.jsonl": '{"id": 2, "x": [1]}'},
        {},
        "`columns`",
        {"columns": ["id"]},
        "id",
        [1, 2],
    ),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_advice_about_a_source_can_be_followed(attempt, name):
    files, keys, words, fixed, column, expected = FOLLOWED[name]
    attempt.write(files)
    assert words in attempt.message(attempt.recipe(keys))
    assert attempt.values(attempt.recipe(fixed), column) == expected


DOCUMENTS = {"d/a.jsonl": lines_of([{"ids": [1, 2, 3]}])}
RENAMED = {"sources": [{"path": "d", "columns": {"input_ids": "ids"}}]}
BEST_FIT = {"column": "ids", "method": "best_fit", "length": 2, "too_long": "error"}


@pytest.mark.parametrize(
    ("settings", "words", "fixed", "expected"),
    [
        ({"pack": {"length": 3}}, "`pack: {column: ...}`", {"pack": {"length": 3, "column": "ids"}}, [[1, 2, 3]]),
        ({"pack": BEST_FIT}, "Raise `pack.length`", {"pack": BEST_FIT | {"length": 3}}, [[1, 2, 3]]),
        ({"pack": BEST_FIT}, "truncate or split", {"pack": BEST_FIT | {"too_long": "split"}}, [[1, 2], [3, 0]]),
        (
            {"pack": BEST_FIT},
            "set `too_long` to drop, truncate",
            {"pack": BEST_FIT | {"too_long": "truncate"}},
            [[1, 2]],
        ),
        ({"by": "tokens"}, "or `columns`", {"by": "tokens"} | RENAMED, [[1, 2, 3]]),
        (
            {"mix": {"unimax": {"budget": 2, "max_passes": 1}}},
            "raise `max_passes`",
            {"mix": {"unimax": {"budget": 2, "max_passes": 2}}} | RENAMED,
            [[1, 2, 3]],
        ),
    ],
)
def test_advice_about_a_recipe_can_be_followed(attempt, settings, words, fixed, expected):
    attempt.write(DOCUMENTS)
    assert words in attempt.message(attempt.recipe({}, **settings))
    assert attempt.values(attempt.recipe({}, **fixed), "input_ids") == expected


def test_each_way_to_a_split_that_is_lacking_leads_to_it(attempt):
    attempt.write({"d/train.jsonl": ids(*range(20)), "d/development.jsonl": ids(20)})
    message = attempt.message(attempt.recipe({}), split="test")
    assert "`splits`" in message
    dealt = attempt.recipe({"splits": {"train": 1, "test": 1}})
    held_out = attempt.values(dealt, split="test")
    assert held_out
    assert sorted(held_out + attempt.values(dealt)) == list(range(20))

    [named] = advice(message.replace("FILES", "d/train.jsonl", 1).replace("FILES", "d/development.jsonl"))
    assert attempt.values(attempt.recipe(named), split="test") == [20]
    assert attempt.values(attempt.recipe(named)) == list(range(20))


def test_a_run_whose_files_are_gone_goes_on_by_the_key_that_the_error_names(attempt):
    attempt.write({"d/a.jsonl": ids(1, 2), "d/b.jsonl": ids(3, 4)})
    with riffle.Stream(attempt.recipe({}), 1) as stream:
        checkpoint = next(iter(stream)).checkpoint
    (attempt.folder / "d/b.jsonl").unlink()
    assert "`accept_changes: [data]`" in attempt.message(attempt.recipe({}), batch_size=1, resume=checkpoint)
    with riffle.Stream(attempt.recipe({}, accept_changes=["data"], epoch="endless"), 2, resume=checkpoint) as stream:
        assert sorted(next(iter(stream))["id"]) == [1, 2]
