"""Pins the order, crops and flips under `load` and `decode`, and their checkpoints. If one fails, fix the code.

`python -m tests.golden.test_media` adds the entries that media.json lacks, and never replaces one.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

import riffle
from riffle._wire.checkpoint import decode
from tests.cases.streams import write, write_jsonl
from tests.media.data import coordinates, image_file
from tests.promises.checkers import take

pytestmark = pytest.mark.usefixtures("private_server")

RECORDED = Path(__file__).with_name("media.json")
CASES = {
    "random": {"size": 32, "crop": "random", "flip": True},
    "random_wide": {"size": [24, 48], "crop": "random"},
    "center": {"size": 32},
    "none": {"size": 32, "crop": "none", "flip": True},
}


def write_data(folder):
    for row in range(9):
        write(folder / "files" / f"{row}.png", image_file(coordinates(20 * row, 40 + 9 * row, 120 - 8 * row)))
    write(folder / "files" / "9.png", b"not an image")
    write_jsonl(folder / "rows.jsonl", [{"file": f"{row}.png"} for row in range(10)])
    return folder


def open_stream(folder, name, resume=None):
    source = {
        "name": "a",
        "path": str(folder / "rows.jsonl"),
        "load": {"x": "file"},
        "load_root": str(folder / "files"),
    }
    recipe = {"sources": [source], "seed": 11, "decode": {"x": {"image": CASES[name]}}, "on_bad_sample": "filler"}
    return riffle.Stream(recipe, 4, resume=resume)


def corners(stream):
    """Two pixels tell the row, the crop and the flip. Their lowest bit may depend on the processor."""
    return [image[[0, -1], [0, -1]].ravel().tolist() for batch in take(stream, 4) for image in batch["x"]]


def entry_of(folder, name):
    with open_stream(folder, name) as stream:
        return {"start": corners(stream), "checkpoint": stream.checkpoint(), "then": corners(stream)}


@pytest.mark.parametrize("name", CASES)
def test_the_crops_and_their_checkpoint_are_as_recorded(tmp_path, name):
    entry, found = json.loads(RECORDED.read_text())[name], entry_of(write_data(tmp_path), name)
    np.testing.assert_allclose(found["start"] + found["then"], entry["start"] + entry["then"], atol=1)
    assert decode(found["checkpoint"]).order_version == 2
    with open_stream(tmp_path, name, entry["checkpoint"]) as stream:
        np.testing.assert_allclose(corners(stream), entry["then"], atol=1)


if __name__ == "__main__":
    entries = json.loads(RECORDED.read_text()) if RECORDED.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        entries |= {name: entry_of(write_data(Path(folder)), name) for name in CASES if name not in entries}
    RECORDED.write_text(
        "{\n" + ",\n".join(f'  "{name}": {json.dumps(each)}' for name, each in entries.items()) + "\n}\n"
    )
