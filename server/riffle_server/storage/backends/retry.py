"""Decides how long each kind of storage fault is waited for, and what it is called when it lasts."""

import enum
import itertools
import math
import os
import random
import time
from collections.abc import Callable
from typing import TypeVar

from riffle import AccessDenied, RecipeError, RiffleError, Unavailable
from riffle_server.storage.counters import COUNTERS
from riffle_server.storage.secrets import redact, redact_path

T = TypeVar("T")

_DEFAULT_PATIENCE = 60.0
_LISTING_PATIENCE = 3.0  # an endpoint that cannot be reached for a listing is most often misspelt
_DENIALS = 3  # some stores answer a plain 403 to a key that is being replaced
_FIRST_WAIT, _LONGEST_WAIT = 0.02, 1.0
RESTORE = "Restore the file from the store's archive, or copy it to a storage class that can be read at once."


class Kind(enum.Enum):
    PASSING = enum.auto()  # throttling, 5xx, resets, short bodies, expired credentials
    UNREACHABLE = enum.auto()
    DENIED = enum.auto()
    REFUSED = enum.auto()  # for a reason that other credentials would not cure. The cause holds the fix
    LASTING = enum.auto()


class Fault(Exception):
    """One failed attempt."""

    def __init__(self, kind: Kind, cause: str, code: str = "") -> None:
        super().__init__(cause)
        self.kind = kind
        self.code = code  # the store's name for it


def patience() -> float:
    text = os.environ.get("RIFFLE_STORAGE_PATIENCE") or str(_DEFAULT_PATIENCE)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise RecipeError(f"RIFFLE_STORAGE_PATIENCE is {text!r}. Set it to a number of seconds, such as 60.")
    return seconds


def retrying(attempt: Callable[[], T], verb: str, path: str, *, listing: bool = False, counted: bool = False) -> T:
    """Calls `attempt` until it raises no Fault. What is raised in the end holds no credential, even in its chain."""
    began = time.monotonic()
    denials = 0
    for failures in itertools.count():
        try:
            return attempt()
        except Fault as fault:
            kind, cause = fault.kind, str(fault)
        except RiffleError as error:
            final = type(error)(str(error))
            break
        waited = time.monotonic() - began
        allowed = min(patience(), _LISTING_PATIENCE) if listing and kind is Kind.UNREACHABLE else patience()
        denials += kind is Kind.DENIED
        if kind in (Kind.LASTING, Kind.REFUSED) or denials >= _DENIALS or waited >= allowed:
            final = _give_up(kind, f"Cannot {verb} {redact_path(path)}: {redact(cause).rstrip('.')}.", waited)
            break
        COUNTERS.add(retries=int(counted))
        longest = min(_LONGEST_WAIT, _FIRST_WAIT * 2 ** min(failures, 16))
        time.sleep(min(random.uniform(longest / 2, longest), allowed - waited))
    raise final


def _give_up(kind: Kind, what: str, waited: float) -> RiffleError:
    if kind is Kind.DENIED:
        return AccessDenied(f"{what} Check the credentials, or set `storage: {{anon: true}}` for a public bucket.")
    if kind is Kind.REFUSED:
        return AccessDenied(what)
    if kind is Kind.PASSING:
        return Unavailable(f"{what} Gave up after {waited:.0f} s. Try again, or raise RIFFLE_STORAGE_PATIENCE.")
    return Unavailable(f"{what} Check the address, the `storage` options and the network.")


def answered(who: str, status: object, message: object) -> str:
    """The cause of a fault, as a sentence in the store's own words."""
    words = str(message or "").strip().partition("\n")[0][:500].rstrip(".")
    return f"{who} answered {status}: {words}." if words else f"{who} answered {status}."


def only_range(data: bytes | None, file_size: int, start: int, stop: int) -> bytes | None:
    if data is None or len(data) == stop - start:
        return data
    if len(data) == file_size:  # a server that ignores ranges
        return data[start:stop]
    raise Fault(Kind.PASSING, f"the answer had {len(data):,} of {stop - start:,} bytes")


def kind_of_status(status: int) -> Kind:
    if status in (401, 403):
        return Kind.DENIED
    return Kind.PASSING if status in (408, 409, 429) or status >= 500 else Kind.LASTING
