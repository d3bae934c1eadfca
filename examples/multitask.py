"""Mixes five benchmarks as text-to-text tasks, as T5 does, and then evaluates each task.

    python examples/multitask.py DATA_FOLDER

The folder holds each benchmark's files as its authors publish them:

    gsm8k/{train,test}.jsonl                  xcopa/LANGUAGE/{val,test}.LANGUAGE.jsonl
    banking77/{train,test}.csv                blimp/PHENOMENON.jsonl
    gap/gap-{development,test}.tsv
"""

import argparse
from collections import Counter, defaultdict
from pathlib import Path

from evaluate_tasks import print_scores, score_tasks

import riffle


def recipe(data: Path) -> dict:
    def as_text(question: str, answer: str) -> dict:
        return {"template": {"input": question, "target": answer}, "columns": ["input", "target"]}

    return {
        "seed": 1,
        "mix": {"temperature": 2, "cap": 8000},
        "sources": [
            {"name": "gsm8k", "path": data / "gsm8k", **as_text("solve: {question}", "{answer}")},
            {
                "name": "banking77",
                "path": {"train": data / "banking77/train.csv", "test": data / "banking77/test.csv"},
                **as_text("intent: {text}", "{category}"),
            },
            {
                "name": "gap",
                "path": {"train": data / "gap/gap-development.tsv", "test": data / "gap/gap-test.tsv"},
                **as_text("does {Pronoun} mean {A}: {Text}", "{A-coref}"),
            },
            {
                "name": "xcopa",  # it has no training split, so its validation rows stand in
                "mix": "equal",
                "sources": [
                    {"name": file.parent.name, "path": {"train": file, "test": file.parent / "test.*.jsonl"}}
                    for file in sorted(data.glob("xcopa/*/val.*.jsonl"))
                ],
                **as_text("{question} of: {premise} 0: {choice1} 1: {choice2}", "{label}"),
            },
            {
                "name": "blimp",  # it has no splits at all, so a tenth of its rows is held out
                "splits": {"train": 90, "test": 10},
                "split_by": "content",
                "sources": [{"name": file.stem, "path": file} for file in sorted(data.glob("blimp/*.jsonl"))],
                **as_text("correct: {sentence_bad}", "{sentence_good}"),
            },
        ],
    }


class Guesser:
    """Stands in for a model. It answers with the commonest target of the inputs that began with the same word."""

    def __init__(self) -> None:
        self._targets: dict[str, Counter] = defaultdict(Counter)

    def learn(self, inputs: list[str], targets: list[str]) -> None:
        for text, target in zip(inputs, targets, strict=True):
            self._targets[text.split()[0]][target] += 1

    def predict(self, inputs: list[str]) -> list[str]:
        words = [text.split()[0] for text in inputs]
        guesses = {word: max(self._targets[word], key=self._targets[word].get, default="") for word in set(words)}
        return [guesses[word] for word in words]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds the benchmarks")
    data = parser.parse_args().data
    if not (data / "blimp").is_dir():
        parser.error(f"{data} does not hold the benchmarks. --help shows the layout.")
    tasks, model, counts = recipe(data), Guesser(), Counter()

    with riffle.Stream(tasks, batch_size=64) as stream:
        for batch in stream:
            model.learn(batch["input"], batch["target"])
            counts.update(name.split("/")[0] for name in batch.source)
    print(f"Trained on {counts.total():,} samples:")
    for name, count in counts.most_common():
        print(f"  {name:<10} {count / counts.total():6.1%}")

    print("\nExact match on the test splits:")
    print_scores(score_tasks(tasks, model.predict))


if __name__ == "__main__":
    try:
        main()
    except riffle.RiffleError as error:
        raise SystemExit(error) from None
