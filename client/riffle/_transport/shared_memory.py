"""Spans that come through the server's shared memory. Large ones are used where they lie, and not copied.

Such a span is mapped on its own, copy-on-write, so it behaves as the client's memory under writes and forks. The server
leaves its slot alone for as long as each Ack lists it, and an Ack lists it for as long as anything refers to the map.
"""

from __future__ import annotations

import mmap
import os
import weakref
from pathlib import Path

import numpy as np
import pyarrow as pa

from riffle._transport.channel import Lost
from riffle.v1 import riffle_pb2 as pb

# A map keeps a descriptor and all the slots of its call, even when the call has ended. So few may live on.
_MOST_KEPT = 8
_all_kept: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()

_unforked: set[object] = set()  # a token for each SharedMemory that was made since the last fork
os.register_at_fork(before=_unforked.clear, after_in_parent=_unforked.clear)  # C, which Ctrl-C cannot cut short


class SharedMemory:
    def __init__(self, descriptor: int, spare_slots: int) -> None:
        self._descriptor, self._spare_slots = descriptor, spare_slots
        self._kept: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()
        self._token = object()
        _unforked.add(self._token)
        weakref.finalize(self, _unforked.discard, self._token).atexit = False
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def accept(cls, offer: pb.SharedMemory) -> SharedMemory | None:
        """None if the server is another user's, or in another container."""
        pid, _, number = offer.path.removeprefix("/proc/").partition("/fd/")
        try:
            if not (pid + number).isdigit() or not str(Path(offer.path).readlink()).startswith("/memfd:riffle"):
                return None
            memory = cls(os.open(offer.path, os.O_RDONLY), offer.spare_slots)
            return memory if os.pread(memory._descriptor, len(offer.proof), 0) == offer.proof else None
        except (OSError, ValueError):
            return None

    @property
    def kept(self) -> list[int]:
        """The offsets of the spans that are still used where they lie."""
        return list(self._kept)

    @property
    def is_inherited(self) -> bool:
        """Whether a forked child may hold maps that `kept` knows nothing of."""
        return bool(self._spare_slots) and self._token not in _unforked

    def receive(self, offset: int, size: int) -> pa.Buffer | mmap.mmap:
        """A copy, or a map that must pass through `take`."""
        if self._spare_slots:
            return mmap.mmap(self._descriptor, size, access=mmap.ACCESS_COPY, offset=offset)
        data = pa.allocate_buffer(size, pa.system_memory_pool())  # Arrow's own would fault in new pages for each span
        if os.preadv(self._descriptor, [data], offset) != size:
            raise Lost("it sent a span that lies outside its shared memory")
        return data

    def take(self, offset: int, span: mmap.mmap) -> pa.Buffer:
        """Call it before the span is acknowledged."""
        if len(self._kept) < self._spare_slots and len(_all_kept) < _MOST_KEPT:
            self._kept[offset] = span
            _all_kept.add(span)
            return pa.py_buffer(span)
        data = pa.allocate_buffer(len(span))
        np.frombuffer(data, np.uint8)[:] = np.frombuffer(span, np.uint8)
        return data
