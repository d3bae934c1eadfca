"""The `riffle` command: one file for each subcommand."""

import os

# Before Arrow loads: its allocator should keep the memory of finished blocks until the next ones need it, since
# faulting it in again costs more than filling it.
os.environ.setdefault("MIMALLOC_PURGE_DELAY", "5000")
