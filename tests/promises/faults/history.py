"""Reads what a job's loops wrote down, and judges it by a model that knows nothing of faults.

The model: a run starts where its checkpoint was made. Each step takes the next `world_size * batch_size` positions,
or what is left of the epoch, and rank r has the r-th part. Each position holds what it holds in a calm run.
"""

import itertools
import json
from dataclasses import dataclass

from tests.promises.checkers import BrokenPromise, Sample, check_once_per_pass


class Violation(BrokenPromise):
    def __init__(self, promise, what):
        super().__init__(f"{promise} is broken: {what}")


@dataclass
class Run:
    """A job from one start to the kill that ended it."""

    name: str
    plan: dict
    ranks: list  # each rank's events

    @classmethod
    def read(cls, folder):
        plan = json.loads((folder / "plan.json").read_text())
        paths = [folder / f"rank-{rank}.jsonl" for rank in range(plan["world_size"])]
        lines = [path.read_text().split("\n")[:-1] if path.exists() else [] for path in paths]
        return cls(f"{folder.parent.name}/{folder.name}", plan, [list(map(json.loads, each)) for each in lines])

    def events(self, kind, rank=None):
        ranks = self.ranks if rank is None else [self.ranks[rank]]
        return [event for events in ranks for event in events if event["event"] == kind]


def positions_reached(runs):
    batches = (batch for run in runs for batch in run.events("batch"))
    return 1 + max((sample[0] for batch in batches for sample in batch["samples"]), default=0)


def check_history(runs, expected, epoch, sizes, banned=(), seen=None):
    """`expected[position]` is a sample's (id, source, checksum). Returns how many samples were checked.

    `banned` has the ids whose positions must hold fillers, and `seen`, by source, those that sit out the first pass.
    """
    fillers = {position for position, (number, *_) in enumerate(expected) if number in banned}
    places = {None: (0, 0)}  # the step and position at which each checkpoint must resume
    for run in runs:
        for resumed in run.events("resumed"):
            if resumed["checkpoint"] not in places:
                raise Violation("Exact resume", f"{run.name} was given a checkpoint that no loop has received.")
            _check_steps(run, *places[resumed["checkpoint"]], epoch, places, fillers)
        _check_contents(run, expected, fillers)
        for error in run.events("error"):
            raise Violation("Recovery", f"{run.name} failed:\n{error['text']}")
    _check_commits(runs)
    _check_passes(runs, sizes, {position: expected[position][0] for position in fillers}, seen)
    return sum(sum(batch["valid"]) for run in runs for batch in run.events("batch"))


def _check_steps(run, step, position, epoch, places, fillers):
    world_size, batch_size = run.plan["world_size"], run.plan["batch_size"]
    for batches in itertools.zip_longest(*(run.events("batch", rank) for rank in range(world_size))):
        end = min(position + world_size * batch_size, (position // epoch + 1) * epoch)
        each, extra = divmod(end - position, world_size)
        for rank, batch in enumerate(batches):
            if batch is None:  # the run was killed within this step
                continue
            start = position + rank * each + min(rank, extra)
            due = [at for at in range(start, start + each + (rank < extra)) if at not in fillers]
            got = [sample[0] for sample, valid in zip(batch["samples"], batch["valid"], strict=True) if valid]
            if (batch["step"], got) != (step, due):
                raise Violation(
                    "Exact resume",
                    f"rank {rank} of {run.name} was due step {step} with positions {due}, "
                    f"but received step {batch['step']} with {got}.",
                )
        checkpoints = {batch["checkpoint"] for batch in batches if batch}
        if len(checkpoints) > 1:
            raise Violation("Elastic", f"the ranks of {run.name} have different checkpoints after step {step}.")
        step, position = step + 1, end
        if places.setdefault(checkpoints.pop(), (step, position)) != (step, position):
            raise Violation("Exact resume", f"{run.name} has an earlier step's checkpoint after step {step - 1}.")


def _check_contents(run, expected, fillers):
    for batch in run.events("batch"):
        for position, *got in batch["samples"]:
            due = (0, expected[position][1], 0) if position in fillers else expected[position]
            if tuple(got) != due:
                raise Violation(
                    "One order",
                    f"position {position} holds (id, source, checksum) {due}, "
                    f"but step {batch['step']} of {run.name} had {tuple(got)}.",
                )


def _check_passes(runs, sizes, banned, seen):
    """Needs a calm run only for the ids of `banned` positions. It ends where no rank lived to receive a position."""
    batches = (batch for run in runs for batch in run.events("batch"))
    samples = (sample for batch in batches for sample in batch["samples"])
    received = {at: Sample(at, source, banned.get(at, row)) for at, row, source, _ in samples}
    if unbroken := list(itertools.takewhile(bool, map(received.get, itertools.count()))):
        check_once_per_pass(unbroken, sizes, seen=seen)


def _check_commits(runs):
    """A commit that returned is listed ever after, in order. One that was cut short may be listed, but only whole."""
    begun, returned = {}, []
    for run in runs:
        for listing in run.events("commits"):
            listed = listing["commits"]
            if lost := [label for label in returned if label not in listed]:
                raise Violation("Durable commits", f"{lost[0]} had returned, but {run.name} did not find it.")
            if wrong := [label for label, checkpoint in listed.items() if begun.get(label) != checkpoint]:
                raise Violation("Durable commits", f"{run.name} found under {wrong[0]} what was never committed.")
            if list(filter(set(returned).__contains__, listed)) != returned:
                raise Violation("Durable commits", f"{run.name} found the commits out of order.")
        begun |= {event["label"]: event["checkpoint"] for event in run.events("committing")}
        returned += [event["label"] for event in run.events("committed")]
