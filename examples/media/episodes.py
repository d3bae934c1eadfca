"""Learns from clips of frames which way a lamp's knob was turned. A second run goes on from the last finished epoch.

python make_data.py
python episodes.py runs/episodes 3
"""

import sys
from pathlib import Path

import numpy as np

import riffle


def features(batch):
    """How much brighter each frame is than its clip."""
    brightness = batch["frames"].mean(axis=(2, 3, 4)) / 16  # from uint8 of shape (clips, 4, 16, 16, 3)
    return brightness - brightness.mean(axis=1, keepdims=True)


def main(folder, epochs):
    folder.mkdir(parents=True, exist_ok=True)
    weights, checkpoint = np.zeros(4), None
    if (latest := folder / "latest.npz").exists():
        with np.load(latest) as saved:
            weights, checkpoint = saved["weights"], str(saved["checkpoint"])

    with riffle.Stream("episodes.yaml", batch_size=16, resume=checkpoint) as stream:
        while stream.epoch < epochs:
            for batch in stream:
                inputs, actions = features(batch), batch["action"][:, 0]
                weights -= 0.1 * inputs.T @ (inputs @ weights - actions) / len(inputs)
            np.savez(folder / "partial.npz", weights=weights, checkpoint=stream.checkpoint())
            (folder / "partial.npz").replace(latest)

    with riffle.Stream("episodes.yaml", batch_size=16, split="validation", evaluation=True) as stream:
        hits = [(np.sign(features(batch) @ weights) == batch["action"][:, 0])[batch.valid] for batch in stream]
    print(f"validation accuracy {np.concatenate(hits).mean():.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
