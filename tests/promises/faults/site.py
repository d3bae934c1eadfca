"""One deployment under test: its servers, their way to S3, their cache disk, a job, and the relays between them."""

import contextlib
import itertools
import re
import time
from collections import deque
from functools import partial

from tests.promises.faults import sandbox
from tests.promises.faults.history import Violation
from tests.promises.faults.job import MOST_RANKS, Job
from tests.promises.faults.processes import Program, riffle_command
from tests.promises.faults.relay import Relay
from tests.support.s3_proxy import S3Proxy

# FOLDER is one server with its state in a folder. It listens on a Unix socket, so spans go through shared memory.
# BUCKET is one server with its state in S3. REPLICAS are three that share a state folder.
FOLDER, BUCKET, REPLICAS = SITES = "folder", "bucket", "replicas"
SERVERS = {FOLDER: 1, BUCKET: 1, REPLICAS: 3}
STUCK_SECONDS = 180


class Abandoned(Exception):
    """The run has failed elsewhere."""


class Site(contextlib.ExitStack):
    """A slot is an address that the job knows. Replicas have a spare one, where the next of them will start."""

    def __init__(self, name, home, recipe, s3, failed):
        super().__init__()
        self.name, self.home, self._recipe, self._failed = name, home, recipe, failed
        self.slots = list(range(SERVERS[name]))
        self.spare_slot = len(self.slots)
        self.servers, self._addresses, self._names = {}, {}, {}  # by slot
        self._numbers = itertools.count()
        self._state = f"{s3.new_prefix()}/state" if name == BUCKET else home / "state"
        self.disk = home / "disk"
        self.disk.mkdir(parents=True)
        if sandbox.is_inside():
            self.enter_context(sandbox.small_disk(self.disk, "64m"))
        self.proxy = self.enter_context(S3Proxy(s3, delay_seconds=1.0))
        self.cuts = deque()
        self.relays = [
            [self._relay(slot) for slot in range(self.spare_slot + (name == REPLICAS))] for _ in range(MOST_RANKS)
        ]
        self.job = Job(home, [",".join(relay.address for relay in relays) for relays in self.relays])
        self.callback(lambda: [server.kill() for server in self.servers.values()])
        self.callback(self.job.kill)

    def add_server(self, slot):
        """One with an empty cache, and too little memory for its shuffle windows."""
        self._names[slot] = f"server-{next(self._numbers)}"
        self.start_server(slot)

    def start_server(self, slot):
        listen = f"unix:{self.home}/socket" if self.name == FOLDER else "127.0.0.1:0"
        places = "--listen", listen, "--state", self._state, "--cache", self.disk / self._names[slot]
        budgets = "--memory", "3MiB" if self.name == REPLICAS else "6MiB", "--disk", "32MiB", "--reread"
        log = self.home / f"{self._names[slot]}.log"
        log.touch()
        seen = log.stat().st_size

        def address():
            if server.exit_status() is not None:
                raise Violation("Recovery", f"a server did not start. Its log is {log}.")
            return re.search(rb"^listening on (.+)\n", log.read_bytes()[seen:], re.M)

        server = Program(log, self.proxy.env, riffle_command, "serve", self._recipe, *places, *budgets)
        self.servers[slot] = server
        self.wait_for(address, "a server to start")
        self._addresses[slot] = address()[1].decode()

    def kill_server(self, slot):
        self._addresses[slot] = None
        self.servers[slot].kill()

    def wait_for(self, condition, what):
        deadline = time.monotonic() + STUCK_SECONDS
        while not condition():
            if self._failed.wait(0.05):
                raise Abandoned
            if self.job.has_failed():
                raise Violation("Recovery", f'the job of site "{self.name}" has ended by itself.')
            if time.monotonic() > deadline:
                raise Violation("Recovery", f'site "{self.name}" has waited {STUCK_SECONDS} s for {what}.')

    def wait_until_data_flows(self):
        enough = self.job.steps + self.job.steps_on_their_way
        self.wait_for(lambda: self.job.steps > enough, "data to flow")
        for server in self.servers.values():
            if server.exit_status() is not None:
                raise Violation("Recovery", f'a server of site "{self.name}" has ended by itself.')

    def _relay(self, slot):
        return self.enter_context(contextlib.closing(Relay(partial(self._addresses.get, slot), self.cuts)))
