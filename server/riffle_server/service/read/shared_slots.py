"""Nameless memory through which spans reach a client on the same machine. protocol.py says which slot is free."""

from __future__ import annotations

import mmap
import os
import secrets

from riffle.v1 import riffle_pb2 as pb


class SharedSlots:
    """A slot for each span that may be on its way, and some spare. Pages cost nothing until written."""

    def __init__(self, depth: int, spare: int, slot_bytes: int) -> None:
        slot_bytes = -(-slot_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        size = (depth + spare) * slot_bytes
        self.offsets = range(0, size, slot_bytes)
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

    def slot(self, offset: int) -> memoryview:
        return self._memory[offset : offset + self.offsets.step]
