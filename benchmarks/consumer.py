"""The process that a loader is measured in. It runs in Riffle's environment or the peers', and imports neither.

It reports its first batch. Then each line of input, `[warm-up, seconds]`, asks for one round, whose start and end it
reports. Reports are JSON lines; times are those of the monotonic clock, which all processes share.
"""

import json
import os
import pkgutil
import sys
import time
from collections.abc import Iterator

from benchmarks.workloads import WORKLOADS


def consume(counts: Iterator[int], seconds: float) -> int:
    samples, end = 0, time.monotonic() + seconds
    while time.monotonic() < end:
        samples += next(counts)
    return samples


def main(function: str, arguments: str, workload: str = "") -> None:
    """`function` yields batches of `workload` for ever. With no workload it touches its own, and yields their sizes."""
    # Libraries print what they like, and forked workers close standard input, so both get new descriptors.
    reports, requests = os.fdopen(os.dup(1), "w"), os.fdopen(os.dup(0))
    os.dup2(2, 1)

    def report(samples: int = 0) -> None:
        print(json.dumps({"time": time.monotonic(), "samples": samples}), file=reports, flush=True)

    batches = pkgutil.resolve_name(function)(**json.loads(arguments))
    counts = map(WORKLOADS[workload].touch, batches) if workload else batches
    report(next(counts))
    for request in requests:
        warm_up, seconds = json.loads(request)
        report(consume(counts, warm_up))
        report(consume(counts, seconds))
    batches.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
