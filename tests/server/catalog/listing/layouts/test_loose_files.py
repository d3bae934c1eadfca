import json
import os
import subprocess

import pytest

from riffle import CheckpointError, DataError, RecipeError
from tests.cases.streams import write
from tests.server.catalog.reading import Machine, advice
from tests.support.servers import RIFFLE


@pytest.fixture
def files(tmp_path):
    """Each file holds its own name."""

    def write_files(names, modified=1000):
        for name in names.split() if isinstance(names, str) else names:
            os.utime(write(tmp_path / name, name), (modified, modified))

    return write_files


def labels(reading):
    return {row["file"]: (row["class"], row["label"]) for row in reading.rows}


def test_a_folder_of_images_gives_files_bytes_classes_and_labels(files, machine):
    files("dog/1.JPG dog/puppies/2.png Zebra/1.jpg cat/é.jpg README.md .DS_Store config.json")
    reading = machine.read()
    assert sorted(reading.rows, key=lambda row: row["file"]) == [
        {"file": name, "bytes": name.encode(), "class": name.split("/")[0], "label": label}
        for name, label in [("Zebra/1.jpg", 0), ("cat/é.jpg", 1), ("dog/1.JPG", 2), ("dog/puppies/2.png", 2)]
    ]
    assert reading.notes == ()
    assert machine.read(format={"classes": False}).snapshot.schema.names == ["file", "bytes"]


@pytest.mark.parametrize(
    "keys",
    [
        {"path": "pets"},
        {"path": "."},
        {"path": "pets/*/*.wav"},
        {"path": ["pets/cat", "pets/dog"]},
        {"path": "manifest.txt", "format": "files"},
    ],
)
def test_every_form_of_path_gives_the_same_labels(tmp_path, files, machine, keys):
    files("pets/cat/1.wav pets/dog/2.wav")
    write(tmp_path / "manifest.txt", "pets/cat/1.wav\npets/dog/2.wav")
    rows = machine.read(**keys).rows
    assert {row["bytes"]: row["label"] for row in rows} == {b"pets/cat/1.wav": 0, b"pets/dog/2.wav": 1}


@pytest.mark.parametrize(
    ("names", "path", "expected"),
    [
        ("train/a/1.png train/b/2.png val/b/3.png", ".", {"train": [0, 1], "validation": [1]}),
        ("a/train/1.png b/train/2.png b/test/3.png", ".", {"train": [0, 1], "test": [1]}),
        ("seg_train/a/1.png seg_train/b/2.png seg_test/b/3.png", ".", {"train": [0, 1], "test": [1]}),
        ("x/a/1.png x/b/2.png y/b/3.png", {"train": "x", "test": "y"}, {"train": [0, 1], "test": [1]}),
        ("train/bus/1.png train/train/2.png test/train/3.png", ".", {"train": [0, 1], "test": [1]}),
        ("train/bullet_train/1.png train/cat/2.png train/test_tube/3.png", "train", {"train": [0, 1, 2]}),
        ("a/train_1.png b/train_2.png b/test_3.png", ".", {"train": [0, 1], "test": [1]}),
    ],
)
def test_splits_come_from_folders_or_names_and_share_their_labels(files, machine, names, path, expected):
    files(names)
    assert machine.by_split("label", path) == expected
    assert machine.read(path).notes == ()


def test_a_folder_that_may_be_a_split_or_a_class_is_a_question(files, machine):
    files("bus/1.png train/2.png")
    with pytest.raises(RecipeError, match="train/ may be a split or a class") as error:
        machine.read()
    as_class, as_split = advice(error.value)
    assert labels(machine.read(**as_class)) == {"bus/1.png": ("bus", 0), "train/2.png": ("train", 1)}
    assert machine.read(**as_split)["file"] == ["2.png"]


def test_held_out_folders_never_become_classes(files, machine):
    files("train/1.png test/2.png extra/3.png")
    assert machine.by_split("file") == {"train": ["train/1.png"], "test": ["test/2.png"]}
    assert "lie in no split's folder: extra/3.png" in machine.read().notes[0]
    assert machine.read({"train": "."})["file"] == ["train/1.png"]
    assert machine.read({"train": "train", "test": "test"}).notes == ()


def test_classes_that_training_lacks_move_none_of_its_labels(files, machine):
    files("train/b/1.png train/c/2.png val/a/3.png val/c/4.png test/5.png")
    assert labels(machine.read()) == {"train/b/1.png": ("b", 0), "train/c/2.png": ("c", 1)}
    assert labels(machine.read(split="val")) == {"val/a/3.png": ("a", 2), "val/c/4.png": ("c", 1)}
    assert labels(machine.read(split="test")) == {"test/5.png": (None, None)}
    assert ["`format: {classes: [...]}`" in note for note in machine.read().notes] == [True, True]

    stated = machine.read(split="val", format={"classes": ["a", "b", "c"]})
    assert (sorted(stated["label"]), stated.notes) == ([0, 2], ())
    with pytest.raises(RecipeError, match="`classes` lacks: a"):
        machine.read(format={"classes": ["b", "c"]})


