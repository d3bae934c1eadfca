"""Writes small stand-ins for photos, a speech corpus and episodes into data/, untidy as real ones are."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
from PIL import Image

DATA = Path(__file__).parent / "data"
COLOURS = {"cherry": (190, 40, 50), "lime": (110, 190, 50), "plum": (90, 50, 150)}
PITCHES = {"do": 262, "mi": 330, "sol": 392}


def write_photos(random):
    for split, count in {"train": 32, "val": 8}.items():
        for fruit, colour in COLOURS.items():
            (folder := DATA / "fruit" / split / fruit).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                pixels = random.normal(colour, 30, (*random.integers(40, 120, 2), 3)).clip(0, 255).astype(np.uint8)
                mode, suffix = [("RGB", "jpg"), ("CMYK", "jpg"), ("P", "png"), ("RGBA", "webp")][number % 4]
                Image.fromarray(pixels).convert(mode).save(folder / f"{number}.{suffix}")


def write_speech(random):
    (DATA / "speech" / "clips").mkdir(parents=True, exist_ok=True)
    with (DATA / "speech" / "train.jsonl").open("w") as manifest:
        for number in range(96):
            word, duration = random.choice(list(PITCHES)), int(random.integers(2, 21)) / 10
            rate, suffix = [(16_000, "wav"), (22_050, "flac"), (8000, "ogg")][number % 3]
            wave = 0.5 * np.sin(2 * np.pi * PITCHES[word] * np.arange(round(duration * rate)) / rate)
            soundfile.write(DATA / "speech" / (name := f"clips/{number}.{suffix}"), wave, rate)
            print(json.dumps({"audio_filepath": name, "duration": duration, "text": word}), file=manifest)


def write_episodes(random):
    """In each, a lamp is turned up or down."""
    (DATA / "episodes" / "frames").mkdir(parents=True, exist_ok=True)
    steps = []
    for episode in range(16):
        action = (-1, 1)[episode % 2]
        for step in range(random.integers(6, 12)):
            pixels = random.normal(128 + 8 * action * step, 8, (24, 32, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(DATA / "episodes" / (name := f"frames/{episode}-{step}.png"))
            steps.append({"episode": episode, "action": np.float32(action), "frame": name})
    pq.write_table(pa.Table.from_pylist(steps), DATA / "episodes" / "steps.parquet")


if __name__ == "__main__":
    write_photos(np.random.default_rng(0))
    write_speech(np.random.default_rng(1))
    write_episodes(np.random.default_rng(2))
