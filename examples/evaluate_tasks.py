"""Scores each task of a recipe. The scores are the same on any number of ranks.

    python examples/evaluate_tasks.py RECIPE
    torchrun --nproc-per-node 3 examples/evaluate_tasks.py RECIPE

The recipe's samples need the columns `input` and `target`, and a split "test".
"""

import argparse
import os
from collections import Counter
from collections.abc import Callable

import riffle

Tally = Counter[tuple[str, bool]]  # samples, by task and by whether the answer was right


def score_tasks(recipe: str | dict, predict: Callable[[list[str]], list[str]], **stream_options) -> Tally:
    """This rank's part. Tallies are whole numbers, so those of all ranks add up exactly, as means of means do not."""
    tally: Tally = Counter()
    with riffle.Stream(recipe, 32, split="test", evaluation=True, single_source=True, **stream_options) as stream:
        for batch in stream:
            answers = predict(batch["input"])  # fillers too, so that ranks which share a model stay in step
            for task, answer, target, valid in zip(batch.source, answers, batch["target"], batch.valid, strict=True):
                if valid:
                    tally[task, answer == target] += 1
    return tally


def print_scores(tally: Tally) -> None:
    tasks = sorted({task for task, _ in tally})
    totals = {task: tally[task, True] + tally[task, False] for task in tasks}
    scores = {task: tally[task, True] / totals[task] for task in tasks}
    overall = sum(tally[task, True] for task in tasks) / tally.total()
    for task in tasks:
        print(f"  {scores[task]:7.2%} of {totals[task]:>6,}  {task}")
    print(f"  {overall:7.2%} of {tally.total():>6,}  all samples")
    print(f"  {sum(scores.values()) / len(tasks):7.2%} {'':9}  mean of the tasks")


def last_word(inputs: list[str]) -> list[str]:
    """Stands in for a model."""
    return [text.rpartition(" ")[2] for text in inputs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    recipe = parser.parse_args().recipe
    if "WORLD_SIZE" not in os.environ:
        return print_scores(score_tasks(recipe, last_word))

    import torch.distributed as distributed

    distributed.init_process_group("gloo")
    tallies = [Counter() for _ in range(distributed.get_world_size())]
    distributed.all_gather_object(tallies, score_tasks(recipe, last_word))
    if distributed.get_rank() == 0:
        print_scores(sum(tallies, Counter()))
    distributed.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except riffle.RiffleError as error:
        raise SystemExit(error) from None
