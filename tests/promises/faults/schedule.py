"""From a seed to each site's rounds of faults. The faults of one round overlap; between rounds, data must flow."""

import random
from typing import NamedTuple

from tests.promises.faults.kinds import KINDS
from tests.promises.faults.site import SERVERS, SITES

_LARGEST_ROUND = 9


class Fault(NamedTuple):
    kind: str
    target: int
    delay: float  # seconds after its round begins
    seed: int  # for its own choices

    @property
    def holds(self):
        return {self.target if held == "server" else held for held in KINDS[self.kind].holds}


def make_schedule(seed, count, kinds):
    """Each kind comes at least once, and otherwise as often as its weight says."""
    rng, total = random.Random(seed), sum(KINDS[kind].weight for kind in kinds)
    deck = [*kinds]
    while len(deck) < count:
        deck.append(min(kinds, key=lambda kind: (deck.count(kind) + 0.5) * total / KINDS[kind].weight))
    rng.shuffle(deck)
    dealt = {site: [] for site in SITES}
    for kind in deck:
        site = rng.choice(KINDS[kind].sites)
        dealt[site].append(Fault(kind, rng.randrange(SERVERS[site]), rng.uniform(0, 0.6), rng.getrandbits(32)))
    return {site: list(_rounds(faults, rng)) for site, faults in dealt.items() if faults}


def _rounds(waiting, rng):
    while waiting:
        size, chosen, held = rng.randint(1, _LARGEST_ROUND), [], set()
        for fault in waiting:
            if len(chosen) < size and not fault.holds & held:
                chosen.append(fault)
                held |= fault.holds
        waiting = [fault for fault in waiting if fault not in chosen]
        yield chosen
