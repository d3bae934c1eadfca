"""Writes and reads a Reply that holds data, without protobuf's copies of that data.

Those copies make a frame five times as dear to write, and three times as dear to read. What is written is valid
protobuf, and a frame in any other encoding is left to protobuf.
"""

from __future__ import annotations

_MORE_TAG, _DATA_TAG = 0x08, 0x12
_HEADER_BYTES = 8


def data_header(size: int, more: bool) -> bytes:
    """What comes before `size` bytes of data. The length is padded, since clients of 1.0 expect data at byte 8."""
    length = [*(size >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)), size >> 28]
    return bytes([_MORE_TAG, more, _DATA_TAG, *length])


def data_in_place(frame: bytes) -> memoryview | None:
    """The frame's data, if it is just what `data_header` announces."""
    size = len(frame) - _HEADER_BYTES
    if size > 0 and frame[:_HEADER_BYTES] in (data_header(size, True), data_header(size, False)):
        return memoryview(frame)[_HEADER_BYTES:]
    return None
