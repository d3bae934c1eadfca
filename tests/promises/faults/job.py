"""A training job as its scheduler sees it: started, killed and started again in another shape."""

import json
import signal

import psutil

from tests.promises.faults import trainer
from tests.promises.faults.history import Run
from tests.promises.faults.processes import Program

MOST_RANKS = 3


class Job:
    def __init__(self, folder, servers):
        """`servers` has each rank's `server` argument."""
        self._folder, self._servers = folder, servers
        self._runs, self._program, self._saved = [], None, None
        self.commit_wish = folder / "commit now"  # while this file exists, the job commits after each step
        (folder / "steps").touch()

    @property
    def steps(self):
        """Those that all ranks have finished, in all runs together."""
        return (self._folder / "steps").stat().st_size

    @property
    def steps_on_their_way(self):
        """At most this many may have been sent before a fault: four spans for each worker."""
        return 4 * max(self.plan["workers"], 1) * max(4 // self.plan["batch_size"], 1)

    def start(self, rng, **settings):
        self.plan = {
            "servers": self._servers,
            "world_size": rng.randint(1, MOST_RANKS),
            "workers": rng.choice([0, 0, 2, 3]),
            "batch_size": rng.randint(2, 6),
            "checkpoint": self._saved,
            "from_commit": False,
            "lists_commits": False,
        } | settings
        folder = self._folder / f"run-{len(self._runs):03}"
        folder.mkdir()
        (folder / "plan.json").write_text(json.dumps(self.plan))
        self._runs.append(folder)
        self._program = Program(folder / "log", {}, trainer.main, folder)

    def ranks(self):
        first = psutil.Process(self._program.pid)
        return [first, *first.children()]

    def has_failed(self):
        program = self._program
        if program is None:
            return False
        is_over = program.exit_status() is not None or (self._runs[-1] / "failed").exists()
        return is_over and program is self._program

    def kill(self, number=signal.SIGKILL):
        if self._program is None:
            return
        program, self._program = self._program, None
        program.kill(number)
        for event in Run.read(self._runs[-1]).events("saved"):
            self._saved = event["checkpoint"]

    def history(self):
        return list(map(Run.read, self._runs))
