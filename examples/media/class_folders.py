"""Fits a linear classifier on random crops from class folders. A second run goes on from the last finished epoch.

python make_data.py
python class_folders.py runs/fruit 3
"""

import sys
from pathlib import Path

import numpy as np

import riffle


def features(batch):
    images = batch["bytes"]  # uint8, of shape (samples, 32, 32, 3)
    return images.reshape(len(images), -1) / 255 - 0.5


def main(folder, epochs):
    folder.mkdir(parents=True, exist_ok=True)
    weights, checkpoint = np.zeros((32 * 32 * 3, 3)), None
    if (latest := folder / "latest.npz").exists():
        with np.load(latest) as saved:
            weights, checkpoint = saved["weights"], str(saved["checkpoint"])

    with riffle.Stream("fruit.yaml", batch_size=16, resume=checkpoint) as stream:
        while stream.epoch < epochs:
            for batch in stream:
                inputs = features(batch)
                weights -= 0.002 * inputs.T @ (inputs @ weights - np.eye(3)[batch["label"]]) / len(inputs)
            np.savez(folder / "partial.npz", weights=weights, checkpoint=stream.checkpoint())
            (folder / "partial.npz").replace(latest)

    with riffle.Stream("fruit.yaml", batch_size=16, split="val", evaluation=True) as stream:
        hits = np.concatenate([(features(batch) @ weights).argmax(axis=1) == batch["label"] for batch in stream])
    print(f"accuracy {hits.mean():.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
