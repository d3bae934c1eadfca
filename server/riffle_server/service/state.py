"""What the calls of one server share."""

from __future__ import annotations

import os
import secrets
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from riffle import RecipeError, RiffleError
from riffle_server.blocks.budget import Budget
from riffle_server.blocks.store import BlockStore
from riffle_server.catalog.catalog import Catalog
from riffle_server.catalog.runners.tasks import Runner
from riffle_server.machine import memory_limit
from riffle_server.recipe.sizes import format_size, parse_size
from riffle_server.service.access.grants import Access
from riffle_server.service.access.recipes import Recipes, local_path
from riffle_server.service.jobs.commits import Commits
from riffle_server.service.jobs.jobs import Jobs
from riffle_server.service.jobs.opener import Opener
from riffle_server.service.jobs.rates import Rates
from riffle_server.service.jobs.records import JobRecords
from riffle_server.service.read.run_ahead import RunAhead
from riffle_server.storage.cache.cache import Cache
from riffle_server.storage.cache.store_cache import StoreCache
from riffle_server.storage.counters import COUNTERS
from riffle_server.storage.state.store import Store
from riffle_server.workers.pool import POOL

_MIN_MEMORY = 1 << 20
MAX_CONSUMERS = 8192


def _user_folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default) / "riffle"


def _default_memory() -> int:
    """The other half is for Python and its libraries, and for the training that a private server runs beside."""
    return min(4 << 30, memory_limit() // 2)


@dataclass(frozen=True, slots=True)
class Resources:
    """Where a server keeps things, and how much it may."""

    state: str | None = None  # a folder or URL. One that is given also holds scans and tokenized shards, for others
    cache: Path = field(default_factory=lambda: _user_folder("XDG_CACHE_HOME", ".cache"))
    memory: int = field(default_factory=_default_memory)
    disk: int = 50 << 30
    reread: bool = False

    @classmethod
    def of(
        cls, state: str | None = None, cache: str | None = None, memory: str | None = None, disk: str | None = None
    ) -> Resources:
        """From flags as they were typed. What is not given comes from RIFFLE_STATE, RIFFLE_MEMORY and so on."""
        chosen: dict[str, Any] = {}
        flags = (
            ("state", state, str),
            ("cache", cache, local_path),
            ("memory", memory, parse_size),
            ("disk", disk, parse_size),
        )
        for name, given, parse in flags:
            if text := given or os.environ.get(f"RIFFLE_{name.upper()}"):
                try:
                    chosen[name] = parse(text)
                except (ValueError, RecipeError) as error:
                    raise RecipeError(f"--{name} (RIFFLE_{name.upper()}): {error}") from None
        if chosen.get("memory", _MIN_MEMORY) < _MIN_MEMORY:
            raise RecipeError(f"--memory (RIFFLE_MEMORY) must be at least {format_size(_MIN_MEMORY)}.")
        return cls(**chosen)

    def catalog(self, runner: Runner | None = None, *, store_only: bool = False) -> Catalog:
        """With `store_only`, results are cached in the state store and not on this machine's disk."""
        POOL.budget = Budget(self.memory).workers  # every command that scans comes this way
        store = Store(self.state or str(_user_folder("XDG_STATE_HOME", ".local/state")))
        if store_only:
            return Catalog(store, StoreCache(self.cache, self.disk, store), runner)
        return Catalog(store, Cache(self.cache, self.disk, store if self.state else None), runner)


class OpenRead(Protocol):
    def end(self, error: RiffleError) -> None: ...

    def check_access(self) -> None: ...


class ServerState:
    def __init__(
        self, recipes: Recipes, resources: Resources, access: Access | None = None, max_consumers: int = MAX_CONSUMERS
    ) -> None:
        self.recipes, self.access, self.max_consumers = recipes, access or Access(), max_consumers
        self.catalog = resources.catalog()
        self.blocks = BlockStore(resources.memory, self.catalog.cache, resources.reread, POOL)
        self.jobs = Jobs()
        self.opener = Opener(self.catalog, self.blocks, self.jobs)
        self.run_ahead = RunAhead(self.blocks)
        self.replica = secrets.randbits(64)
        self.reads: set[OpenRead] = set()
        self.is_stopping = False

        self.commits = Commits(self.catalog)
        self.records = JobRecords(self.catalog.store, self.jobs)

        self.started_at = time.monotonic()
        self.calls_ended: Counter[tuple[str, str]] = Counter()  # by method and code
        self.rates = Rates(self.totals())
        # For status. They are apart, so that a store that hangs cannot hide what is known without it.
        self.record_readers = ThreadPoolExecutor(2, "status")
        self.describers = ThreadPoolExecutor(1, "status")

    def totals(self) -> tuple[int, ...]:
        """Samples and bytes sent; bytes, requests and retries of storage; blocks decoded."""
        sent, read = self.jobs.totals, COUNTERS
        return sent.samples, sent.bytes, read.bytes_read, read.requests, read.retries, self.blocks.loads
