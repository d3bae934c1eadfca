"""Runs replicas on a Ray cluster. Ray places and restarts them."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from riffle._ray.replica import Replica
from riffle._ray.roster import check_name
from riffle._ray.watcher import NAMESPACE, replica_actors
from riffle._wire.errors import RecipeError, Unavailable
from riffle._wire.ray_cluster import join_cluster

__all__ = ["serve", "stop"]


def serve(
    recipes: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    replicas: int = 2,
    *,
    name: str = "riffle",
    cpus: float = 1,
    timeout: float = 300,
    **flags: str | int | os.PathLike[str] | None,
) -> str:
    """Starts replicas, spread over the nodes, and gives the `server` for streams once all of them listen.

    `recipes` and `flags` are those of `riffle serve`: `tls_cert="a.pem"` is `--tls-cert a.pem`, and `insecure=True` is
    `--insecure`. Every node needs the files that they name. Each replica reserves `cpus` of Ray's CPUs. The replicas
    outlive this program, until `stop(name)`.
    """
    check_name(name)
    if not (isinstance(replicas, int) and replicas >= 1 and cpus >= 0):
        raise RecipeError(f"replicas is {replicas!r} and cpus is {cpus!r}. Give at least 1 and at least 0.")
    arguments = [os.fspath(each) for each in ([recipes] if isinstance(recipes, str | os.PathLike) else recipes)]
    for key, value in flags.items():
        if value is not None and value is not False:
            arguments.append(f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}"))
    ray = join_cluster()
    if replica_actors(name):
        raise RecipeError(f'replicas named "{name}" already run on this cluster. Stop them, or choose another name.')
    template = ray.remote(
        num_cpus=cpus, max_restarts=-1, lifetime="detached", namespace=NAMESPACE, scheduling_strategy="SPREAD"
    )(Replica)
    actors = []
    try:
        for number in range(replicas):
            actors.append(template.options(name=f"{name}/{number}").remote(arguments, str(Path.cwd())))
        _wait_until_listening(ray, actors, timeout)
    except BaseException:
        _kill(ray, actors, name)
        raise
    return f"ray:{name}@{ray.get_runtime_context().gcs_address}"


def stop(name: str = "riffle") -> int:
    """Stops the replicas of a name, or of a `server` that `serve` gave, and says how many there were."""
    name, _, cluster = name.removeprefix("ray:").partition("@")
    ray = join_cluster(cluster or None)
    actors = replica_actors(name)
    _kill(ray, list(actors.values()), name)
    return len(actors)


def _kill(ray: Any, actors: list[Any], name: str) -> None:
    """Waits a little for Ray to free the name, so that it can be used again at once."""
    for actor in actors:
        ray.kill(actor)
    deadline = time.monotonic() + 10
    while actors and replica_actors(name) and time.monotonic() < deadline:
        time.sleep(0.1)


def _wait_until_listening(ray: Any, actors: list[Any], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    for number, actor in enumerate(actors):
        try:
            while not ray.get(actor.address.remote(), timeout=max(deadline - time.monotonic(), 0.001)):
                if failure := ray.get(actor.failure.remote(), timeout=timeout):
                    raise RecipeError(f"replica {number} did not start {failure}")
                if time.monotonic() > deadline:
                    raise TimeoutError
                time.sleep(0.1)
        except TimeoutError:
            free = ray.available_resources().get("CPU", 0)
            raise Unavailable(
                f"replica {number} of {len(actors)} did not start in {timeout:g} seconds. The cluster has "
                f"{free:g} free CPUs. Lower `replicas` or `cpus`, or raise `timeout`."
            ) from None
        except ray.exceptions.RayError as error:
            raise Unavailable(f"replica {number} did not start. Is Riffle installed on every node? {error}") from None
