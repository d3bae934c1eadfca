import pytest

from riffle import RecipeError
from tests.server.catalog.reading import advice


def test_clutter_is_passed_over_and_an_empty_shard_is_listed(data):
    data.write("_d/b.csv _d/_SUCCESS _d/.b.csv.crc _d/_temporary/b.csv _d/README.md _d/LICENSE _d/Thumbs.db")
    data.write("_d/~$b.csv _d/__MACOSX/b.csv _d/manifest.txt _d/mix.yaml _d/dataset_info.json")
    data.write("_d/a.csv", "")
    assert data.names("_d") == {"train": "a.csv b.csv"}
    assert data.listing("_d").notes == ()
    assert data.names("_*/_t*/*.csv") == {"train": "_d/_temporary/b.csv"}


def test_what_might_be_data_is_passed_over_with_a_note(data):
    data.write("a.parquet a_stats.json b.parquet.tmp")
    assert data.names() == {"train": "a.parquet"}
    assert "a_stats.json, b.parquet.tmp" in data.listing().notes[0]
    [keys] = advice(data.listing().notes[0])
    assert (data.names(**keys), data.listing(**keys).notes) == ({"train": "a.parquet"}, ())


@pytest.mark.parametrize(
    ("files", "offers"),
    [
        ("a.csv b.jsonl", ["a.csv", "b.jsonl"]),
        ("train.csv all.csv", ["train.csv", "all.csv train.csv"]),
        ("train_labels.csv 0.tar", ["0.tar", "train_labels.csv"]),
        ("train_test.csv", ["train_test.csv"]),
        (
            "a_train.csv b_train.csv c_train.csv d_train.csv x.csv",
            [
                "a_train.csv b_train.csv c_train.csv d_train.csv",
                "a_train.csv b_train.csv c_train.csv d_train.csv x.csv",
            ],
        ),
        (
            "de/train-00000-of-00001.pq en/train-00000-of-00001.pq",
            ["train-00000-of-00001.pq", "de/train-00000-of-00001.pq en/train-00000-of-00001.pq"],
        ),
    ],
)
def test_an_ambiguous_folder_offers_paths_that_work(data, files, offers):
    data.write(files)
    assert data.pasted() == [{"train": offer} for offer in offers]


def test_configs_that_a_dataset_card_declares_are_not_joined(data):
    data.write("main/train.jsonl socratic/train.jsonl")
    assert data.names() == {"train": "main/train.jsonl socratic/train.jsonl"}
    data.write("README.md", "---\nconfigs:\n- config_name: main\n- config_name: socratic\n---\n")
    with pytest.raises(RecipeError, match="several configs of a dataset: main, socratic"):
        data.listing()


def test_a_stated_format_picks_its_files_or_else_takes_what_is_there(data):
    data.write("mixed/a.csv mixed/b.jsonl plain/part-0 plain/part-1")
    assert data.names("mixed", format="csv") == {"train": "a.csv"}
    assert [shard.format.name for shard in data.listing("plain", format="jsonl").splits["train"]] == ["jsonl"] * 2
