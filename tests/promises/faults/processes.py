"""Starts programs by forking a process that has imported them, since imports would take most of a run's time."""

import contextlib
import multiprocessing.connection
import os
import signal
import sys
import threading

_PRELOADED = ["riffle_server.cli.main", "riffle_server.cli.serve", "riffle_server.service.shared"]
_PRELOADED += [
    "riffle_server.storage.backends.s3",
    "riffle_server.formats.tables.parquet",
    "riffle_server.formats.text.jsonl",
]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.promises.faults.harness", *_PRELOADED])
_lock = threading.Lock()  # multiprocessing loses an exit status if two threads ask for it at once


class Program:
    """Calls `main(*arguments)` in a process group of its own, with all output appended to `log`."""

    def __init__(self, log, env, main, *arguments):
        self._process = _context.Process(target=_run, args=(log, env, main, arguments))
        with _lock:
            self._process.start()
        self.pid = self._process.pid

    def exit_status(self):
        with _lock:
            return self._process.exitcode

    def send_signal(self, number):
        if self.exit_status() is None:
            for send in (os.killpg, os.kill):  # it may not have its group yet
                with contextlib.suppress(ProcessLookupError):
                    return send(self.pid, number)

    def kill(self, number=signal.SIGKILL):
        self.send_signal(number)
        while self.exit_status() is None:
            multiprocessing.connection.wait([self._process.sentinel], 0.1)
        with contextlib.suppress(ProcessLookupError):  # its children
            os.killpg(self.pid, signal.SIGKILL)


def riffle_command(*arguments):
    from riffle_server.cli.main import main

    sys.argv = ["riffle", *map(str, arguments)]
    main()


def _run(log, env, main, arguments):
    os.setsid()
    os.environ.update(env)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    main(*arguments)
