"""Runs a schedule of faults on real servers and jobs, then judges what the jobs received."""

import contextlib
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.promises.faults import corpus
from tests.promises.faults.history import check_history, positions_reached
from tests.promises.faults.kinds import KINDS
from tests.promises.faults.site import Abandoned, Site
from tests.support.s3 import S3Server
from tests.support.servers import write_recipe

_SITE_WITH_SEEN = "bucket"


class Harness:
    def __init__(self, seed, schedule, home, say):
        self._seed, self._schedule, self._home, self._say = seed, schedule, home, say
        self._failed, self._failures = threading.Event(), []
        self.landed = []  # the kind of each fault that has struck and been mended
        self.totals = Counter()

    def run(self):
        """Raises Violation if a promise is broken."""
        data = self._home / "data"
        written = corpus.write_corpus(data)
        with S3Server() as s3, contextlib.ExitStack() as stack:
            root, sites = s3.upload(data), []
            for name in self._schedule:
                recipe = corpus.recipe(root, name == _SITE_WITH_SEEN)
                path = write_recipe(self._home / "recipes" / name / "mix.yaml", recipe)
                sites.append(stack.enter_context(Site(name, self._home / name, path, s3, self._failed)))
            self._together(self._visit, [(site,) for site in sites])
        for site in sites:  # before the failures, which a history may explain
            runs, with_seen = site.job.history(), site.name == _SITE_WITH_SEEN
            ids = corpus.calm_order(data, self._home / "calm" / site.name, with_seen, positions_reached(runs))
            expected = [(number, *written[number]) for number in ids]
            edits = corpus.BANNED, {"tables": corpus.SEEN} if with_seen else None
            self.totals["samples checked"] += check_history(runs, expected, corpus.EPOCH, corpus.SIZES, *edits)
            self.totals["runs of jobs"] += len(runs)
            self.totals["commits"] += sum(len(run.events("committed")) for run in runs)
            self.totals["MiB read from S3"] += site.proxy.bytes_sent >> 20
        if self._failures:
            raise self._failures[0]

    def _visit(self, site):
        rng, rounds = random.Random(f"{self._seed} {site.name}"), self._schedule[site.name]
        site.job.start(rng)
        self._together(site.add_server, [(slot,) for slot in site.slots])
        for number, faults in enumerate(rounds, 1):
            site.wait_until_data_flows()
            kinds = " ".join(fault.kind for fault in faults)
            self._say(f"{site.name}, round {number} of {len(rounds)}, after {site.job.steps} steps: {kinds}")
            self._together(self._strike, [(site, fault) for fault in faults])
        site.wait_until_data_flows()
        site.job.kill()
        # A block that the last faults have spoilt may lie in a shuffle window for a while, so those are read out.
        enough = site.job.steps + 16
        site.job.start(rng, world_size=1, workers=0, batch_size=corpus.ROWS_IN_WINDOWS // 16, lists_commits=True)
        site.wait_for(lambda: site.job.steps > enough, "the last run")
        site.job.kill()

    def _strike(self, site, fault):
        time.sleep(fault.delay)
        KINDS[fault.kind].strike(site, fault.target, random.Random(fault.seed))
        self.landed.append(fault.kind)

    def _together(self, work, arguments):
        """The first failure anywhere ends all waiting."""

        def attempt(each):
            try:
                work(*each)
            except Abandoned:
                pass
            except Exception as failure:
                self._failures.append(failure)
                self._failed.set()

        with ThreadPoolExecutor(len(arguments)) as pool:
            try:
                list(pool.map(attempt, arguments))
            except KeyboardInterrupt:
                self._failed.set()
                raise
