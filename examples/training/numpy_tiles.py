"""Fits a linear classifier with NumPy alone.

python numpy_tiles.py runs/numpy
"""

import sys
from pathlib import Path

import numpy as np

import riffle


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    weights, checkpoint = np.zeros((3 * 8 * 8, 3)), None
    if (latest := folder / "latest.npz").exists():
        with np.load(latest) as saved:
            weights, checkpoint = saved["weights"], str(saved["checkpoint"])

    with riffle.Stream("tiles.yaml", batch_size=16, resume=checkpoint) as stream:
        while stream.epoch < 3:
            for batch in stream:
                inputs = batch["image"].reshape(-1, 3 * 8 * 8)
                errors = inputs @ weights - np.eye(3)[batch["label"]]
                weights -= 0.01 * inputs.T @ errors / len(inputs)
            print(f"epoch {stream.epoch}: mean squared error {np.mean(errors**2):.3f}")
            np.savez(folder / "partial.npz", weights=weights, checkpoint=stream.checkpoint())
            (folder / "partial.npz").replace(latest)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
