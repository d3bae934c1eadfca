import pytest

from riffle import RecipeError
from tests.server.catalog.helpers import listing_of, names_in
from tests.server.catalog.reading import advice
from tests.support.hub import URL, StandInHub
from tests.support.web import web_server

CARD = """---
license: mit
configs:
- config_name: default
  data_files:
  - {split: train, path: corpus.jsonl}
  - {split: test, path: "hold*.jsonl"}
---
# A dataset
"""
SPLITS = {"train": "corpus.jsonl", "test": "holdout.jsonl"}


def card(configs):
    return f"---\nconfigs: {configs}\n---\n"


@pytest.mark.parametrize(
    "saved",
    [
        CARD,
        f"\n{CARD}",
        CARD.replace("\n", "\r\n").encode("utf-8-sig"),
        CARD.encode("utf-16"),
        CARD.replace("-\n", "- \n"),
        f"---\n{CARD}",
    ],
    ids=range(6),
)
def test_the_card_decides_which_files_are_data_and_of_which_split(data, saved):
    data.write("corpus.jsonl holdout.jsonl raw/train.jsonl")
    data.write("README.md", saved)
    assert data.names() == SPLITS
    assert data.names({"test": "."}) == {"test": "holdout.jsonl"}
    [note] = data.listing().notes
    assert "does not name: raw/train.jsonl" in note
    assert [data.listing(**keys).notes for keys in advice(note)] == [()]


def test_a_card_in_a_store_is_followed(data, s3, machine):
    data.write("corpus.jsonl holdout.jsonl")
    data.write("README.md", CARD)
    assert machine.splits(s3.upload(data.folder), storage=s3.options) == ["train", "test"]


@pytest.mark.parametrize(
    ("files", "column", "expected"),
    [
        (
            {"README.md": CARD.encode(), "corpus.jsonl": b'{"id": 1}', "holdout.jsonl": b'{"id": 2}'},
            "id",
            {"train": [1], "test": [2]},
        ),
        (
            {
                "README.md": card("[{config_name: x, data_dir: x}]").encode(),
                **{name: name.encode() for name in ("x/train/1.png", "x/test/2.png", "y/train/3.png")},
            },
            "bytes",
            {"train": [b"x/train/1.png"], "test": [b"x/test/2.png"]},
        ),
    ],
)
def test_a_card_on_the_hub_is_followed(machine, files, column, expected):
    pytest.importorskip("huggingface_hub")
    with web_server(StandInHub(files).answer) as endpoint:
        assert machine.by_split(column, URL, storage={"endpoint": endpoint, "token": False}) == expected


def test_configs_are_never_joined(data):
    data.write("main/train.jsonl no/train.jsonl no/test.jsonl")
    data.write("README.md", card("[{config_name: main, data_files: main/*}, {config_name: no, data_dir: no}]"))
    with pytest.raises(RecipeError, match="several configs of a dataset: main, no") as error:
        data.listing()
    assert [data.names(**keys) for keys in advice(error.value)] == [{"train": "main/train.jsonl"}]
    assert data.names(config="no") == {"train": "train.jsonl", "test": "test.jsonl"}
    with pytest.raises(RecipeError, match=r"no config 'mian'\. Did you mean 'main'"):
        data.listing(config="mian")
    with pytest.raises(RecipeError, match="names no folder with such a card"):
        data.listing("main", config="main")


def test_a_default_config_is_taken_with_a_warning_about_the_others(data):
    data.write("a.csv b.csv")
    data.write(
        "README.md", card("[{config_name: a, data_files: a.csv}, {config_name: b, data_files: b.csv, default: true}]")
    )
    assert data.names() == {"train": "b.csv"}
    [note] = data.listing().notes
    assert [(data.names(**keys), data.listing(**keys).notes) for keys in advice(note)] == [({"train": "b.csv"}, ())]


def test_a_split_that_was_not_downloaded_only_warns(data):
    data.write("corpus.jsonl")
    data.write("README.md", CARD)
    assert data.names() == {"train": "corpus.jsonl"}
    assert 'there is no split "test"' in data.listing().notes[0]
    assert data.listing(expect={"rows": 1}).notes == ()


def test_a_card_below_the_path_gets_a_warning(data):
    data.write("x/corpus.jsonl x/holdout.jsonl")
    data.write("x/README.md", CARD)
    [note] = data.listing().notes
    assert [data.names(**keys) for keys in advice(note)] == [SPLITS]


@pytest.mark.parametrize(
    ("config", "message", "advised"),
    [
        ("data_files: [a.csv, gone.csv]", r"README.md line 2, configs\[0\].data_files\[1\]: gone.csv is missing", []),
        ("data_files: '*.tsv'", r"no file matches \*.tsv", []),
        ("data_files: ../a.csv", "outside the dataset's folder", []),
        ("data_files: /a.csv", "outside the dataset's folder", []),
        ("data_files: 'memory://a.csv'", "outside the dataset's folder", []),
        ("data_dir: ..", "outside the dataset's folder", []),
        ("data_files: [{split: train}]", "`path` is missing", []),
        ("data_files: [a.csv", "README.md line", []),
        ("data_files: [{split: train, path: a.csv}, {split: test, path: '*.csv'}]", "in both", ["a.csv"]),
        ("data_file: a.csv", "data_file: .* Did you mean 'data_files'", ["a.csv"]),
        ("Data-Dir: a", "Did you mean 'data_dir'", ["a.csv"]),
        ("data_files: a.csv, nrows: 5", "nrows: Riffle does not follow", ["a.csv"]),
    ],
)
def test_a_card_that_cannot_be_followed_is_refused(data, config, message, advised):
    data.write("a.csv")
    data.write("README.md", card(f"[{{config_name: default, {config}}}]"))
    with pytest.raises(RecipeError, match=message) as error:
        data.listing()
    assert [data.names(**keys)["train"] for keys in advice(error.value)] == advised


@pytest.mark.parametrize("readme", ["configs: none here", "---\nlicense: [\n---\n", card("[en, de]"), card("")])
def test_a_readme_that_declares_no_files_changes_nothing(tmp_path, readme):
    (tmp_path / "a.csv").write_text("id\n1\n")
    (tmp_path / "README.md").write_text(readme)
    assert names_in(listing_of(str(tmp_path))) == {"train": "a.csv"}
