"""Arrays as scientists store them. Each test follows the advice of the message that it provokes."""

import re

import h5py
import numpy as np
import pytest
import yaml

import riffle
from riffle_server.formats.arrays.hdf5 import Hdf5
from riffle_server.formats.arrays.npy import Npy
from riffle_server.formats.contract import check_format
from tests.cases.streams import batches, in_order, recipe_of, rows


def numbers(*shape, start=0):
    return np.arange(start, start + np.prod(shape, dtype=int)).reshape(shape)


def write_hdf5(path, datasets, **options):
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, **options)
    return path


def as_rows(**columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*(it.tolist() for it in columns.values()), strict=True)]


@pytest.fixture
def message(caplog):
    """What Riffle says about a path that is read with no option: its error, or else its warnings."""

    def read(path):
        caplog.clear()
        try:
            rows(recipe_of(path))
        except riffle.DataError as error:
            return str(error)
        return caplog.text

    return read


@pytest.fixture
def follow(caplog):
    """The rows under the option that a message offers. Stating it must end the warning."""

    def read(path, text, option, **options):
        advice = yaml.safe_load(re.search(f"`({option}: .*?)`", text)[1])
        caplog.clear()
        found = in_order(recipe_of(path, {"format": advice}), **options)
        assert "format's option" not in caplog.text
        return found

    return read


def test_a_dataset_of_another_length_is_named_with_two_ways_to_go_on(tmp_path, message, follow):
    camera, action = numbers(30, 16, 16), numbers(150, 2)
    path = write_hdf5(tmp_path / "episode.h5", {"camera": camera, "action": action})

    assert re.search(r"episode\.h5: Left out.*: action\.", text := message(path))
    assert follow(path, text, "datasets") == as_rows(camera=camera)
    assert follow(path, text, "sample") == [{"camera": camera.tolist(), "action": action.tolist()}]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_that_is_one_sample_is_read_as_one(tmp_path, message, follow, save):
    samples = [
        {"image": np.asfortranarray(numbers(12, 8, 8, start=n)), "mask": numbers(8, 8, start=n), "label": np.int64(n)}
        for n in range(3)
    ]
    for n, sample in enumerate(samples):
        save(tmp_path / f"{n}.npz", **sample)

    assert re.search(r"0\.npz and 2 more: Left out.*: label, mask\.", text := message(tmp_path))
    assert follow(tmp_path, text, "sample") == [{name: it.tolist() for name, it in each.items()} for each in samples]


def test_files_that_are_samples_may_differ_in_shape_and_hold_single_values(tmp_path):
    for n in (2, 3):
        write_hdf5(tmp_path / f"{n}.h5", {"x": numbers(n, 2), "name": f"scan {n}", "empty": numbers(0, 2)})
        np.save(tmp_path / f"{n}.npy", numbers(n, 2))
    as_files = {"format": {"sample": "file"}}

    found = in_order(recipe_of(tmp_path / "*.h5", as_files))
    assert found == [{"x": numbers(n, 2).tolist(), "name": f"scan {n}", "empty": []} for n in (2, 3)]
    assert in_order(recipe_of(tmp_path / "*.npy", as_files)) == [{"array": numbers(n, 2).tolist()} for n in (2, 3)]


@pytest.mark.parametrize("test_rows", [20, 5])
def test_groups_that_are_splits_are_not_columns(tmp_path, message, follow, test_rows):
    x, y, held_out = numbers(20, 3), numbers(20), numbers(test_rows, 3, start=1000)
    path = write_hdf5(tmp_path / "a.h5", {"train/x": x, "train/y": y, "test/x": held_out, "test/y": held_out[:, 0]})

    assert "look like splits" in (text := message(path))
    assert follow(path, text, "groups") == as_rows(x=x, y=y, __group__=np.array(["train"] * 20))


def test_arrays_that_are_named_for_splits_are_not_columns(tmp_path, message, follow):
    np.savez(tmp_path / "a.npz", x_train=numbers(6, 2), y_train=numbers(6), x_test=numbers(6, 2), y_test=numbers(6))
    assert follow(tmp_path, message(tmp_path), "arrays") == as_rows(x_train=numbers(6, 2), y_train=numbers(6))


@pytest.mark.parametrize("lengths", [(4, 4, 4), (4, 0, 7)])
@pytest.mark.parametrize("layout", [{}, {"compression": "gzip"}, {"compression": "lzf"}], ids=str)
def test_groups_that_are_episodes_come_in_turn(tmp_path, message, follow, lengths, layout):
    episodes = {
        f"data/demo_{n}": numbers(length, 2, start=100 * n) for n, length in zip((1, 2, 10), lengths, strict=True)
    }
    datasets = {f"{group}/{name}": it for group, it in episodes.items() for name in ("actions", "obs/state")}
    path = write_hdf5(tmp_path / "a.h5", datasets, **layout)

    assert "look like episodes" in (text := message(path))
    assert follow(path, text, "groups") == [
        {"actions": step, "obs/state": step, "__group__": group}
        for group, it in episodes.items()
        for step in it.tolist()
    ]
    whole = in_order(recipe_of(path, {"format": {"groups": "data/*", "sample": "group", "datasets": "actions"}}))
    assert whole == [{"actions": it.tolist(), "__group__": group} for group, it in episodes.items()]


