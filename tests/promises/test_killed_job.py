"""The main job, end to end: kill everything, and resume elsewhere, in another shape, on a copy of the files."""

import json
import subprocess
import sys
from contextlib import ExitStack
from itertools import islice, product
from pathlib import Path

import pytest

import riffle
from tests.promises import checkers
from tests.promises.checkers import Loop, Received, Sample, record
from tests.promises.corpus import write_source
from tests.promises.trainer import contents
from tests.support.servers import write_recipe

WEIGHTS = {"gsm8k": 0.5, "banking77": 0.3, "blimp": 0.2}
STEPS = 37


@pytest.fixture(params=["written", "real"])
def folder(request, tmp_path):
    if request.param == "real":
        return request.getfixturevalue("shared_data") / "nlp"
    for name, (shards, window) in zip(WEIGHTS, [([300, 1, 99], None), ([2000], None), ([400] * 4, 2)], strict=True):
        write_source(tmp_path / "data" / name, shards, window)
    return tmp_path / "data"


def recipe_at(locate, **keys):
    sources = [{"name": name, "path": locate(name), "weight": weight} for name, weight in WEIGHTS.items()]
    return {"seed": 7, "shuffle": {"window": "2MiB"}, "sources": sources, **keys}


def train_until_killed(server):
    """Four ranks of two workers, each a process that is killed in mid-epoch, with batches on their way to it."""
    loops, processes = [Loop(rank, 4, [], worker) for rank, worker in product(range(4), range(2))], []
    with ExitStack() as stack:
        for loop in loops:
            arguments = map(str, (server.address, loop.rank, 4, loop.worker, 2, 8, STEPS))
            command, pipe = [sys.executable, "-m", "tests.promises.trainer", *arguments], subprocess.PIPE
            process = stack.enter_context(
                subprocess.Popen(command, cwd=Path(__file__).parents[2], stdin=pipe, stdout=pipe)
            )
            stack.callback(process.kill)
            processes.append(process)
        for loop, process in zip(loops, processes, strict=True):
            for step, epoch, samples, fillers, checkpoint in json.loads(process.stdout.readline()):
                loop.batches.append(Received(step, epoch, [*map(Sample._make, samples)], fillers, checkpoint))
    assert [process.returncode for process in processes] == [-9] * 8
    return loops


def test_a_killed_job_resumes_on_a_new_server_from_s3_with_other_ranks_and_batch_size(folder, tmp_path, serve, s3):
    first = serve(write_recipe(tmp_path / "disk" / "mix.yaml", recipe_at(lambda name: folder / name)))
    with riffle.Stream("mix", 100, server=first.address) as stream:
        unbroken = record(islice(stream, 30), identify=contents).samples
    before = train_until_killed(first)
    first.kill()

    copy = recipe_at(lambda name: s3.upload(folder / name), storage=s3.options)
    second, after = serve(write_recipe(tmp_path / "bucket" / "mix.yaml", copy)), []
    checkpoint = next(loop for loop in before if (loop.rank, loop.worker) == (2, 0)).batches[-1].checkpoint
    for rank in range(3):
        with riffle.Stream("mix", 11, server=second.address, rank=rank, world_size=3, resume=checkpoint) as stream:
            after.append(record(islice(stream, 50), rank, 3, identify=contents))

    checkers.check_elastic([before, after], [sample[1:] for sample in unbroken])
    checkers.check_equal_steps(before, STEPS)
    checkers.check_equal_steps(after, 50)
    checkers.check_independent_consumers(before, WEIGHTS)
    checkers.check_true_shares([sample.source for sample in unbroken], WEIGHTS)
