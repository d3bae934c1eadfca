"""Commits: checkpoints that a server stores under a job's name."""

from __future__ import annotations

import time
from typing import TypeVar

from google.protobuf.message import Message

from riffle._transport.channel import Lost, call_once
from riffle._transport.connection import Connection
from riffle._wire.errors import RecipeError
from riffle.v1 import riffle_pb2 as pb
from riffle.v1.checkpoint_pb2 import Checkpoint

R = TypeVar("R", bound=Message)

# A paused replica is soon given up, and a slow state store gets longer in each round.
_FIRST_DEADLINE_SECONDS, _LAST_DEADLINE_SECONDS = 8.0, 128.0


def commit(connection: Connection, request: pb.Open, label: str, checkpoint: Checkpoint) -> None:
    message = pb.CommitRequest(
        recipe=request.recipe, job=_job_of(request), label=label, checkpoint=checkpoint, time=time.time_ns()
    )
    connection.send(ack=pb.Ack(step=checkpoint.step))  # so that status is not behind the commit
    while later := _ask(connection, "Commit", message, pb.CommitReply).outdated_by:
        message.time = later + 1


def commits(connection: Connection, request: pb.Open) -> dict[str, str]:
    message = pb.CommitsRequest(recipe=request.recipe, job=_job_of(request))
    return {each.label: each.checkpoint for each in _ask(connection, "Commits", message, pb.CommitsReply).commits}


def _job_of(request: pb.Open) -> str:
    if not request.job:
        raise RecipeError(
            'commits belong to a job, and this stream has a default name that other runs share. Give it job="NAME".'
        )
    return request.job


def _ask(connection: Connection, method: str, message: Message, reply: type[R]) -> R:
    seconds = _FIRST_DEADLINE_SECONDS

    def ask_each_replica() -> R:
        nonlocal seconds
        faults = []
        for endpoint in connection.endpoints():
            try:
                return call_once(connection.server, endpoint, method, message, reply, seconds)
            except Lost as error:
                faults.append(f"{endpoint.shown}: {error}")
        seconds = min(2 * seconds, _LAST_DEADLINE_SECONDS)
        raise Lost("; ".join(faults[:4]))

    with connection.lock:
        return connection.persist(ask_each_replica)
