"""Runs `riffle seen` with these arguments. The last line has its seconds after imports, files opened and bytes read."""

import sys
import time

from riffle_server.cli.seen import seen
from riffle_server.storage.counters import COUNTERS

if __name__ == "__main__":
    start = time.monotonic()
    seen.main(sys.argv[1:], standalone_mode=False)
    print(time.monotonic() - start, COUNTERS.opens, COUNTERS.bytes_read)
