"""The data and recipes of the golden files. The bytes come from counting and SHAKE, which no library can change."""

import hashlib
import json
from itertools import islice

import numpy as np

import riffle
from tests.promises.checkers import take
from tests.promises.corpus import write_source
from tests.support.servers import write_recipe
from tests.support.token_files import write_megatron

STEPS = 60
A, B, C = ({"name": name, "path": name} for name in "abc")
WEIGHTED = [A | {"weight": 0.6}, B | {"weight": 0.3}, C | {"weight": 0.1}]
BLOCKS = {"name": "blocks", "path": "blocks", "columns": ["id"]}
TOKENS = [{"name": "long", "path": "long", "weight": 3}, {"name": "short", "path": "short", "weight": 1}]
GROUP = {"name": "g", "mix": {"temperature": 3}, "sources": [B, C]}
SCHEDULE = [{"at": 100, "weights": {"b": 1, "c": 2}}, {"at": 555, "mix": "round_robin"}, {"at": 700, "mix": "equal"}]

# The recipe, and the arguments of the stream, whose batch size is 16 unless given.
CASES = {
    "proportional": ({"sources": [A, B, C]}, {}),
    "weights": ({"sources": WEIGHTED}, {}),
    "equal": ({"sources": [A, B, C], "mix": "equal"}, {}),
    "round_robin": ({"sources": [A, GROUP], "mix": "round_robin"}, {}),
    "temperature": ({"sources": [A, B | {"scale": 2}, C], "mix": {"temperature": 2, "cap": 150}}, {}),
    "unimax": ({"sources": [A, B, C], "mix": {"unimax": {"budget": 300, "max_passes": 2}}}, {}),
    "group": ({"sources": [A, GROUP]}, {}),
    "unnamed": ({"sources": ["a", "b"]}, {"seed": -3}),
    "schedule": ({"sources": [A, B, C], "schedule": SCHEDULE}, {}),
    "epoch_number": ({"sources": WEIGHTED, "epoch": 100}, {"last": "drop"}),
    **{
        rule: ({"sources": WEIGHTED, "epoch": rule}, {"rank": 1, "world_size": 2, "last": "pad"})
        for rule in ("endless", "first_exhausted", "all_exhausted", "each_once")
    },
    "unshuffled": ({"sources": [A, B], "shuffle": False}, {}),
    "window_default": ({"sources": [BLOCKS]}, {}),
    "window_sliding": ({"sources": [BLOCKS], "shuffle": {"window": "2MiB"}}, {}),
    "window_in_cohorts": ({"sources": [BLOCKS], "shuffle": {"window": "10MiB"}}, {}),
    "window_in_one_file": ({"sources": ["wide"], "shuffle": {"window": "2MiB"}}, {}),
    "window_all_by_feistel": ({"sources": [{"name": "many", "path": "many"}], "shuffle": {"window": "all"}}, {}),
    "hashed_split": ({"sources": [A | {"where": [["id", ">=", 20]]}], "splits": {"train": 3, "test": 1}}, {}),
    "range_split": ({"sources": [A], "splits": "7,2,1"}, {"split": "validation"}),
    "evaluation": ({"sources": WEIGHTED}, {"evaluation": True}),
    "single_source": ({"sources": [A, B, C]}, {"single_source": True}),
    "single_source_sizes": ({"sources": WEIGHTED}, {"single_source": True, "batch_size": {"a": 8, "b": 5, "c": 3}}),
    "single_source_drop": ({"sources": WEIGHTED, "epoch": 99}, {"single_source": True, "last": "drop"}),
    "concat": ({"sources": TOKENS, "pack": {"length": 256, "eos": 1}}, {}),
    "concat_shifted": ({"sources": TOKENS, "pack": {"length": 256, "shift": True}, "shuffle": {"window": "2MiB"}}, {}),
    "best_fit": ({"sources": TOKENS, "pack": {"length": 256, "method": "best_fit"}}, {}),
}
# Checkpoints are taken after CUT steps. The case "weights" is reweighted before that.
CHECKPOINTED = ("weights", "schedule", "each_once", "window_sliding", "single_source_sizes", "evaluation", "concat")
CUT = 11


def write_data(folder):
    for name, shards in {"a": [120, 1, 79], "b": [57], "c": [9, 4]}.items():
        write_source(folder / name, shards)
    write_source(folder / "blocks", [10 + number for number in range(22)], window=1)
    (folder / "wide").mkdir()
    lines = (json.dumps({"id": row, "pad": "x" * (8000 + row)}) + "\n" for row in range(500))
    (folder / "wide" / "rows.jsonl").write_text("".join(lines))
    for name, count, longest in (("long", 10000, 700), ("short", 300, 40)):
        lengths = _numbers(f"{name} lengths", count) % longest + 1
        write_megatron(folder / name, np.split(_numbers(name, lengths.sum()), np.cumsum(lengths)[:-1]))
    write_megatron(folder / "many", _numbers("many", 2**20 + 7).astype("<u2").reshape(-1, 1))
    for name, (recipe, _) in CASES.items():
        write_recipe(folder / f"{name}.yaml", {"seed": 11, **recipe})


def _numbers(label, count):
    return np.frombuffer(hashlib.shake_256(label.encode()).digest(2 * int(count)), "<u2").astype(np.int64)


def open_stream(folder, name, resume=None):
    return riffle.Stream(folder / f"{name}.yaml", **{"batch_size": 16, "resume": resume} | CASES[name][1])


def describe(batch):
    """All that a loop can see of a batch, but its checkpoint."""
    columns = {name: np.asarray(batch[name]).tolist() for name in sorted(batch) if name != "pad"}
    return [
        batch.step,
        batch.epoch,
        batch.position.tolist(),
        batch.source,
        batch.seed.tolist(),
        batch.valid.tolist(),
        columns,
    ]


def digest(batches):
    return hashlib.sha256(json.dumps([describe(batch) for batch in batches]).encode()).hexdigest()[:32]


def order_of(folder, name):
    with open_stream(folder, name) as stream:
        found = {"start": digest(take(stream, STEPS))}
        if CASES[name][0].get("epoch") == "endless" or name in ("proportional", "window_sliding", "concat"):
            found["step_10**9"] = digest([stream.batch_at(10**9)])
        return found


def checkpoint_of(folder, name):
    with open_stream(folder, name) as stream:
        for batch in take(stream, CUT):
            if name == "weights" and batch.step == 4:
                stream.reweight({"a": 1, "c": 2})
    with open_stream(folder, name, stream.checkpoint()) as resumed:
        return {"checkpoint": stream.checkpoint(), **what_follows(resumed)}


def what_follows(stream):
    (first,) = islice(stream, 1)
    ids = first["id"] if "id" in first else first["input_ids"][:, 0]
    samples = " ".join(f"{source}:{row}" for source, row in zip(first.source, ids.tolist(), strict=True))
    return {"next_samples": samples, "then": digest(take(stream, STEPS))}
