"""Documents whose tokens say where they came from, and a model's loss on them one by one."""

import json
import random

import torch
import transformers

VOCABULARY, LENGTH = 600, 16


def write_documents(folder, stored=(), **pack):
    """No token comes twice. Returns a recipe, and for each real token its document and its label, or -100."""
    draws, rows, facts = random.Random(0), [], {}
    for number in range(24):
        tokens = list(range(number * 24 + 1, number * 24 + 1 + draws.choice([1, 2, 3, 5, 7, 8, 9, 17, 21])))
        row = {
            "labels": [draws.choice([-100, token, token, token + 1]) for token in tokens],
            "loss_mask": [draws.choice([0, 1, 1]) for _ in tokens],
            "attention_mask": [draws.choice([0, 1, 1, 1]) for _ in tokens],
        }
        rows.append(row := {"input_ids": tokens} | {name: row[name] for name in stored})
        for index, token in enumerate(tokens):
            own = {name: values[index] for name, values in row.items()}
            if own.get("attention_mask", 1):
                facts[token] = number, own.get("labels", token) if own.get("loss_mask", 1) else -100
    (folder / "documents.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {"sources": [{"path": str(folder / "documents.jsonl")}]}
    return recipe | ({"pack": {"length": LENGTH, **pack}} if pack else {}), facts


def documents_of(batches, facts, shift=False):
    """The tokens and labels of each document, or of its part in one sequence. Of a batch it reads only the tokens."""
    documents = []
    for batch in batches:
        for row, is_valid in zip(batch.rows(), batch.valid, strict=True):
            tokens, parts = row["input_ids"], {}
            if shift:  # a sequence ends in one more token, which is its last one's successor if that is in the document
                tokens = [*tokens, tokens[-1] + 1] if tokens[-1] in facts else tokens
            for token in tokens:
                if token in facts and is_valid:
                    parts.setdefault(facts[token][0], []).append(token)
            documents += [{"input_ids": part, "labels": [facts[each][1] for each in part]} for part in parts.values()]
    return documents


@torch.no_grad()
def loss_alone(model, documents):
    losses = []
    for document in documents:
        logits = model(input_ids=torch.tensor([document["input_ids"]])).logits[0].log_softmax(-1)
        losses += [-logits[index, label] for index, label in enumerate(document["labels"][1:]) if label != -100]
    return torch.stack(losses).mean().item()


def llama(attention="sdpa", kind=transformers.LlamaForCausalLM):
    """Its weights are large, so that what a token sees shows in the loss."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.5, **sizes)
    config._attn_implementation = attention
    return kind(config)
