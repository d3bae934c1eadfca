"""One worker of one rank, as a process. It prints what it receives as JSON, and after `steps` waits to be killed."""

import hashlib
import json
import sys

import riffle
from tests.promises.checkers import received


def contents(batch):
    return [hashlib.sha256(repr(row).encode()).hexdigest()[:16] for row in batch.rows()]


def main(server, rank, world_size, worker, workers, batch_size, steps):
    stream = riffle.Stream("mix", batch_size, server=server, rank=rank, world_size=world_size)
    lines = []
    for batch in stream.for_worker(worker, workers):
        if batch.step >= steps:
            print(json.dumps(lines), flush=True)
            sys.stdin.read()
            return
        lines.append(received(batch, contents))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
