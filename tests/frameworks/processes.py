"""Runs a function on several ranks. They are forked, so that a framework is imported once for all runs."""

import contextlib
import logging.handlers
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import torch

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENT = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONFAULTHANDLER": "1",
    "PYTHONWARNINGS": "ignore",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_OFFLINE": "1",
}


def run_python(*arguments, cwd):
    """The output goes to a file, since a pipe would be held open by any worker that outlives a killed rank."""
    command = [sys.executable, *map(str, arguments)]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    options = {"cwd": cwd, "env": os.environ | ENVIRONMENT | {"PYTHONPATH": path}, "start_new_session": True}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, **options)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(400)
        finally:
            _end(process)
        log.seek(0)
        output = log.read()
    assert process.returncode == 0, output[-16000:]
    return output


def _end(process):
    """What hangs shows its stacks first. The ranks of torchrun are descendants, but not in the process group."""
    if process.poll() is None:
        for each in reversed([parent := psutil.Process(process.pid), *parent.children(recursive=True)]):
            with contextlib.suppress(psutil.Error):
                each.send_signal(signal.SIGABRT)
                each.wait(1)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@contextlib.contextmanager
def reserved_port():
    """PyTorch's store can listen on it, but the system gives it to no other test in the seconds until then."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def on_ranks(world_size, function, *arguments):
    """The exit code of the first rank to fail, or 0. As a launcher does, that failure ends the others."""
    context = multiprocessing.get_context("fork")
    finished = context.Barrier(world_size)

    def as_rank(rank, port):
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
        os.environ.update({name: str(value) for name, value in variables.items()}, MASTER_PORT=str(port), **ENVIRONMENT)
        torch.set_num_threads(1)  # the parent's pool of threads is gone
        function(*arguments)
        finished.wait(120)  # a slower rank may still need this one's store and sockets

    with reserved_port() as port:
        ranks = [context.Process(target=as_rank, args=(rank, port)) for rank in range(world_size)]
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


def gathered(value):
    """The value of every rank, in their order."""
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def warnings():
    """A list that gains what Riffle logs from now on. For a forked rank, whose handlers end with it."""
    logging.getLogger("riffle").addHandler(handler := logging.handlers.BufferingHandler(1000))
    return handler.buffer
