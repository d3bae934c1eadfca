"""The `riffle` command: one file for each subcommand."""

import os
from importlib.metadata import version

# Arrow's jemalloc reads its settings once, as pyarrow is imported, and every server starts in this package.
# With few arenas that keep their free pages, a new block takes the place of an old one with no page faults, which wins
# a quarter on text. The server releases those pages itself, which an older Arrow cannot do.
if int(version("pyarrow").partition(".")[0]) >= 27:
    os.environ.setdefault("JE_ARROW_MALLOC_CONF", f"narenas:{1 + (os.cpu_count() or 1) // 16},dirty_decay_ms:-1")
