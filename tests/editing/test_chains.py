"""Seeded chains of edits within one pass. The judge knows only what the loop received, and the rules of the manual."""

import random

import pytest

import riffle
from tests.editing.data import PER_ROW, PER_SHARD, write_seen, write_shard
from tests.promises.checkers import take
from tests.support.servers import write_recipe


class Passes:
    """Fails if a token comes again before all of its source's have come. A row without `pack` comes whole."""

    def __init__(self):
        self.due, self.given, self.ended = {}, {}, {}

    def edit(self, due):
        """What is left of a document that was cut in the middle sits out the rest of the pass."""
        for name, given in self.given.items():
            given |= {token for first in {each // PER_ROW for each in given} for token in tokens_of(first)}
            self.ended[name] = 0
        self.due = due

    def receive(self, name, tokens):
        given = self.given.setdefault(name, set())
        assert tokens <= self.due[name], "rows came that the recipe does not have"
        if tokens & given:
            assert not self.due[name] - given, f"{name} repeats {sorted(tokens & given)[:3]} before its pass is over"
            given.clear()
            self.ended[name] = self.ended.get(name, 0) + 1
        given |= tokens


def tokens_of(id):
    return range(id * PER_ROW, (id + 1) * PER_ROW)


class Run:
    def __init__(self, folder, seed):
        self.folder, self.rng = folder, random.Random(seed)
        rng, self.is_packed = self.rng, seed % 2 == 1
        self.has_members = seed % 6 >= 4
        self.shards = {name: set(rng.sample(range(6), 4)) for name in "ab"[: rng.randint(1, 2)]}
        self.tokens = {
            (name, shard): write_shard(folder / name, shard, 30 + 3 * shard, not self.is_packed)
            for name in self.shards
            for shard in range(6)
        }
        self.where = dict.fromkeys(self.shards)
        self.keys = {"seed": seed, "epoch": rng.choice([None, None, "endless", "each_once", "first_exhausted"])}
        self.keys["shuffle"] = rng.choice([True, False, {"window": "1100KiB"}, {"window": "1700KiB"}])
        self.options = {"single_source": rng.random() < 0.3, "last": rng.choice(["short", "drop"])}
        if self.is_packed:
            self.change_pack()

    def change_files(self):
        self.shards[self.rng.choice(list(self.shards))] = set(self.rng.sample(range(6), self.rng.randint(3, 6)))

    def change_where(self):
        self.where[self.rng.choice(list(self.where))] = self.rng.choice([None, 0, 1, 2])

    def change_pack(self):
        method = self.rng.choice(["concat", "best_fit"])
        self.keys["pack"] = {"length": self.rng.choice([8, 16, 24]), "method": method, "pad": 2}

    def member(self, name, id):
        return f"{name}/{'..3' if id % 5 < 3 else '3..'}" if self.has_members else name

    def due(self):
        found = {}
        for (name, shard), rows in self.tokens.items():
            for id, tokens in enumerate(rows, (shard + 1) * PER_SHARD):
                if shard in self.shards[name] and id % 5 != self.where[name]:
                    found.setdefault(self.member(name, id), set()).update(tokens)
        return found

    def recipe(self, number):
        sources = [
            {"name": name, "path": [f"{name}/{shard:02}.parquet" for shard in sorted(shards)], "columns": ["input_ids"]}
            | ({} if self.where[name] is None else {"where": [["kind", "!=", self.where[name]]]})
            | ({"partition": {"by": "kind", "edges": [3]}} if self.has_members else {})
            for name, shards in self.shards.items()
        ]
        edit = {"seen": self.seen(number).name, "accept_changes": ["data"]} if number else {}
        return write_recipe(self.folder / f"mix-{number}.yaml", {"sources": sources, **self.keys, **edit})

    def seen(self, number):
        return self.folder / f"seen-{number}.{'parquet' if number % 2 else 'jsonl'}"

    def train(self, recipe, checkpoint, steps, passes):
        with riffle.Stream(recipe, self.rng.randint(2, 6), resume=checkpoint, **self.options) as stream:
            for batch in take(stream, steps):
                for name, row in zip(batch.source, batch.rows(), strict=True):
                    passes.receive(name, set(row["input_ids"]) - {2})
                if all(passes.ended.get(name, 0) >= 2 for name in passes.due):
                    break
            return stream.checkpoint()


@pytest.mark.parametrize("seed", range(24))
def test_up_to_three_edits_in_a_pass_repeat_and_lose_no_document(tmp_path, seed):
    run, passes = Run(tmp_path, seed), Passes()
    rng, recipe, checkpoint = run.rng, run.recipe(0), None
    passes.edit(run.due())
    for number in range(1, rng.randint(1, 3) + 1):
        checkpoint = run.train(recipe, checkpoint, rng.randint(1, 4), passes)
        if rng.random() < 0.5:  # a plain resume in between changes nothing
            checkpoint = run.train(recipe, checkpoint, rng.randint(1, 2), passes)
        write_seen(recipe, checkpoint, run.seen(number))
        for change in rng.sample(
            [run.change_files, run.change_where, run.change_pack][: 2 + run.is_packed], 1 + number % 2
        ):
            change()
        recipe = run.recipe(number)
        passes.edit(run.due())
    run.train(recipe, checkpoint, 3000, passes)
    assert all(passes.ended[name] >= 2 for name in passes.due), "the edited pass and a whole one after it"
