"""An open that fails still says which files were passed over, since that may be why."""

import pytest

import riffle
from tests.cases.streams import rows, write

BY_FILE = {"splits": {"train": 1, "validation": 1}, "split_by": {"column": "file"}}


@pytest.fixture
def photos(tmp_path):
    for number in range(12):
        write(tmp_path / "pets" / ("cat", "dog")[number % 2] / f"{number}.jpg", "x")
    write(tmp_path / "pets" / "labels.csv", "a,b\n1,2\n3,4\n")
    return {"path": str(tmp_path / "pets")}


@pytest.mark.parametrize(
    ("keys", "split"), [(BY_FILE, "train"), ({"decode": {"bytes": {"image": {}}}}, "train"), ({}, "validation")]
)
def test_an_error_names_the_images_that_a_stray_table_hid(photos, keys, split):
    with pytest.raises(riffle.RecipeError, match=r"Note: Passed over 12 images.*`format: files`") as raised:
        rows({"sources": [photos], **keys}, split=split)
    assert str(raised.value).count("Passed over") == 1


def test_the_advice_of_that_note_works(photos):
    recipe = {"sources": [photos | {"format": "files"}], **BY_FILE}
    assert sum(len(rows(recipe, split=split)) for split in ("train", "validation")) == 12
