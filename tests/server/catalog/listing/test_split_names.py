import pytest

from riffle_server.recipe.splits import canonical_split


@pytest.mark.parametrize(
    ("files", "path", "expected"),
    [
        ("train.csv test.csv categories.json", ".", {"train": "train.csv", "test": "test.csv"}),
        ("train.csv val.csv", "*.csv", {"train": "train.csv", "validation": "val.csv"}),
        ("a.csv x_dev2.csv", ".", {"train": "a.csv", "validation": "x_dev2.csv"}),
        ("latest.csv interval.csv", ".", {"train": "interval.csv latest.csv"}),
        ("train/unit_test.csv Test/0.csv", ".", {"train": "train/unit_test.csv", "test": "Test/0.csv"}),
        ("human_eval/train.csv", ".", {"train": "human_eval/train.csv"}),
        ("env=test/a.csv", ".", {"train": "env=test/a.csv"}),
        ("split=test/a.csv", ".", {"test": "split=test/a.csv"}),
        ("train.csv test.csv", "test.csv", {"train": "test.csv"}),
        ("train.csv test.csv", ["train.csv", "test.csv"], {"train": "test.csv train.csv"}),
        ("train-0.csv test-0.csv", "test-*.csv", {"train": "test-0.csv"}),
        ("test-0.csv", "*.csv", {"test": "test-0.csv"}),
        ("train.csv test.csv", {"train": "."}, {"train": "train.csv"}),
        (
            "train.csv test.csv",
            {"train": "test.csv", "dev": "train.csv"},
            {"train": "test.csv", "validation": "train.csv"},
        ),
        ("a/0.csv b/0.csv", {"test": "a", "train": "b"}, {"train": "0.csv", "test": "test/0.csv"}),
        ("c4-train.00000-of-00001.json.gz", ".", {"train": "c4-train.00000-of-00001.json.gz"}),
        ("part-00000-of-00001.pq", ".", {"train": "part-00000-of-00001.pq"}),
        (
            "train-00000-of-00001-3fa9.pq extra-00000-of-00001.pq",
            ".",
            {"train": "train-00000-of-00001-3fa9.pq", "extra": "extra-00000-of-00001.pq"},
        ),
        (
            "train_sft-00000-of-00001.pq train_gen-00000-of-00001.pq",
            ".",
            {"train_sft": "train_sft-00000-of-00001.pq", "train_gen": "train_gen-00000-of-00001.pq"},
        ),
        (
            "s-1/train-00000-of-00001.pq s-10/train-00000-of-00001.pq",
            ".",
            {"train": "s-1/train-00000-of-00001.pq s-10/train-00000-of-00001.pq"},
        ),
    ],
)
def test_names_decide_splits_unless_files_are_named_outright(data, files, path, expected):
    data.write(files)
    assert data.names(path) == expected


def test_a_split_has_one_name():
    assert [canonical_split(name) for name in ("val", "Dev", "testing", "Other")] == [
        "validation",
        "validation",
        "test",
        "Other",
    ]
