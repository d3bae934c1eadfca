"""Runs a training example unbroken, killed and resumed, and records what its model saw. The example is not changed.

python -m tests.frameworks.preempted EXAMPLE KILL_AT LAUNCHER

LAUNCHER is `torchrun`, or `fork`, which is quicker. It starts the run that is killed and the one that resumes.
"""

import hashlib
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import torch
import torch._dynamo  # optimizers import it, and it is slow
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.frameworks.processes import on_ranks, reserved_port


def watch(main, run, folder, kill_at=0):
    """Writes a line for each optimizer step: the samples that reached the model's first layer, and its weights."""
    samples, steps = [], []

    def note_samples(layer, inputs):
        is_first = isinstance(layer, torch.nn.Conv2d) or getattr(layer, "num_embeddings", 0) >= 256
        if is_first and layer.training:
            # Padding (0) depends on a row's neighbours, and so does whether T5's decoder is given its end (1).
            samples.extend(digest([row[(row != 0) & (row != 1)]]) for row in inputs[0])

    def note_step(optimizer, *_):
        weights = [weight.detach() for group in optimizer.param_groups for weight in group["params"]]
        with Path(f"{run}.{os.environ['RANK']}.jsonl").open("a") as log:
            print(json.dumps({"samples": samples, "weights": digest(weights)}), file=log)
        samples.clear()
        steps.append(None)
        if len(steps) == kill_at:
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    torch.nn.modules.module.register_module_forward_pre_hook(note_samples)
    register_optimizer_step_post_hook(note_step)
    main(Path(folder))


def digest(tensors):
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()[:12]


def torchrun(example, *arguments):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with reserved_port() as port:
        command = [*launcher, f"--master-port={port}", "-m", __spec__.name, example, *map(str, arguments)]
        return subprocess.run([sys.executable, *command]).returncode


if __name__ == "__main__":
    example, kill_at, launcher, *run_and_folder = sys.argv[1:]
    main = runpy.run_path(example)["main"]
    if run_and_folder:  # this is one of torchrun's ranks
        watch(main, *run_and_folder, int(kill_at))
        sys.exit()

    def launch(run, folder, kill_at=0):
        if launcher == "torchrun":
            return torchrun(example, kill_at, launcher, run, folder)
        return on_ranks(2, watch, main, run, folder, kill_at)

    if example == "finetune_t5.py":
        from riffle.hf import Trainer  # noqa: F401  (before the forks)
    assert on_ranks(2, watch, main, "unbroken", "unbroken") == 0
    assert launch("killed", "broken", int(kill_at)) != 0
    shutil.copytree("broken", "copy")
    assert launch("resumed", "broken") == 0
    if example in ("pretrain_gpt.py", "finetune_t5.py"):
        assert on_ranks(1, watch, main, "alone", "copy") == 0
