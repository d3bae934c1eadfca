"""Starts the private server, as `python -m riffle_server.cli.private DESCRIPTOR STEM`. Only the client runs this."""

import os
import sys

_LOCAL_RANKS = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")


def _use_all_cores_of_job() -> None:
    """A launcher may bind each rank to cores of its own, but the server that one of them starts works for all."""
    if hasattr(os, "sched_setaffinity") and (len(os.sched_getaffinity(0)) == 1 or os.environ.keys() & _LOCAL_RANKS):
        os.sched_setaffinity(0, range(os.cpu_count() or 1))  # the kernel keeps to the cpuset of the job or container


if __name__ == "__main__":
    if os.fork():  # the client waits for this process, and so leaves no zombie
        os._exit(0)
    _use_all_cores_of_job()  # before any module counts them

    import logging
    import socket
    from pathlib import Path

    from riffle_server.service.private import serve_privately
    from riffle_server.service.process import run_and_exit

    # Only warnings are logged, since a log that is not empty is kept.
    run_and_exit(serve_privately(socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2])), logging.WARNING)
