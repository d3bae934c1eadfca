"""The order of a lazy source, slowly and obviously: it knows every block beforehand, and lays out whole passes."""

from dataclasses import dataclass
from itertools import count, islice

from riffle_server.order.constants import MAX_STRIPES
from riffle_server.order.keys import hash_one, key
from tests.promises.reference import _permuted


@dataclass
class LazySource:
    """It can stand for a Source in a Mix with weights and an epoch. Rows are numbered through the blocks."""

    name: str
    extents: list  # for each, the samples in each of its blocks
    window: int  # in blocks; 0: unshuffled
    at_once: int = 1  # extents

    @property
    def size(self):
        return sum(map(sum, self.extents))

    def rows(self, seed):
        numbers = count()
        extents = [[list(islice(numbers, size)) for size in blocks] for blocks in self.extents]
        for number in count():
            if self.window:
                yield from self._pass(hash_one(key(seed, "lazy source", self.name), number), extents)
            else:
                yield from range(self.size)

    def _pass(self, pass_key, extents):
        def permuted(purpose, place, items):
            return _permuted(hash_one(hash_one(hash_one(pass_key, purpose), place[0]), place[1]), items)

        extents, entering = permuted(0, (0, 0), extents), []
        groups = [extents[first : first + self.at_once] for first in range(0, len(extents), self.at_once)]
        for number, group in enumerate(groups):
            turns = permuted(1, (number, 0), [turn for turn, blocks in enumerate(group) for _ in blocks])
            entering += [((number, at), group[turn][turns[:at].count(turn)]) for at, turn in enumerate(turns)]

        # A cohort is named by the place just after the block before it, which may be in a group without blocks.
        together = -(-self.window // MAX_STRIPES)
        stripes, cohorts, place = self.window // together, [], (0, 0)
        while place[0] < len(groups):
            blocks, entering = entering[:together], entering[together:]
            cohorts.append((place, permuted(2, place, [row for _, block in blocks for row in block])))
            if len(blocks) < together:
                break
            group, at = blocks[-1][0]
            place = (group, at + 1) if at + 1 < sum(map(len, groups[group])) else (group + 1, 0)

        rounds = {}  # by their oldest cohorts
        for number, (_, rows) in enumerate(cohorts):
            for stripe in range(stripes):
                oldest = min(max(0, number + stripe - stripes + 1), max(0, len(cohorts) - stripes))
                dealt = rows[stripe * len(rows) // stripes : (stripe + 1) * len(rows) // stripes]
                rounds.setdefault(oldest, []).extend(dealt)
        return [row for oldest in sorted(rounds) for row in permuted(3, cohorts[oldest][0], rounds[oldest])]
