"""Deals blocks to replicas by rendezvous hashing, so that one that comes or goes moves few but its own.

Replicas of different versions must agree, so neither way of dealing may ever change.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from riffle_server.order.keys import Ints, hash_many

_SLOT_BITS = 8
_SLOTS = 1 << _SLOT_BITS
_MOST_EVEN_REPLICAS = 16  # more could not share the slots evenly


@dataclass(frozen=True, slots=True)
class ReplicaAssignment:
    """The blocks of one replica among several: those that hash highest with it.

    To deal `evenly`, each run of 256 blocks fills 256 slots, and a replica that has its share of those takes no more.
    """

    replica: int
    replicas: tuple[int, ...]
    evenly: bool = False

    def owns(self, blocks: Ints) -> np.ndarray:
        if self.evenly and len(self.replicas) <= _MOST_EVEN_REPLICAS:
            turns = (hash_many(0, blocks >> _SLOT_BITS) >> np.uint64(64 - _SLOT_BITS)).view(np.int64)
            owners = _slot_owners(self.replicas)[(blocks + turns) % _SLOTS]
        else:
            owners = _scores(self.replicas, blocks).argmax(axis=0)
        owned: np.ndarray = owners == self.replicas.index(self.replica)
        return owned


def _scores(replicas: tuple[int, ...], numbers: Ints) -> np.ndarray:
    return hash_many(np.array(replicas, np.uint64)[:, None], numbers)


@lru_cache(16)
def _slot_owners(replicas: tuple[int, ...]) -> Ints:
    """Pairs of a replica and a slot are matched from the highest score down."""
    owners, room = [-1] * _SLOTS, [-(-_SLOTS // len(replicas))] * len(replicas)
    scores = _scores(replicas, np.arange(_SLOTS, dtype=np.int64))
    for pair in np.argsort(scores, axis=None, kind="stable")[::-1].tolist():
        replica, slot = divmod(pair, _SLOTS)
        if owners[slot] < 0 and room[replica]:
            owners[slot], room[replica] = replica, room[replica] - 1
    return np.array(owners, np.int64)
