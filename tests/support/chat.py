"""Chat templates with the habits of real ones, small tokenizers for them, and made-up conversations."""

import json
import random

import pytest

from tests.cases.streams import write

# «» stand where generation tags would.
TEMPLATES = {
    "dated": """{{- bos_token }}
{%- set rest = messages[1:] if messages[0].role == 'system' else messages %}
{{- '<|start|>system<|body|>\\n\\nToday: ' + (day or strftime_now('%d %b %Y')) + '\\n' }}
{%- for tool in tools or [] %}{{ tool | tojson(indent=2) }}{% endfor %}
{{- (messages[0].content | trim if messages[0].role == 'system' else '') + '<|end|>' }}
{%- for turn in rest %}
    {{- '<|start|>' + turn.role + '<|body|>\\n\\n' }}
    {%- if 'tool_calls' in turn %}«{{ turn.tool_calls[0].function | tojson }}<|call|>»
    {%- elif turn.role == 'assistant' %}«{{ turn.content | trim }}<|end|>»
    {%- else %}{{ turn.content | trim }}<|end|>
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant<|body|>\\n\\n' }}{% endif %}""",
    "thinking": """{%- set seen = namespace(question=0) %}
{%- for turn in messages[::-1] %}
    {%- if turn.role == 'user' %}{% set seen.question = loop.revindex0 %}{% break %}{% endif %}
{%- endfor %}
{%- if tools %}{{ '<|start|>system\\n' + tools | tojson + '<|end|>\\n' }}{% endif %}
{%- for turn in messages %}
    {%- if turn.role != 'assistant' %}
        {{- '<|start|>' + turn.role + '\\n' + turn.content + '<|end|>\\n' }}{% continue %}
    {%- endif %}
    {{- '<|start|>assistant\\n' }}«
    {%- if loop.index0 > seen.question %}{{ '<think>\\n' ~ turn.reasoning_content ~ '</think>' }}{% endif %}
    {{- (turn.content or '').split('</think>')[-1] }}
    {%- for call in turn.tool_calls %}<call>{{ call.function.arguments | tojson }}</call>{% endfor %}<|end|>»{{ '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% endif %}""",
    "alternating": """{{ bos_token }}
{%- set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}
{%- for turn in messages[(1 if system else 0):] %}
    {%- if (turn.role == 'assistant') != (loop.index is even) %}{{ raise_exception('Roles must alternate') }}{% endif %}
    {%- if turn.role == 'assistant' %}{{ '<|start|>model\\n' }}«{{ turn.content | trim }}<|end|>»{{ '\\n' }}
    {%- else %}{{ '<|start|>user\\n' + (system if loop.first else '') + turn.content | trim + '<|end|>\\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start|>model\\n' }}{% endif %}""",
    "channels": """{%- macro signature(tool) %}type {{ tool.function.name }} = {{ tool.function.parameters | tojson }};
{% endmacro -%}
<|start|>system<|body|>It is {{ day or strftime_now('%Y-%m-%d') }}.
{%- for tool in tools or [] %}{{ signature(tool) }}{% endfor %}<|end|>
{%- for turn in messages %}<|start|>{{ turn.role }}
    {%- if turn.role != 'assistant' %}<|body|>{{ turn.content }}<|end|>
    {%- elif turn.tool_calls %}« to={{ turn.tool_calls[0].function.name }}<|body|><|call|>»
    {%- elif loop.last and not add_generation_prompt %}«
        {%- if turn.thinking %}<|channel|>analysis<|body|>{{ turn.thinking }}<|end|><|start|>assistant{% endif -%}
        <|channel|>final<|body|>{{ turn.content }}{{ eos_token }}»
    {%- else %}«<|channel|>final<|body|>{{ turn.content }}<|end|>»
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}""",
    "headless": """{{ bos_token }}{% for turn in messages %}
{%- if turn.role == 'assistant' %}« {{ turn.content }}{{ eos_token }}»{% else %}[Q] {{ turn.content }} [A]{% endif %}
{%- endfor %}""",
    "indexed": """{% for at in range(messages | length) %}{{ messages[at].role | title }}: {{ '' }}
{%- if messages[at].role == 'assistant' %}«{{ messages[at].content }}<|end|>»
{%- else %}{{ messages[at].content }}{% endif %}
{{- '\\n' }}{% endfor %}{{ 'Assistant: ' if add_generation_prompt else eos_token }}""",
    "numbered": """{% for turn in messages %}<|start|>{{ loop.index }} {{ turn.role }}<|body|>
{%- if turn.role == 'assistant' %}«{{ turn.content }}<|end|>»{% else %}{{ turn.content }}<|end|>{% endif %}
{%- endfor %}{% if add_generation_prompt %}<|start|>{{ messages | length + 1 }} assistant<|body|>{% endif %}""",
}
SPECIAL = ["<s>", "</s>", "<|start|>", "<|body|>", "<|end|>", "<|call|>", "<|channel|>"]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "note": "a<b & é"}}}]
_PROSE = "the a rain in Alby is light today and 3 + 4 = 7 , yes . assistant user <b> é 雨 🙂 \n \n\n : [A]"
_WORDS = _PROSE.split(" ")


def template(name, tags=False):
    opening, closing = ("{% generation %}", "{% endgeneration %}") if tags else ("{% if 1 %}", "{% endif %}")
    return TEMPLATES[name].replace("«", opening).replace("»", closing)


def sentence(draw):
    words = " ".join(draw.choices(_WORDS, k=draw.randint(1, 12)))
    return draw.choice(["", "", " ", "\n"]) + draw.choice("abT") + words + draw.choice(["", "", " ", "\n"])


def conversation(draw):
    """A row with `messages` and `tools`, of up to five rounds."""
    turns, tools = [{"role": "system", "content": sentence(draw)}] * (draw.random() < 0.4), draw.random() < 0.4
    for _ in range(draw.randint(1, 5)):
        turns.append({"role": "user", "content": sentence(draw)})
        if tools and draw.random() < 0.6:
            call = {"name": "weather", "arguments": draw.choice([{"n": 3}, {"town": "Alby", "n": None}, {"n": 0.5}])}
            turns.append({"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]})
            turns.append({"role": "tool", "content": sentence(draw)})
        thought = {draw.choice(["thinking", "reasoning_content"]): sentence(draw)} if draw.random() < 0.3 else {}
        turns.append({"role": "assistant", "content": sentence(draw), **thought})
    return {"messages": turns, "tools": TOOLS if tools else None}


def conversations(count, seed=0):
    draw = random.Random(seed)
    return [conversation(draw) for _ in range(count)]


def write_chat_tokenizer(folder, kind="bytes", chat_template=None):
    """A BPE that adds a BOS: over bytes, as GPT-2's is, or over "pieces" of words, as Llama 2's is."""
    trainers = pytest.importorskip("tokenizers.trainers", reason="tokenizers 1.x cannot train a tokenizer")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    tokenizer, draw = Tokenizer(models.BPE()), random.Random(0)
    if kind == "bytes":
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always", split=False)
        tokenizer.decoder, alphabet = decoders.Metaspace(), [chr(code) for code in range(33, 127)]
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([f"assistant\n{sentence(draw)} [A] {sentence(draw)}" for _ in range(200)], trainer)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    write(folder / "tokenizer.json", tokenizer.to_str())
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    write(folder / "tokenizer_config.json", json.dumps(config))
    if chat_template:
        write(folder / "chat_template.jinja", chat_template)
    return str(folder)
