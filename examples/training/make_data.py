"""Writes the toy data that the recipes in this folder read, into ./data."""

import json
from pathlib import Path

import h5py
import numpy as np

random = np.random.default_rng(0)
data = Path("data")
data.mkdir(exist_ok=True)

# Documents of tokens that count up or down, each closed by a 0.
for name, stride in [("up", 1), ("down", -1)]:
    documents = [
        [*(random.integers(255) + stride * np.arange(random.integers(5, 60))) % 255 + 1, 0] for _ in range(200)
    ]
    np.concatenate(documents).astype(np.uint16).tofile(data / f"{name}.bin")

pairs = random.integers(1000, size=(80, 2)).tolist()
words = ["".join(random.choice(list("abcdefgh"), 6)) for _ in range(24)]
tasks = {
    "sums": [{"a": a, "b": b, "sum": a + b} for a, b in pairs],
    "words": [{"word": word, "backwards": word[::-1]} for word in words],
}
for name, rows in tasks.items():
    (data / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

for shard in range(2):
    labels = random.integers(3, size=60)
    images = random.normal(size=(60, 3, 8, 8)).astype(np.float32)
    images[np.arange(60), labels] += 1  # the label is the brightest channel
    with h5py.File(data / f"tiles-{shard}.h5", "w") as file:
        file["image"], file["label"] = images, labels
