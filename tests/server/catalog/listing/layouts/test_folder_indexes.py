import json

import pytest

from riffle import DataError


def mds_index(*basenames, zipped=False):
    shards = [
        {
            "format": "mds",
            "raw_data": {"basename": name, "bytes": 3},
            "zip_data": {"basename": f"{name}.zstd"} if zipped else None,
        }
        for name in basenames
    ]
    return json.dumps({"shards": shards, "version": 2})


def test_a_saved_dataset_gives_only_the_files_of_its_state(data):
    data.write("dataset_dict.json", json.dumps({"splits": ["train", "dev", "hard"]}))
    for split in ("train", "dev", "hard"):
        data.write(f"{split}/0.arrow {split}/old.arrow {split}/cache-0123456789abcdef.arrow {split}/dataset_info.json")
        data.write(f"{split}/state.json", json.dumps({"_data_files": [{"filename": "0.arrow"}]}))
    assert data.names() == {"train": "train/0.arrow", "validation": "dev/0.arrow", "hard": "hard/0.arrow"}
    assert data.names("hard") == {"train": "0.arrow"}


def test_an_mds_shard_counts_once_and_must_be_there(data):
    data.write("index.json", mds_index("0/a.mds", "1/a.mds", "1/b.mds", zipped=True))
    data.write("0/index.json", mds_index("a.mds", zipped=True))
    data.write("0/a.mds 0/a.mds.zstd 1/a.mds.zstd 1/b.mds.zstd", "mds")
    data.write("1/b.mds", "m")  # half unpacked
    assert data.names() == data.names("index.json") == {"train": "0/a.mds 1/a.mds.zstd 1/b.mds.zstd"}
    assert data.names("0/*.mds*") == {"train": "a.mds"}

    (data.folder / "1/a.mds.zstd").unlink()
    with pytest.raises(DataError, match=r"1/a.mds.zstd is missing, but .*index.json lists it"):
        data.listing()
    data.write("index.json", mds_index("0/a.mds")[:-20])
    with pytest.raises(DataError, match=r"index\.json is damaged"):
        data.listing()
