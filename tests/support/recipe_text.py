"""A recipe that uses every key, and short ways to parse one."""

from riffle_server.recipe.parse import parse_recipe_text

FULL = """\
seed: 7
by: tokens
epoch: 1e6
mix: {temperature: 2, cap: 65_536}
shuffle: {window: 1GiB}
splits: {train: 98, val: 2}
pack: {length: 2048, method: best_fit, too_long: truncate, shift: true, eos: 0, pad: 1}
tokenize: {tokenizer: gpt2}
on_error: skip
accept_changes: [weights, data]
schedule:
  - {at: 1000, weights: {café: 0.1, tasks/gap: 0.9}}
  - {at: 2000, mix: equal}
sources:
  - name: café
    path: [web/, "s3://corpus/more/"]
    scale: 2
    format: {name: tokens, dtype: uint16}
    expect: {rows: 7473, tokens: 1361845}
    storage: {anon: true}
  - name: tasks
    mix: {unimax: {budget: 1000, max_passes: 4}}
    shuffle: false
    columns: [input]
    sources:
      - name: gap
        path: {train: gap-development.tsv, valid: gap-validation.tsv}
        where: [[score, ">=", 3], [lang, in, [en, no]]]
        template: {input: "{{x}} {Pronoun-offset}"}
      - other.jsonl
"""


def parse(text):
    return parse_recipe_text(text.encode(), "/base", "mix", "mix.yaml")


def source(keys):
    return parse(f"sources: [{{path: a, {keys}}}]").sources[0]
