"""What this process has read from data files. The state store and the cache are not counted."""

import threading


class Counters:
    """Totals that only grow. Read the fields directly, and change them through `add`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.bytes_read = 0
        self.requests = 0  # ranged reads that gave their bytes
        self.retries = 0  # attempts that failed and were made again
        self.opens = 0  # local files opened or mapped
        self.open_seconds = 0.0
        self.read_seconds = 0.0  # summed over threads, with opening and retries

    def add(self, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                setattr(self, name, getattr(self, name) + amount)


COUNTERS = Counters()
