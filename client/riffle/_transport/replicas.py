"""What one consumer knows of the replicas behind an address: which it relies on, and when to try the others again."""

from __future__ import annotations

import threading
import time

from riffle._transport.discovery import Endpoint, endpoints

_REST_PER_STALL = 8  # so a replica that opens streams but cannot feed them wastes a small share of the time
_LONGEST_REST = 600.0


class Replicas:
    """All replicas that the first look finds are trusted. One that fails or comes later must first answer a probe."""

    def __init__(self, address: str) -> None:
        self.seen: list[Endpoint] = []
        self.trusted: set[Endpoint] = set()
        self._address = address
        self._rests_until: dict[Endpoint, float] = {}
        self._looking: threading.Thread | None = None

    def copy(self) -> Replicas:
        other = Replicas(self._address)
        other.seen, other.trusted, other._rests_until = self.seen, set(self.trusted), dict(self._rests_until)
        return other

    def look_up(self) -> list[Endpoint]:
        """The likeliest to answer come first. While the name service fails, its last answer holds."""
        found = endpoints(self._address)
        if not self.seen:
            self.trusted = set(found)
        self.seen = found or self.seen
        return sorted(self.seen, key=lambda each: 0.0 if each in self.trusted else self._rests_until.get(each, 1.0))

    def look_up_meanwhile(self) -> None:
        if self._looking is None or not self._looking.is_alive():
            self._looking = threading.Thread(target=self.look_up, name="riffle", daemon=True)
            self._looking.start()

    def distrust(self, endpoint: Endpoint, stalled_seconds: float = 0.0) -> None:
        """The longer it held the stream up, the longer it is left alone."""
        self.trusted.discard(endpoint)
        rested = time.monotonic() + min(_REST_PER_STALL * stalled_seconds, _LONGEST_REST)
        self._rests_until[endpoint] = max(rested, self._rests_until.get(endpoint, rested))

    def rested(self) -> set[Endpoint]:
        now = time.monotonic()
        return {each for each in self.seen if self._rests_until.get(each, now) <= now}
