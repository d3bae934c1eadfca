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

    def add(
        self,
        *,
        bytes_read: int = 0,
        requests: int = 0,
        retries: int = 0,
        opens: int = 0,
        open_seconds: float = 0.0,
        read_seconds: float = 0.0,
    ) -> None:
        with self._lock:
            self.bytes_read += bytes_read
            self.requests += requests
            self.retries += retries
            self.opens += opens
            self.open_seconds += open_seconds
            self.read_seconds += read_seconds


COUNTERS = Counters()
