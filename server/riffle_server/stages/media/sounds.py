"""Decodes one sound to float32 at a given rate. It runs in worker processes. libsndfile decodes, and soxr resamples."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import soundfile
import soxr

from riffle_server.formats.limits import MAX_ROW_BYTES
from riffle_server.stages.media.options import MAX_RATE, MAX_SECONDS, Undecodable

Frames = npt.NDArray[np.float32]

_VALUES_AT_ONCE = 1 << 20  # so that memory follows the result, whatever the file's rate and channels
_UNKNOWN_FRAMES = (1 << 63) - 1
_FAR = 1 << 40
_UNKNOWN_BYTES = 0x7F00_0000  # programs that write to a pipe state about 2 or 4 GiB
_MISSING_DATA = re.compile(r"(?m)^ *(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)")
_BROKEN_PAGE = re.compile(r"lacks an end-of-stream bit.*Junk after the last page", re.DOTALL)
_MP3_LENGTH = re.compile(rb"\xff[\xe0-\xff]..(..)?\0{7,32}(Xing|Info)", re.DOTALL)


class _Sequential(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile would seek after each read, which fails in a FLAC file that states no length."""

    def seekable(self) -> bool:
        return False


class _Endless(io.BytesIO):
    """If an MP3 file states no length, libsndfile guesses one from its size and stops there, maybe far too early."""

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return super().seek(offset + (_FAR if whence == io.SEEK_END else 0), whence)

    def readinto(self, target: Any, /) -> int:
        """The decoder looks for a tag at the end, and finds zeros."""
        return io.BytesIO(bytes(len(target))).readinto(target) if self.tell() > _FAR // 2 else super().readinto(target)


def decode_sound(data: bytes, rate: int, channels: int) -> Frames:
    """Of shape (frames,) for one channel, and otherwise (frames, channels)."""
    try:
        file = _Sequential(io.BytesIO(data))
        stated = None if file.frames == _UNKNOWN_FRAMES else file.frames
        if file.format == "MP3" and not _MP3_LENGTH.search(data):
            file.close()
            file, stated = _Sequential(_Endless(data)), None
        with file:
            _check_header(file)
            kept = channels if file.channels == channels else 1
            most = min(MAX_SECONDS, MAX_ROW_BYTES // (4 * rate * channels))
            frames = np.concatenate([*_resampled(_blocks(file, kept, stated, most), file.samplerate, rate, kept)])
    except soundfile.LibsndfileError as error:
        raise Undecodable(error.error_string) from None
    if not np.isfinite(frames).all():
        raise Undecodable("it holds values that are not finite")
    return frames[:, 0] if channels == 1 else np.broadcast_to(frames, (len(frames), channels))


def _check_header(file: soundfile.SoundFile) -> None:
    if file.samplerate > MAX_RATE:
        raise Undecodable(f"its header states {file.samplerate:,} Hz, over the limit of {MAX_RATE:,}")
    # libsndfile reads what is left of a WAV, AIFF or Ogg file, and only its log tells.
    missing = _MISSING_DATA.search(file.extra_info)
    if (missing and int(missing[2]) + 1 < int(missing[1]) < _UNKNOWN_BYTES) or _BROKEN_PAGE.search(file.extra_info):
        raise Undecodable("it is cut short")


def _blocks(file: soundfile.SoundFile, channels: int, stated: int | None, most_seconds: int) -> Iterator[Frames]:
    most, done = most_seconds * file.samplerate, 0
    if stated and stated > most:
        seconds = stated / file.samplerate
        raise Undecodable(f"its header states {seconds:,.0f} seconds, over the limit of {most_seconds:,}")
    count = min(stated or most, _VALUES_AT_ONCE // file.channels)
    while done != stated and len(block := file.read(count, "float32", always_2d=True)):
        if (done := done + len(block)) > most:
            raise Undecodable(f"it is longer than the limit of {most_seconds:,} seconds")
        yield block if file.channels == channels else block @ np.full((file.channels, 1), 1 / file.channels, "f4")
    if not done:
        raise Undecodable("it holds no frames")
    if stated and done < stated:
        raise Undecodable(f"it is cut short, with {done:,} of its {stated:,} frames")


def _resampled(blocks: Iterator[Frames], stored_rate: int, rate: int, channels: int) -> Iterator[Frames]:
    if stored_rate == rate:
        yield from blocks
        return
    stream = soxr.ResampleStream(stored_rate, rate, channels)
    yield from map(stream.resample_chunk, blocks)
    yield stream.resample_chunk(np.empty((0, channels), np.float32), last=True)
