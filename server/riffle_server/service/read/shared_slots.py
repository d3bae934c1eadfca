"""Nameless memory through which spans reach a client on the same machine.

Invariant: a slot is written only when its last span has been acknowledged, and the latest Ack does not keep it.
"""

from __future__ import annotations

import mmap
import os
import secrets
import threading
from collections import deque
from collections.abc import Iterable

from riffle.v1 import riffle_pb2 as pb
from riffle_server.delivery.payload import PayloadReader


class SharedSlots:
    """A slot for each span that may be on its way, and some spare. Pages cost nothing until written."""

    def __init__(self, depth: int, spare: int, slot_bytes: int) -> None:
        self._slot_bytes = -(-slot_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        size = (depth + spare) * self._slot_bytes
        self._lock = threading.Lock()
        self._unacknowledged: deque[int | None] = deque()
        self._kept: frozenset[int] = frozenset()
        self._descriptor: int | None = os.memfd_create("riffle")
        try:
            os.ftruncate(self._descriptor, size)
            self._memory = memoryview(mmap.mmap(self._descriptor, 0))
        except OSError:
            self.withdraw_offer()
            raise
        proof = secrets.token_bytes(16)
        self._memory[: len(proof)] = proof
        path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self.offer = pb.SharedMemory(path=path, size=size, proof=proof, spare_slots=spare)

    def withdraw_offer(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def put(self, payload: PayloadReader) -> int | None:
        """Writes the next span into a slot and gives its offset, if one is free and large enough."""
        offsets = range(0, len(self._memory), self._slot_bytes) if 0 < payload.left <= self._slot_bytes else ()
        with self._lock:
            offset = next(
                (each for each in offsets if each not in self._kept and each not in self._unacknowledged), None
            )
            self._unacknowledged.append(offset)
        if offset is not None:
            payload.read_into(self._memory[offset : offset + payload.left])
        return offset

    def acknowledge(self, spans: int, kept: Iterable[int]) -> None:
        with self._lock:
            self._kept = frozenset(kept)
            for _ in range(spans):
                self._unacknowledged.popleft()
