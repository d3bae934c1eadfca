"""Deals blocks to replicas by rendezvous hashing, so that one that comes or goes moves only its own."""

from dataclasses import dataclass

import numpy as np

from riffle_server.order.keys import Ints, hash_many


@dataclass(frozen=True, slots=True)
class ReplicaAssignment:
    """The blocks of one replica among several: those that hash highest with it."""

    replica: int
    replicas: tuple[int, ...]

    def owns(self, blocks: Ints) -> np.ndarray:
        scores = hash_many(np.array(self.replicas, np.uint64)[:, None], blocks)
        owned: np.ndarray = scores.argmax(axis=0) == self.replicas.index(self.replica)
        return owned
