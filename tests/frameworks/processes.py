"""Runs a function on several ranks. They are forked, so that a framework is imported once for all runs."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch

from tests.support.servers import free_port

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENT = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONWARNINGS": "ignore",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_OFFLINE": "1",
}


def run_python(*arguments, cwd):
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": str(ROOT)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=cwd, env=environment, **options) as process:
        try:
            output = process.communicate(timeout=400)[0]
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0, output[-8000:]
    return output


def on_ranks(world_size, function, *arguments):
    """The exit code of the first rank to fail, or 0. As a launcher does, that failure ends the others."""
    context, port = multiprocessing.get_context("fork"), free_port()
    ranks = [
        context.Process(target=_as_rank, args=(rank, world_size, port, function, arguments))
        for rank in range(world_size)
    ]
    for rank in ranks:
        rank.start()
    try:
        while not any(codes := [rank.exitcode for rank in ranks]) and None in codes:
            multiprocessing.connection.wait([rank.sentinel for rank in ranks if rank.is_alive()], timeout=0.1)
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()
    return min((code for code in codes if code), default=0)


def _as_rank(rank, world_size, port, function, arguments):
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
    os.environ.update({name: str(value) for name, value in (variables | {"MASTER_PORT": port}).items()}, **ENVIRONMENT)
    torch.set_num_threads(1)  # the parent's pool of threads is gone
    function(*arguments)


def gathered(value):
    """The value of every rank, in their order."""
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values
