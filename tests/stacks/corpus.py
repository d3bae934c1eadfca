"""Documents in which no token occurs twice, and what a model should learn from them."""

import itertools
import json
import re
from pathlib import Path

import riffle

PAGE = (Path(__file__).resolve().parents[2] / "docs" / "stacks.md").read_text()
LENGTH = 16
_tokens = itertools.count(1)
DOCUMENTS = [list(itertools.islice(_tokens, 2 + number * 7 % 13)) for number in range(91)]
BANNED = [3, *range(40, 60)]
PACKINGS = [{"length": LENGTH, "shift": True}, {"length": LENGTH, "method": "best_fit"}]


def examples(heading):
    """The manual's Python under that heading."""
    return re.findall(r"```python\n(.*?)```", PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0], re.DOTALL)


def write_corpus(folder):
    (folder / "data").mkdir()
    rows = ({"input_ids": each, "loss_mask": [int(token % 5 != 0) for token in each]} for each in DOCUMENTS)
    (folder / "data" / "part.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    bans = ({"source": "data", "shard": "part.jsonl", "row": row} for row in BANNED)
    (folder / "ban.jsonl").write_text("".join(json.dumps(row) + "\n" for row in bans))
    (folder / "tokens.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])


def with_ban(pack):
    return {"sources": [str(Path("data").resolve())], "pack": pack, "ban": str(Path("ban.jsonl").resolve())}


def targets_under_the_ban():
    """Each token with the next of its document, where that carries loss."""
    kept = (each for row, each in enumerate(DOCUMENTS) if row not in BANNED)
    return [pair for each in kept for pair in itertools.pairwise(each) if pair[1] % 5]


def first_sequences(count, split="train"):
    """The tokens of a bare stream's first sequences, across epochs and without their padding."""
    with riffle.Stream("tokens.yaml", 1, rank=0, world_size=1, split=split) as stream:
        batches = itertools.islice(itertools.chain.from_iterable(itertools.repeat(stream)), count)
        return [batch["input_ids"][batch["segment_ids"] > 0].tolist() for batch in batches]


def note(name, value):
    with Path(f"{name}.jsonl").open("a") as log:
        print(json.dumps(value), file=log)


def notes(name):
    return [json.loads(line) for line in Path(f"{name}.jsonl").read_text().splitlines()]
