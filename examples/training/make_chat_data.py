"""Writes toy conversations, preference pairs and a tiny chat model into ./data."""

import json
import random
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

TEMPLATE = (
    "{% for turn in messages %}<|start|>{{ turn.role }}: {{ turn.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant: {% endif %}"
)


def exchange():
    a, b = random.randrange(100), random.randrange(100)
    return {"role": "user", "content": f"{a} + {b}?"}, {"role": "assistant", "content": str(a + b)}


def pair():
    question, answer = exchange()
    return {"prompt": [question], "chosen": [answer], "rejected": [answer | {"content": "No idea."}]}


set_seed(0)
data = Path("data")
data.mkdir(exist_ok=True)
tables = {
    "chat": [{"messages": [turn for _ in range(random.randint(1, 3)) for turn in exchange()]} for _ in range(120)],
    "pairs": [pair() for _ in range(43)],
}
for name, rows in tables.items():
    (data / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

# A token for each byte.
letters = ["<|pad|>", "<|end|>", "<|start|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
tokenizer.add_special_tokens(letters[:3])
PreTrainedTokenizerFast(
    tokenizer_object=tokenizer, pad_token="<|pad|>", eos_token="<|end|>", chat_template=TEMPLATE
).save_pretrained(data / "model")

sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
config = LlamaConfig(vocab_size=len(letters), pad_token_id=0, eos_token_id=1, bos_token_id=None, **sizes)
LlamaForCausalLM(config).save_pretrained(data / "model")
