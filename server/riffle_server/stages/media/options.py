"""What `decode` makes of a column. The libraries are imported only in worker processes, by `decode` of each class."""

from __future__ import annotations

from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, ClassVar, Literal

import numpy as np
import numpy.typing as npt

from riffle_server.recipe.node import Fields, Node

MAX_PIXELS = 1 << 27
MAX_SECONDS = 3600
MAX_RATE = 768_000
_MAX_SIDE = 8192
_MAX_CHANNELS = 64
_KINDS = "{image: {size: 224}} or {audio: {rate: 16000}}"

Crop = Literal["center", "random", "none"]
Shape = tuple[int | None, ...]  # None for a length that varies
_CROPS: tuple[Crop, ...] = ("center", "random", "none")


class Undecodable(Exception):
    """These bytes will never decode. The message says why."""


@dataclass(frozen=True, slots=True)
class ImageOptions:
    size: tuple[int, int] | None = None  # height and width
    crop: Crop = "center"
    flip: bool = False

    noun: ClassVar[str] = "an image"
    dtype: ClassVar[str] = "uint8"
    extra: ClassVar[str] = "image"
    modules: ClassVar[tuple[str, ...]] = ("PIL", "cykooz_resizer")

    @property
    def shape(self) -> Shape:
        return (*(self.size or (None, None)), 3)

    def without_chance(self) -> ImageOptions:
        return replace(self, crop="center" if self.crop == "random" else self.crop, flip=False)

    def decode(self, data: bytes, seed: int) -> npt.NDArray[np.uint8]:
        from riffle_server.stages.media.images import decode_image

        return decode_image(data, self.size, self.crop, self.flip, seed)


@dataclass(frozen=True, slots=True)
class AudioOptions:
    rate: int
    channels: int = 1

    noun: ClassVar[str] = "sound"
    dtype: ClassVar[str] = "float32"
    extra: ClassVar[str] = "audio"
    modules: ClassVar[tuple[str, ...]] = ("soundfile", "soxr")

    @property
    def shape(self) -> Shape:
        return (None,) if self.channels == 1 else (None, self.channels)

    def without_chance(self) -> AudioOptions:
        return self

    def decode(self, data: bytes, seed: int) -> npt.NDArray[np.float32]:
        from riffle_server.stages.media.sounds import decode_sound

        return decode_sound(data, self.rate, self.channels)


Decoder = ImageOptions | AudioOptions


def is_installed(decoder: Decoder) -> bool:
    return all(map(find_spec, decoder.modules))


def parse_decoder(node: Node) -> Decoder:
    chosen = node.fields(("image", "audio"), _KINDS)
    if len(chosen) > 1:
        raise node.error("a column holds images or sounds, not both. Keep one.")
    return _image(chosen["image"]) if "image" in chosen else _audio(chosen["audio"])


def _fields(node: Node, known: tuple[str, ...], what: str) -> Fields:
    nothing: tuple[Any, ...] = (None, {})
    return Fields() if node.value in nothing else node.fields(known, what)


def _image(node: Node) -> ImageOptions:
    fields = _fields(node, ("size", "crop", "flip"), "options such as {size: 224, crop: random, flip: true}")
    flip = given.flag() if (given := fields.given("flip")) else False
    crop = given.choice(_CROPS) if (given := fields.given("crop")) else None
    if (size := fields.given("size")) is None:
        if crop in ("center", "random"):
            raise node.error("a crop needs a size. Add one, such as `size: 224`.")
        return ImageOptions(None, "none", flip)
    sides = size.members("[height, width]") if size.is_list else [size, size]
    if len(sides) != 2:
        raise size.expected("one number, or [height, width]")
    return ImageOptions((sides[0].integer(1, _MAX_SIDE), sides[1].integer(1, _MAX_SIDE)), crop or "center", flip)


def _audio(node: Node) -> AudioOptions:
    fields = _fields(node, ("rate", "channels"), "options such as {rate: 16000}")
    if (rate := fields.given("rate")) is None:
        raise node.error("`rate` is missing, and files differ in theirs. Give the model's, as in {rate: 16000}.")
    channels = given.integer(1, _MAX_CHANNELS) if (given := fields.given("channels")) else 1
    return AudioOptions(rate.integer(1000, MAX_RATE), channels)
