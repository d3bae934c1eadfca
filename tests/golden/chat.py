"""Golden cases for conversations, pairs, and the keys of `pack` that came with them.

`python -m tests.golden.chat` adds the entries that chat.json lacks. It never replaces one.
"""

import hashlib
import json
import tempfile
from itertools import islice
from pathlib import Path

import riffle
from tests.cases.streams import write, write_jsonl
from tests.server.stages.tokens.test_tokenizer import write_folder

RECORDED = Path(__file__).with_name("chat.json")
TEMPLATE = (
    "{{ bos_token }}{{ strftime_now('%b') | lower }}{{ note }}{{ tools | length * 't' if tools }}"
    "{% for turn in messages %}<{{ turn.role[0] }}>{{ turn.content }}{{ eos_token }} {% endfor %}"
    "{{ '<a>' if add_generation_prompt }}"
)
CHAT, PACK = {"chat": "messages"}, {"length": 256}

# The keys of `tokenize`, and `pack`.
CASES = {
    "chat": (CHAT, None),
    "packed": (CHAT, PACK),
    "last": (CHAT | {"train_on": "last"}, PACK),
    "all": (CHAT | {"train_on": "all"}, PACK),
    "given": (CHAT | {"tools": "tools", "chat_template": "other.jinja", "variables": {"note": "hi"}}, PACK),
    "drop": (CHAT, {"length": 64, "too_long": "drop"}),
    "max_documents": (CHAT, PACK | {"max_documents": 3}),
    "completion": ({"prompt": "question", "completion": "good", "special_tokens": True}, PACK),
    "pair": ({"prompt": "question", "chosen": "good", "rejected": "bad"}, None),
    "pair_of_conversations": ({"chosen": "messages", "rejected": "worse"}, None),
}


def _row(number):
    words = ["the", "old bell", "is", "not", "in both", "halls", "date"]
    texts = [" ".join(words[(number * at + step) % 7] for step in range(1 + (number + at) % 3)) for at in range(6)]
    turns = [{"role": ("user", "assistant")[at % 2], "content": texts[at]} for at in range(2 + 2 * (number % 3))]
    worse = [*turns[:-1], {"role": "assistant", "content": "no"}]
    pair = {"question": texts[0], "good": f" {texts[1]}", "bad": " no"}
    return {"messages": turns, "worse": worse, "tools": [{}] * (number % 2), **pair}


def write_case(folder, name):
    tokenize, pack = CASES[name]
    write_jsonl(folder / "chats.jsonl", map(_row, range(400)))
    write(folder / "other.jinja", "so " + TEMPLATE)
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    write_folder(folder / "tokenizer", "<s> $A", tokenizer_config=config)
    recipe = {"seed": 11, "sources": ["chats.jsonl"], "tokenize": {"tokenizer": "./tokenizer", **tokenize}}
    return write(folder / f"{name}.yaml", json.dumps(recipe | {"pack": pack}))


def read(recipe, checkpoint=None):
    """The digest of five batches, and the checkpoint after them."""
    with riffle.Stream(recipe, 4, resume=checkpoint) as stream:
        batches = [json.dumps(batch.rows(), sort_keys=True) for batch in islice(stream, 5)]
    return hashlib.sha256("".join(batches).encode()).hexdigest()[:32], stream.checkpoint()


def entry_of(folder, name):
    start, checkpoint = read(recipe := write_case(folder, name))
    return {"start": start, "checkpoint": checkpoint, "then": read(recipe, checkpoint)[0]}


if __name__ == "__main__":
    recorded = json.loads(RECORDED.read_text()) if RECORDED.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        recorded |= {name: entry_of(Path(scratch), name) for name in CASES if name not in recorded}
    RECORDED.write_text(json.dumps(recorded, indent=1) + "\n")
