"""The server that `riffle serve` runs, and its settings."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from riffle import RecipeError
from riffle_server.service.access.grants import Access
from riffle_server.service.access.listening import Address, Tls
from riffle_server.service.access.recipes import ServedRecipes
from riffle_server.service.server import serving
from riffle_server.service.standard_services import StandardServices
from riffle_server.service.state import MAX_CONSUMERS, Resources, ServerState

log = logging.getLogger(__name__)

DEFAULT_ADDRESS = "127.0.0.1:7470"


@dataclass(frozen=True, slots=True)
class Settings:
    """The arguments of `riffle serve`. Those that would expose data raise, unless `insecure` is set."""

    recipes: Sequence[str | Path]
    listen: str = DEFAULT_ADDRESS
    resources: Resources = field(default_factory=Resources)
    metrics: str | None = None
    health: str | None = None
    tls_cert: str | Path | None = None
    tls_key: str | Path | None = None
    client_ca: str | Path | None = None
    access: str | Path | None = None
    insecure: bool = False
    max_consumers: int = MAX_CONSUMERS

    def __post_init__(self) -> None:
        if bool(self.tls_cert) != bool(self.tls_key) or (self.client_ca and not self.tls_cert):
            raise RecipeError("TLS needs both --tls-cert and --tls-key, and --client-ca needs TLS.")
        if (exposure := self.exposure()) and not self.insecure:
            raise RecipeError(f"{exposure} On a network that you trust, --insecure allows it.")

    @property
    def tls(self) -> Tls | None:
        if not (self.tls_cert and self.tls_key):
            return None
        return Tls(Path(self.tls_cert), Path(self.tls_key), Path(self.client_ca) if self.client_ca else None)

    def exposure(self) -> str | None:
        """Says what other machines can reach unguarded, if anything."""
        flags = {"--listen": self.listen} | ({"--metrics": self.metrics} if self.metrics else {})
        reachable = [f"{flag} {text}" for flag, text in flags.items() if not Address.parse(text, flag).is_loopback]
        lacking = [] if self.tls_cert else ["TLS (--tls-cert and --tls-key)"]
        lacking += [] if self.access or self.client_ca else ["a way to identify clients (--access or --client-ca)"]
        if reachable and lacking:
            return f"Other machines can reach {' and '.join(reachable)}, but the server lacks {' and '.join(lacking)}."
        return None


async def serve_shared(settings: Settings, announce: Callable[[str], object]) -> None:
    """Serves until SIGTERM or SIGINT, then drains. `announce` gets the addresses, with the ports that were chosen."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    recipes = ServedRecipes([Path(each) for each in settings.recipes])
    access = Access(Path(settings.access) if settings.access else None)
    state = ServerState(recipes, settings.resources, access, settings.max_consumers)
    async with contextlib.AsyncExitStack() as stack:
        standard, url, health = StandardServices(), None, None
        if settings.health:
            health = await stack.enter_async_context(standard.serving_health(settings.health))
        if settings.metrics:
            from riffle_server.service.monitoring.web import serving_http

            url = await stack.enter_async_context(serving_http(state, settings.metrics, settings.tls))
        address = await stack.enter_async_context(serving(state, settings.listen, settings.tls, standard))
        if exposure := settings.exposure():
            log.warning("%s", exposure)
        log.info("Serving.", extra={"address": address, "metrics": url or "", "state": state.catalog.store.location})
        addresses = {"listening": address, "metrics": url, "health": health}
        announce("\n".join(f"{what} on {where}" for what, where in addresses.items() if where))
        await stop.wait()
        log.info("Stopping.", extra={"consumers": len(state.reads)})