def test_other_files_are_rows_only_where_the_source_asks(files, machine):
    files("pictures/1.jpg pictures/1.xml papers/a.pdf papers/b.pdf papers/LICENSE")
    assert machine.read("pictures")["file"] == ["1.jpg"]
    assert "not images, sounds or videos: 1.xml" in machine.read("pictures").notes[0]
    both = machine.read("pictures", format={"name": "files", "suffixes": [".jpg", ".xml"]})
    assert (sorted(both["file"]), both.notes) == (["1.jpg", "1.xml"], ())

    with pytest.raises(RecipeError, match=r"cannot be told.*files"):
        machine.read("papers")
    assert sorted(machine.read("papers", format="files")["file"]) == ["a.pdf", "b.pdf"]


def test_a_table_among_images_is_still_the_data_and_a_warning_offers_the_images(tmp_path, files, machine):
    files("1.jpg 2.jpg")
    write(tmp_path / "metadata.csv", "file_name,text\n1.jpg,one\n2.jpg,two\n")
    reading = machine.read()
    assert reading["file_name"] == ["1.jpg", "2.jpg"]
    as_files, as_table = (machine.read(**keys) for keys in advice(reading.notes[0]))
    assert (sorted(as_files["bytes"]), as_files.notes) == ([b"1.jpg", b"2.jpg"], ())
    assert (as_table.rows, as_table.notes) == (reading.rows, ())


def test_every_block_mixes_the_classes_and_a_new_file_changes_one_shard(tmp_path, files, machine):
    for number in range(3000):
        write(tmp_path / f"class-{number // 300}" / f"{number}.png", bytes(3000))
    before = machine.read()
    blocks = list(before.blocks())
    assert len({row["file"] for block in blocks for row in block}) == 3000
    assert len(blocks) > 8
    assert all(len({row["label"] for row in block}) == 10 for block in blocks if len(block) > 150)

    files("class-0/new.png")
    old, new = ({name for name, *_ in each.snapshot.shard_facts} for each in (before, machine.read()))
    assert len(old) > 1
    assert len(old - new) == 1


def test_splits_that_a_new_file_would_move_get_a_warning_whose_key_holds_them(files, machine):
    files(f"{number}.png" for number in range(40))
    shares = {"splits": {"train": 1, "test": 1}}
    by_column = shares | {"split_by": {"column": "file"}}
    assert "`split_by: {column: file}`" in machine.read(**shares).notes[0]
    assert machine.read(**shares, expect={"rows": 40}).notes == machine.read(**by_column).notes == ()

    before = [set(machine.read(**keys)["file"]) for keys in (shares, by_column)]
    files("new.png")
    after = [set(machine.read(split="test", **keys)["file"]) for keys in (shares, by_column)]
    assert [trained.isdisjoint(held_out) for trained, held_out in zip(before, after, strict=True)] == [False, True]


def test_without_a_shuffle_files_come_in_the_order_of_their_names(files, machine):
    names = [f"{number:02}.png" for number in range(30)]
    files(names)
    assert machine.read(shuffle=False)["file"] == names


def test_a_run_resumes_on_the_files_that_it_began_with(tmp_path, files, machine):
    files("b/1.png c/2.png c/3.png")
    before = machine.read()
    files("a/4.png b/0.png", modified=2000)
    assert Machine(tmp_path).read(pin=before.pin).rows == before.rows

    write(tmp_path / "b/1.png", "another picture")
    with pytest.raises(DataError, match=r"b/1\.png has changed"):
        list(before.blocks())
    with pytest.raises(CheckpointError, match="does not hold the data"):
        machine.read(pin=before.pin)


def test_names_with_accents_are_read_under_an_ascii_locale(tmp_path, files):
    files("d/é.png")
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    printed = subprocess.check_output([RIFFLE, "peek", tmp_path / "d"], env=os.environ | locale)
    assert json.loads(printed)["file"] == "é.png"


def test_a_copy_on_s3_is_the_same_snapshot(tmp_path, files, machine, s3):
    files("d/a/1.png d/b/2.png")
    here, there = machine.read("d"), machine.read(s3.upload(tmp_path / "d"), storage=s3.options)
    assert (there.rows, there.pin) == (here.rows, here.pin)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"path": [".", "a"]}, "a/1.png is listed twice"),
        ({"format": {"classes": "a"}}, "`classes` of format files is 'a'"),
        ({"format": {"suffixes": [".gif"]}}, "holds no files to read"),
        ({"format": {"name": "files", "labels": False}}, "no option 'labels'"),
    ],
)
def test_a_wrong_source_is_refused(files, machine, keys, message):
    files("a/1.png")
    with pytest.raises(RecipeError, match=message):
        machine.read(**keys)
