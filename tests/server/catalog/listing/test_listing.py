import fsspec
import pytest

from riffle import RecipeError
from riffle_server.storage.access import Storage
from tests.server.catalog.helpers import listing_of


def test_an_option_that_the_format_lacks_is_told_with_its_place(data):
    data.write("a.parquet")
    with pytest.raises(RecipeError, match=r"sources\[0\]: format parquet has no option 'colour'"):
        data.listing(format={"colour": 1})


def test_a_long_manifest_in_a_store_takes_few_requests(tmp_path, monkeypatch):
    store, base = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    store.pipe({f"{base}/{number}{suffix}": b"x" for number in range(200) for suffix in (".idx", ".bin")})
    store.pipe_file(f"{base}/manifest.txt", "\n".join(map(str, range(200))).encode())
    requests = []
    for method in ("stat", "is_folder"):
        original = getattr(Storage, method)
        monkeypatch.setattr(
            Storage, method, lambda self, path, call=original: requests.append(path) or call(self, path)
        )

    assert len(listing_of("manifest.txt", base).splits["train"]) == 200
    assert len(requests) < 40
    store.rm(base, recursive=True)


@pytest.mark.parametrize(
    ("folder", "counts"),
    [
        ("nlp/banking77", {"train": 1, "test": 1}),
        ("nlp/gsm8k", {"train": 1, "test": 1}),
        ("nlp/gap", {"development": 1, "validation": 1, "test": 1}),
        ("nlp/xcopa", {"validation": 3, "test": 3}),
        ("nlp/blimp", {"train": 12}),
        ("text/tinyshakespeare/input.txt", {"train": 1}),
        ("megatron", {"train": 2}),
        ("mds/naive", {"train": 2}),
        ("hdf5", {"train": 5}),
        ("webdataset", {"train": 3}),
    ],
)
def test_real_folders_give_their_splits(shared_data, folder, counts):
    assert {split: len(shards) for split, shards in listing_of(str(shared_data / folder)).splits.items()} == counts
