"""Learns words from a manifest of clips, in batches of one length. A second run goes on from the last finished epoch.

python make_data.py
python speech.py runs/speech 3
"""

import sys
from pathlib import Path

import numpy as np

import riffle

WORDS = ["do", "mi", "sol"]
FRAME = 400  # 25 ms


def features(batch):
    """The mean spectrum of each clip's frames, without its padding."""
    waves, is_real = batch.padded("audio")  # float32 and bool, of shape (samples, longest)
    length = waves.shape[1] // FRAME * FRAME
    frames, is_whole = waves[:, :length].reshape(len(waves), -1, FRAME), is_real[:, FRAME - 1 : length : FRAME]
    return np.abs(np.fft.rfft(frames)).mean(axis=1, where=is_whole[..., None]) / 100


def main(folder, epochs):
    folder.mkdir(parents=True, exist_ok=True)
    weights, checkpoint = np.zeros((FRAME // 2 + 1, len(WORDS))), None
    if (latest := folder / "latest.npz").exists():
        with np.load(latest) as saved:
            weights, checkpoint = saved["weights"], str(saved["checkpoint"])

    with riffle.Stream("speech.yaml", batch_size=32, resume=checkpoint) as stream:  # the budget decides below that
        while stream.epoch < epochs:
            hits = []
            for batch in stream:
                inputs, labels = features(batch), [WORDS.index(text) for text in batch["text"]]
                hits.extend((inputs @ weights).argmax(axis=1) == labels)
                weights -= 0.5 * inputs.T @ (inputs @ weights - np.eye(len(WORDS))[labels]) / len(inputs)
            print(f"epoch {stream.epoch}: accuracy {np.mean(hits):.2f}")
            np.savez(folder / "partial.npz", weights=weights, checkpoint=stream.checkpoint())
            (folder / "partial.npz").replace(latest)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
