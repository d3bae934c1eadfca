"""Backs off between failed attempts, and gives up when they have taken the server's `patience`."""

from __future__ import annotations

import random
import time

from riffle._transport.call import SILENCE_SECONDS
from riffle._transport.channel import Lost, no_answer
from riffle._transport.server import PRIVATE, Server

_FIRST_PATIENCE, _PATIENCE = 15.0, 120.0  # a server that has never answered is more likely mistyped than restarting
_SHORTEST_WAIT, _LONGEST_WAIT = 0.02, 2.0
_random = random.SystemRandom()  # the user's generator must not move, and forked workers must not retry in step


class Patience:
    """For one run of failures. It adds up waits and attempts, since the clock also runs while a process is paused."""

    def __init__(self, server: Server, has_answered: bool) -> None:
        default = _PATIENCE if has_answered else _FIRST_PATIENCE
        self._address, self._seconds = server.address, default if server.patience is None else server.patience
        self._spent = 0.0
        self._attempt_began = time.monotonic()

    def bear(self, fault: Lost) -> None:
        """Returns when it is time for the next attempt, or raises Unavailable."""
        self._spent += min(time.monotonic() - self._attempt_began, SILENCE_SECONDS)
        if self._spent >= self._seconds:
            raise no_answer(self._explain(fault)) from None
        wait = min(_SHORTEST_WAIT + self._spent / 4, _LONGEST_WAIT) * _random.uniform(0.5, 1.0)
        wait = min(wait, self._seconds - self._spent)
        time.sleep(wait)
        self._spent += wait
        self._attempt_began = time.monotonic()

    def _explain(self, fault: Lost) -> str:
        failure = f"for {self._spent:.0f} seconds ({fault})"
        if self._address == PRIVATE:
            return f"no answer from the private server {failure}. If memory is short, lower RIFFLE_MEMORY."
        return (
            f"no answer from the Riffle server at {self._address} {failure}. Check that `riffle serve` runs there. "
            "To wait longer, raise `patience`."
        )
