"""One run of a training job: ranks in processes of their own, which step together and write down all they receive.

Its folder holds its `plan.json`. Each event is one line written with one system call, so SIGKILL loses none.
"""

import itertools
import json
import logging
import multiprocessing
import os
import sys
import time
import traceback
import zlib

import riffle

STEP_SECONDS = 0.04
SAVE_STEPS, COMMIT_STEPS = 7, 60
PATIENCE = 600


class Recorder:
    def __init__(self, path):
        self._mark = path.with_name("failed")
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def __call__(self, event, **facts):
        os.write(self._file, f"{json.dumps({'event': event, **facts})}\n".encode())

    def guard(self, work, *arguments):
        try:
            work(*arguments)
        except Exception:
            self("error", text=traceback.format_exc())
            self._mark.touch()
            sys.exit(1)


def open_stream(plan, rank, resume):
    server = riffle.Server(plan["servers"][rank], patience=PATIENCE)
    consumer_id = {"rank": rank, "world_size": plan["world_size"]}
    return riffle.Stream("mix", plan["batch_size"], server=server, job="soak", resume=resume, **consumer_id)


def in_turn(streams):
    """Each batch with its stream, in the order in which a DataLoader would take them, epoch after epoch."""
    while True:
        loops = [zip(stream, itertools.repeat(stream)) for stream in streams]
        while loops:
            loop = loops.pop(0)
            if taken := next(loop, None):
                yield taken
                loops.append(loop)


def describe(batch):
    checksums = [
        zlib.crc32(loaded or (text or "").encode()) for text, loaded in zip(batch["text"], batch["loaded"], strict=True)
    ]
    samples = zip(batch.position.tolist(), batch["id"].tolist(), batch.source, checksums, strict=True)
    return {
        "step": batch.step,
        "samples": list(samples),
        "valid": batch.valid.tolist(),
        "checkpoint": batch.checkpoint,
    }


def train(folder, plan, rank, resume, barrier, record):
    logging.basicConfig(format=f"%(asctime)s rank {rank}: %(message)s")
    stream = open_stream(plan, rank, resume)
    streams = [stream.for_worker(index, plan["workers"]) for index in range(plan["workers"])] or [stream]
    if plan["workers"]:
        stream.close()
    wish = folder.parent / "commit now"
    with (folder.parent / "steps").open("ab", buffering=0) as steps:
        for batch, giver in in_turn(streams):
            record("batch", **describe(batch))
            time.sleep(STEP_SECONDS)
            barrier.wait()
            if rank:
                continue
            steps.write(b".")
            if batch.step % SAVE_STEPS == 0:
                record("saved", checkpoint=batch.checkpoint)
            if batch.step % COMMIT_STEPS == 0 or wish.exists():
                label = f"{folder.name}-step-{batch.step}"
                record("committing", label=label, checkpoint=batch.checkpoint)
                giver.commit(label)
                record("committed", label=label, checkpoint=batch.checkpoint)


def launch(folder, record):
    plan = json.loads((folder / "plan.json").read_text())
    resume = plan["checkpoint"]
    if plan["from_commit"] or plan["lists_commits"]:
        with open_stream(plan, 0, None) as stream:
            commits = stream.commits()
        record("commits", commits=commits)
        resume = next(reversed(commits.values()), None) if plan["from_commit"] else resume
    record("resumed", checkpoint=resume)
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(plan["world_size"])
    for rank in range(1, plan["world_size"]):
        own = Recorder(folder / f"rank-{rank}.jsonl")
        context.Process(target=own.guard, args=(train, folder, plan, rank, resume, barrier, own), daemon=True).start()
    train(folder, plan, 0, resume, barrier, record)


def main(folder):
    record = Recorder(folder / "rank-0.jsonl")
    record.guard(launch, folder, record)
