"""Images and sounds whose content says what was done to them."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
from PIL import Image

import riffle

COLOURS = np.array([[[220, 30, 30], [30, 200, 40]], [[30, 40, 210], [230, 220, 40]]], np.uint8)


def quarters(height=48, width=64):
    """Four colours, so that every rotation and mirroring gives another image."""
    return COLOURS.repeat(height // 2, axis=0).repeat(width // 2, axis=1)


def coordinates(blue=0, height=96, width=128):
    """Red is twice the column, and green twice the row."""
    rows, columns = np.indices((height, width))
    return np.stack([2 * columns, 2 * rows, np.full_like(rows, blue)], axis=-1).astype(np.uint8)


def image_file(image, format="PNG", **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def tone(hertz, rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


def sound_file(frames, rate, format="WAV", subtype=None, **options):
    soundfile.write(file := io.BytesIO(), frames, rate, subtype, format=format, **options)
    return file.getvalue()


def write_table(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return str(path)


def first_batch(source, batch_size=100, stream=None, **keys):
    """Unshuffled, unless `keys` say otherwise."""
    with riffle.Stream({"sources": [source], "shuffle": False, **keys}, batch_size, **stream or {}) as batches:
        return next(iter(batches))


def decoded(folder, contents, how, **keys):
    return first_batch(write_table(folder / "rows.parquet", x=contents), decode={"x": how}, **keys)["x"]
