"""Datasets as the Hugging Face hub lays them out give the rows and splits that `datasets` gives."""

import io
import json
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from riffle import RecipeError
from tests.cases.streams import lines_of, write
from tests.server.catalog.reading import Machine, advice

pytest.importorskip("datasets")
Image = pytest.importorskip("PIL.Image")


def splits(**patterns):
    return [{"split": name, "path": path} for name, path in patterns.items()]


def default(**keys):
    return [{"config_name": "default", **keys}]


TWO_CONFIGS = [
    {"config_name": name, "data_files": splits(train=f"{name}/train-*", test=f"{name}/test-*")} for name in ("de", "en")
]
PETS = "train/cat/1.png train/dog/2.png train/dog/3.png test/cat/4.png test/dog/5.png"

# The files, the configs of the card, and the keys of the source.
LAYOUTS = {
    "one_file": ("data.csv", None, {}),
    "file_names": ("train.jsonl test.jsonl my_valid_1.jsonl", None, {}),
    "folder_names": ("data/train/a.csv data/train/b.csv data/test/a.csv", None, {}),
    "sharded": (
        "data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet data/extra-00000-of-00001.parquet",
        None,
        {},
    ),
    "pushed": (
        "data/train-00000-of-00001.parquet data/test-00000-of-00001.parquet old/train-00000-of-00001.parquet",
        default(data_files=splits(train="data/train-*", test="data/test-*")),
        {},
    ),
    "named_files": (
        "corpus.jsonl holdout.jsonl",
        default(data_files=splits(train="corpus.jsonl", test="holdout.jsonl")),
        {},
    ),
    "card_in_yaml": ("a.csv b.csv", default(data_files=splits(train="a.csv", test="b.csv")), {}),
    "card_against_names": ("train.csv test.csv", default(data_files=splits(train="test.csv", test="train.csv")), {}),
    "one_pattern": ("a/x.csv a/test.csv a/_y.csv a/.z.csv a/deep/w.csv b.csv", default(data_files="a/*"), {}),
    "list_of_patterns": ("a/1.jsonl b/c/2.jsonl 3.jsonl", default(data_files=["a/*.jsonl", "b/**/*.jsonl"]), {}),
    "names_of_metadata": ("a/city.json a/state.json a/config.json", default(data_files="a/*.json"), {}),
    "dev_and_validation": (
        "1.csv 2.csv 3.csv 4.csv",
        default(data_files=splits(dev="1.csv", validation="2.csv", auxiliary_train=["3.csv", "4.csv"])),
        {},
    ),
    "chosen_config": ("de/train-0.csv de/test-0.csv en/train-0.csv en/test-0.csv", TWO_CONFIGS, {"config": "en"}),
    "default_config": (
        "de/train-0.csv de/test-0.csv en/train-0.csv en/test-0.csv",
        [TWO_CONFIGS[0], TWO_CONFIGS[1] | {"default": True}],
        {},
    ),
    "data_dir": ("v1/train.csv v2/train.csv v2/test.csv", default(data_dir="v2"), {}),
    "reader_options": ("a.csv", default(data_files="a.csv", sep="|", names=["left", "right"]), {}),
    "class_folders": (PETS, None, {}),
    "class_folders_in_a_card": (PETS, default(data_files=splits(train="test/**", test="train/**")), {}),
    "dropped_labels": (PETS, default(drop_labels=True), {}),
    "metadata_csv": (f"{PETS} train/metadata.csv test/metadata.csv", None, {"format": "files"}),
    "metadata_jsonl": ("a/1.png b/2.png metadata.jsonl", None, {"format": "files"}),
}

LOAD = """
import json, sys
import datasets

def plain(dataset):
    for row in dataset.with_format("arrow")[:].to_pylist():
        if "image" in row:
            row["file"] = row.pop("image")["path"].removeprefix(folder + "/")
        if "label" in row:
            row["class"] = dataset.features["label"].names[row["label"]]
        yield row

found = {}
for folder, config in json.loads(sys.argv[1]):
    found[folder] = {split: list(plain(each)) for split, each in datasets.load_dataset(folder, config).items()}
print(json.dumps(found))
"""


def write_layout(folder, names, configs):
    for number, name in enumerate(names.split()):
        path, rows = folder / name, [{"id": 10 * number + row, "text": f"in {name}"} for row in range(3)]
        if path.stem == "metadata":
            pictures = sorted(each.relative_to(path.parent).as_posix() for each in path.parent.rglob("*.png"))
            rows = [{"file_name": picture, "text": f"about {picture}"} for picture in pictures]
        content = io.BytesIO()
        if path.suffix == ".png":
            Image.new("L", (2, 2), number).save(content, "PNG")
        elif path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(rows), content)
        elif path.suffix == ".csv":
            lines = [rows[0].keys(), *(row.values() for row in rows)]
            delimiter = configs[0].get("sep", ",") if configs else ","
            content.write("".join(delimiter.join(map(str, line)) + "\n" for line in lines[delimiter != "," :]).encode())
        else:
            content.write(lines_of(rows).encode())
        write(path, content.getvalue())
    if folder.name == "card_in_yaml":
        write(folder / ".huggingface.yaml", yaml.dump({"configs": configs}))
        configs = default(data_files="*.csv")
    if configs:
        write(folder / "README.md", f"---\n{yaml.dump({'license': 'mit', 'configs': configs})}---\n# About\n")


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """The folder of all layouts, and what `datasets` gives for each."""
    root = tmp_path_factory.mktemp("hub")
    for name, (names, configs, _) in LAYOUTS.items():
        write_layout(root / name, names, configs)
    asked = json.dumps([(str(root / name), keys.get("config")) for name, (_, _, keys) in LAYOUTS.items()])
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(root / "home"), "USE_TORCH": "0"}
    result = subprocess.run([sys.executable, "-c", LOAD, asked], env=os.environ | offline, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[-2000:]
    return root, json.loads(result.stdout)


def unordered(rows):
    return sorted(json.dumps({key: row[key] for key in row if key != "bytes"}, sort_keys=True) for row in rows)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_rows_and_splits_of_load_dataset(hub, name):
    (root, expected), keys = hub, LAYOUTS[name][2]
    machine = Machine(root / name)
    found = {split: machine.read(split=split, **keys).rows for split in machine.splits(**keys)}
    assert {split: unordered(rows) for split, rows in found.items()} == {
        split: unordered(rows) for split, rows in expected[str(root / name)].items()
    }
    pictures = [row for rows in found.values() for row in rows if "file" in row]
    assert all(row["bytes"] == (root / name / row["file"]).read_bytes() for row in pictures)


def test_configs_with_no_default_are_refused_with_a_fix(hub):
    machine = Machine(hub[0] / "chosen_config")
    with pytest.raises(RecipeError, match="several configs") as error:
        machine.read()
    assert [set(machine.read(**keys)["text"]) for keys in advice(error.value)] == [{"in de/train-0.csv"}]
