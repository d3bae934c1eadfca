import json
import lzma

import h5py
import pytest

from riffle._wire.checkpoint import decode
from riffle_server.run.versions import _VERSION_1_FORMATS
from tests.cases.streams import batches, recipe_of, write


@pytest.mark.parametrize(
    ("file", "choice", "version"),
    [
        ("a.h5", {"datasets": "a"}, 1),
        ("a.h5", {"groups": "a"}, 2),
        ("a.h5", {"name": "hdf5", "sample": "file"}, 2),
        ("a.jsonl", {"encoding": "utf-8"}, 1),
        ("a.jsonl", {"as_json": ["n"]}, 2),
        ("a.jsonl.xz", None, 2),
        ("0.png", {"name": "files"}, 2),
    ],
    ids=str,
)
def test_a_checkpoint_names_order_version_2_only_if_the_format_needs_it(
    tmp_path, private_server, file, choice, version
):
    with h5py.File(tmp_path / "a.h5", "w") as root:
        root["a/x"] = [1, 2]
    write(tmp_path / "a.jsonl", '{"n": 1}\n')
    write(tmp_path / "a.jsonl.xz", lzma.compress(b'{"n": 1}\n'))
    write(tmp_path / "0.png", b"an image")
    (batch,) = batches(recipe_of(tmp_path / file, {"format": choice}))
    assert decode(batch.checkpoint).order_version == version


def test_the_formats_of_version_1_are_those_of_the_release(release):
    program = (
        "import json; from riffle_server.formats.registry import BUILT_IN, format_class\n"
        "print(json.dumps({name: ' '.join(format_class(name).option_names) for name in BUILT_IN}))"
    )
    assert json.loads(release.python(program)) == _VERSION_1_FORMATS
