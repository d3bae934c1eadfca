"""From raw conversations to packed batches, beside TRL."""

import json
import sys
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from statistics import median

import numpy as np

import riffle
from benchmarks.processes import Failed, Program
from benchmarks.results import Figure, Run
from benchmarks.servers import Setup, serve
from benchmarks.workloads import PACKED, RECIPE_NAME, SEED, SEQUENCE_LENGTH, made_once

SHARDS, SHARD_ROWS, WORDS = 8, 1000, 30_000
# ChatML. TRL needs the generation tags for its mask.
TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' }}{% if turn.role == 'assistant' %}"
    "{% generation %}{{ turn.content + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ turn.content + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def conversations(run: Run) -> Iterator[Figure]:
    """One epoch with nothing cached. Neither side's time includes its imports."""
    data = made_once(run.work / "data" / "conversations", _write)
    rounds = []
    for _ in range(run.timing.rounds):
        seconds, learnt = _riffle(data)
        peer = json.loads(Program([sys.executable, "-m", "benchmarks.peers.trl", data]).finish().splitlines()[-1])
        if learnt != peer["learnt"]:
            raise Failed(f"the IDs that carry loss add up to {learnt}, and under TRL to {peer['learnt']}")
        rounds.append((seconds, peer["prepared"], peer["seconds"]))
    ours, prepared, theirs = map(median, zip(*rounds, strict=True))
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("trl", "tokenizers"))
    detail = f"{SHARDS * SHARD_ROWS:,} in {ours:.1f} s and {prepared:.1f} s, or {theirs:.1f} s with TRL's collator"
    name = "conversations a second into packed batches, over TRL's preparation"
    yield Figure(name, prepared / ours, "at least", 1.5, f"{detail} ({versions})")


def _riffle(data: Path) -> tuple[float, int]:
    """The seconds, and the sum of the IDs that carry loss."""
    tokenize = {"tokenizer": str(data / "tokenizer"), "chat": "messages"}
    recipe = {"sources": [str(data / "rows")], "tokenize": tokenize, "pack": {"length": SEQUENCE_LENGTH}}
    with serve(Setup(recipe, flags=())) as server:
        start = time.monotonic()
        with riffle.Stream(RECIPE_NAME, PACKED.batch_size, server=server.address) as stream:
            learnt = sum(int(batch["input_ids"][batch["loss_mask"]].sum()) for batch in map(dict, stream))
        return time.monotonic() - start, learnt


def _write(folder: Path) -> None:
    """One to four exchanges of made-up words with Zipf's frequencies, and a byte-level BPE that was trained on them."""
    import tokenizers
    import transformers

    random = np.random.default_rng([SEED, 8])
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = np.array(["".join(random.choice(letters, size)) for size in random.integers(2, 10, WORDS)])

    def turn(role: str, most_words: int) -> dict[str, str]:
        ranks = (WORDS ** random.random(random.integers(5, most_words))).astype(int) - 1
        return {"role": role, "content": " ".join(words[ranks]) + "."}

    def conversation() -> list[dict[str, str]]:
        return [each for _ in range(random.integers(1, 5)) for each in (turn("user", 40), turn("assistant", 150))]

    (folder / "rows").mkdir()
    for shard in range(SHARDS):
        rows = [conversation() for _ in range(SHARD_ROWS)]
        (folder / "rows" / f"{shard}.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    bpe = tokenizers.ByteLevelBPETokenizer()
    texts = (each["content"] for row in rows for each in row)
    bpe.train_from_iterator(texts, 16_000, show_progress=False, special_tokens=["<|im_end|>", "<|im_start|>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(bpe.to_str()), eos_token="<|im_end|>", chat_template=TEMPLATE
    ).save_pretrained(folder / "tokenizer")