def test_groups_that_differ_are_widened_and_what_some_lack_is_named(tmp_path, caplog):
    path = write_hdf5(tmp_path / "a.h5", {"a/x": np.int8([1]), "b/x": np.int32([70_000]), "b/reward": [0.5]})
    texts = write_hdf5(tmp_path / "b.h5", {"a/task": "lift", "a/words": ["up", "now"]})
    assert in_order(recipe_of(texts, {"format": {"groups": "*", "sample": "group"}})) == [
        {"task": "lift", "words": ["up", "now"], "__group__": "a"}
    ]
    assert in_order(recipe_of(path, {"format": {"groups": "*"}})) == [
        {"x": 1, "reward": None, "__group__": "a"},
        {"x": 70_000, "reward": 0.5, "__group__": "b"},
    ]
    assert "Only some groups have reward" in caplog.text


@pytest.mark.parametrize("options", [{"groups": "b"}, {"datasets": "b/x"}])
def test_a_sound_file_that_lacks_what_an_option_names_is_not_skipped(tmp_path, options):
    write_hdf5(tmp_path / "0.h5", {"a/x": [1]})
    write_hdf5(tmp_path / "1.h5", {"b/x": [2]})
    with pytest.raises(riffle.DataError, match=r"0\.h5 has no .*It has: a"):
        rows(recipe_of(tmp_path, {"format": options}, on_error="skip"))


@pytest.mark.parametrize("shape", [(6, 2), (6, 3), (6,)])
@pytest.mark.parametrize("names", [("clean.npy", "noisy.npy"), ("clean/0.npy", "noisy/0.npy")])
def test_files_with_equal_rows_are_offered_as_columns(tmp_path, message, follow, names, shape):
    clean, noisy = numbers(6, 2), numbers(*shape, start=100)
    for name, values in zip(names, (clean, noisy), strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, values)
    assert follow(tmp_path, message(tmp_path), "files") == as_rows(clean=clean, noisy=noisy)


def test_numbered_shards_and_a_stated_column_get_no_such_offer(tmp_path, message, caplog):
    for name in ("part-0.npy", "part-1.npy"):
        np.save(tmp_path / name, numbers(6, 2))
    assert "option" not in message(tmp_path)
    np.save(tmp_path / "more-0.npy", numbers(6, 2))
    np.save(tmp_path / "more-1.npy", numbers(6, 2))
    assert len(rows(recipe_of(tmp_path, {"format": {"column": "x"}}))) == 24
    assert "option" not in caplog.text


def test_files_side_by_side_keep_their_rows_together_and_their_splits_apart(tmp_path):
    for split, start in (("train", 0), ("test", 1000)):
        np.save(tmp_path / f"X_{split}.npy", numbers(50, 1, start=start).repeat(10_000, 1))
        np.save(tmp_path / f"y_{split}.npy", numbers(50, start=start))
    source = {"format": {"name": "npy", "files": {"x": "X_*.npy", "label": "y_*.npy"}}}

    for split, start, shuffle in (("train", 0, True), ("train", 0, {"window": "all"}), ("test", 1000, True)):
        (batch,) = batches(recipe_of(tmp_path, source, shuffle=shuffle), split=split)
        assert sorted(batch["label"]) == list(range(start, start + 50))
        assert (batch["x"] == batch["label"][:, None]).all()


def test_a_file_that_lacks_its_other_half_or_its_rows_is_named(tmp_path):
    recipe = recipe_of(tmp_path, {"format": {"files": {"x": "x*.npy", "y": "y*.npy"}}})
    np.save(tmp_path / "x0.npy", numbers(3))
    with pytest.raises(riffle.DataError, match=r"x0\.npy lacks .*y0\.npy"):
        rows(recipe)
    np.save(tmp_path / "y0.npy", numbers(4))
    with pytest.raises(riffle.DataError, match=r"3 in .*x0\.npy, 4 in .*y0\.npy"):
        rows(recipe)
    np.save(tmp_path / "y0.npy", numbers(3))
    np.save(tmp_path / "y1.npy", numbers(3))
    with pytest.raises(riffle.DataError, match=r"y1\.npy is not named x\*\.npy"):
        rows(recipe)


def test_the_options_keep_the_contract_of_formats(tmp_path):
    x, y = numbers(5, 2), numbers(5)
    path = write_hdf5(tmp_path / "a.h5", {"a/x": x, "b/x": x[:2]})
    groups = np.array([*"aaaaabb"])
    check_format(Hdf5({"groups": "*"}), path, as_rows(x=np.concatenate([x, x[:2]]), __group__=groups))
    check_format(Hdf5({"sample": "file"}), path, [{"a/x": x, "b/x": x[:2]}])
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", y)
    check_format(Npy({"files": {"x": "x.npy", "y": "y.npy"}}), tmp_path / "x.npy", as_rows(x=x, y=y))
    check_format(Npy({"sample": "file"}), tmp_path / "x.npy", [{"array": x}])
