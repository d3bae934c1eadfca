"""Decodes one image to upright 8-bit RGB. It runs in worker processes.

Pillow decodes. Its own resizing takes four times the CPU of cykooz_resizer's, which has the same filter.
"""

from __future__ import annotations

import contextlib
import io
import math
import warnings
from collections.abc import Callable
from random import Random

import cykooz_resizer as resizing
import numpy as np
import numpy.typing as npt
from PIL import ExifTags, Image, UnidentifiedImageError

from riffle_server.stages.media.options import MAX_PIXELS, Crop, Undecodable

Box = tuple[int, int, int, int]  # left, top, right, bottom

# Not all that Pillow knows: for EPS it would run a program on the data.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_UPRIGHT = {  # by the EXIF orientation. From 5 on, width and height change places
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LEAST_AREA, _MOST_RATIO, _ATTEMPTS = 0.08, 4 / 3, 10  # of random crops, as is usual for ImageNet
_DRAFT_GAP = 2  # a JPEG is decoded at a lower scale only if its crop stays this many times the size
_RESIZER = resizing.Resizer()
_BILINEAR = resizing.ResizeOptions(resizing.ResizeAlg.convolution(resizing.FilterType.bilinear))

Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow checks it as it reads a header, and again for frames and tiles


def decode_image(data: bytes, size: tuple[int, int] | None, crop: Crop, flip: bool, seed: int) -> npt.NDArray[np.uint8]:
    draw = Random(seed).random  # the one method whose results Python promises to keep
    is_flipped = draw() < 0.5 and flip
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of damaged metadata
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        try:
            image = _in_rgb(_read_crop(data, size, crop, draw))
        except (Image.DecompressionBombWarning, Image.DecompressionBombError):
            raise Undecodable(f"its header states over {MAX_PIXELS:,} pixels, which is the limit") from None
        except UnidentifiedImageError:
            raise Undecodable(f"it does not begin as {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]} does") from None
    if is_flipped:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if size is None:
        return np.asarray(image)
    _RESIZER.resize_pil(image, resized := Image.new("RGB", size[::-1], None), _BILINEAR)
    return np.asarray(resized)


def _read_crop(data: bytes, size: tuple[int, int] | None, crop: Crop, draw: Callable[[], float]) -> Image.Image:
    file = Image.open(io.BytesIO(data), formats=_FORMATS)
    file.decodermaxblock = len(data)  # libjpeg takes its fast path only while much input is left
    if file.format not in ("JPEG", "MPO"):
        file.load()  # the orientation may follow the pixels, and for TIFF, loading applies it
    if file.mode == "F" or (file.mode == "I" and file.format != "PPM"):
        raise Undecodable("its pixels are signed, 32-bit or floating-point numbers, which have no white")
    orientation = _orientation(file)
    width, height = file.size[::-1] if orientation >= 5 else file.size
    box = _box(width, height, size, crop, draw)
    scale = max(size[1] / (box[2] - box[0]), size[0] / (box[3] - box[1])) * _DRAFT_GAP if size else 1
    stored_width = file.width
    if scale <= 0.5 and (drafted := file.draft(None, (math.ceil(file.width * scale), math.ceil(file.height * scale)))):
        left, top, right, bottom = (round(edge * drafted[1][2] / stored_width) for edge in box)
        box = left, top, right, bottom
    image = file.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else file
    return image.crop(box)


def _orientation(image: Image.Image) -> int:
    with contextlib.suppress(SyntaxError, ValueError, TypeError, OSError):  # viewers ignore damaged EXIF too
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in _UPRIGHT:
            return int(orientation)
    return 1


def _box(width: int, height: int, size: tuple[int, int] | None, crop: Crop, draw: Callable[[], float]) -> Box:
    if size is None or crop == "none":
        return 0, 0, width, height
    ratio = size[1] / size[0]
    for _ in range(_ATTEMPTS if crop == "random" else 0):
        area = width * height * (_LEAST_AREA + (1 - _LEAST_AREA) * draw())
        stretched = ratio * _MOST_RATIO ** (2 * draw() - 1)
        across, down = round(math.sqrt(area * stretched)), round(math.sqrt(area / stretched))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(draw() * (width - across + 1)), int(draw() * (height - down + 1))
            return left, top, left + across, top + down
    across, down = max(1, min(width, round(height * ratio))), max(1, min(height, round(width / ratio)))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        values, clear = np.asarray(image), image.info.get("transparency", -1)
        image = Image.fromarray(np.where(values == clear, 255, values >> 8).astype(np.uint8))
    if image.has_transparency_data:  # or whatever lies under transparent pixels would show
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
