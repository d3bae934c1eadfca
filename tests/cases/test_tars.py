"""Tars as `tar` packs a folder: no member is parted from its sample, or left out, in silence."""

import os
import subprocess

import pytest

from riffle import DataError
from tests.support.streamed import advice, recipe_for, streamed

pytestmark = pytest.mark.usefixtures("private_server")

APART = ["0.jpg", "1.jpg", "0.txt", "1.txt"]


def packed(folder, names, *flags):
    """Each file that does not exist yet holds its own name."""
    for name in names:
        if not os.path.lexists(path := folder / name):
            path.parent.mkdir(exist_ok=True)
            path.write_text(path.name)
    subprocess.run(["tar", "-cf", "a.tar", *flags, *names], cwd=folder, check=True)
    return folder / "a.tar"


def joined(keys):
    return [{"__key__": key, "jpg": f"{key}.jpg".encode(), "txt": f"{key}.txt"} for key in keys]


def test_members_that_lie_apart_are_a_question_whose_advice_joins_them(tmp_path):
    path = packed(tmp_path, APART)
    with pytest.raises(DataError, match=r"a\.tar, key '0'") as error:
        streamed(path, on_error="skip")
    assert streamed(path, format=advice(error.value, "group")) == (joined("01"), [])
    rows, warnings = streamed(path, format={"group": "adjacent"})
    assert (len(rows), warnings) == (4, [])


def test_images_and_captions_in_folders_of_their_own_warn_and_the_advice_joins_them(tmp_path):
    path = packed(tmp_path, ["images/0.jpg", "images/1.jpg", "captions/0.txt", "captions/1.txt"])
    [warning] = streamed(path).warnings
    assert streamed(path, format=advice(warning, "group")) == (joined("01"), [])


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_links_warn_and_the_advice_packs_their_content(tmp_path, link):
    (tmp_path / "0.txt").write_text("same")
    link(tmp_path / "0.txt", tmp_path / "1.txt")
    rows, [warning] = streamed(path := packed(tmp_path, sorted(APART)))
    assert [row["txt"] for row in rows] == ["same", None]
    assert streamed(path, format=advice(warning, "other_members")) == (rows, [])
    flags = warning.split("`")[1].split()[1:]
    rows, warnings = streamed(packed(tmp_path, sorted(APART), *flags))
    assert ([row["txt"] for row in rows], warnings) == (["same", "same"], [])


@pytest.mark.parametrize(
    ("name", "warns"), [("IMG0002", True), (".jpg", True), ("._0.jpg", False), (".DS_Store", False)]
)
def test_files_that_belong_to_no_sample_warn_unless_macos_added_them(tmp_path, name, warns):
    rows, warnings = streamed(packed(tmp_path, [name, "0.jpg", "0.txt"]))
    assert (rows, len(warnings)) == (joined("0"), warns)


def test_a_checkpoint_of_the_release_resumes_with_its_half_empty_rows_and_warns(tmp_path, release):
    path = packed(tmp_path, APART)
    first, *rest = release.read(recipe_for(path), batch_size=1)
    rows, [warning] = streamed(path, resume=first["checkpoint"])
    assert [row["txt"] for row in rows] == [batch["columns"]["txt"][0] for batch in rest] == [None, "0.txt", "1.txt"]
    assert "`group: key`" in warning
