"""Checks what a client asks for, and names the status with which each error is sent."""

from __future__ import annotations

from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from riffle import RecipeError, RiffleError
from riffle._wire.status import CODES
from riffle.v1 import riffle_pb2 as pb
from riffle_server.storage.secrets import redact

M = TypeVar("M", bound=Message)

MAX_REQUEST_BYTES = 32 << 20
MAX_BATCH = 1 << 22  # samples for one rank
_MAX_GLOBAL_BATCH = 1 << 26
_MAX_NAME = 256  # characters
MAX_WORKERS = 1 << 12
_MAX_DETAILS = 2500  # bytes: they travel in metadata, up to three times as long, of which gRPC allows 8 KiB


class Stopping(RiffleError):
    """Sent as UNAVAILABLE, which makes a client try again, here or at another replica."""

    def __init__(self) -> None:
        super().__init__("the server is stopping")


def parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise RecipeError(f"the request is not a valid {kind.__name__}. Check the client's protocol.") from None


def check_name(what: str, name: str) -> None:
    """No name is ever joined to a path. One that tries to leave its folder is refused all the same, as a mistake."""
    if not 0 < len(name) <= _MAX_NAME:
        raise RecipeError(f"the name of the {what} has {len(name):,} characters. Use 1 to {_MAX_NAME}.")
    if ".." in name.replace("\\", "/").split("/"):
        raise RecipeError(f'the name of the {what} is {name!r}. Use one without "..".')


def check_open(request: pb.Open) -> None:
    for what, name in (("job", request.job), ("split", request.split)):
        if name:
            check_name(what, name)
    if not request.rank < request.world_size:
        raise RecipeError(f"rank is {request.rank}, but world_size is {request.world_size}. Ranks count from 0.")
    if not request.worker < max(request.workers, 1) <= MAX_WORKERS:
        raise RecipeError(
            f"worker {request.worker} of {request.workers} cannot be. Use at most {MAX_WORKERS:,}, from 0."
        )
    if request.batch_sizes and not request.single_source:
        raise RecipeError("a batch size for each source needs single_source=True.")
    for size in request.batch_sizes.values() or [request.batch_size]:
        if not 0 < size <= MAX_BATCH or size * request.world_size > _MAX_GLOBAL_BATCH:
            raise RecipeError(
                f"batch_size is {size:,} on {request.world_size:,} ranks. Use 1 to {MAX_BATCH:,} samples for a rank, "
                f"and at most {_MAX_GLOBAL_BATCH:,} for all."
            )
    if request.evaluation and request.last == pb.LAST_DROP:
        raise RecipeError('an evaluation gives every sample, so last="drop" is refused. Use "short" or "pad".')
    if request.identity and not request.HasField("checkpoint"):
        raise RecipeError("an Open with an identity needs a checkpoint.")


def status_of(error: RiffleError) -> tuple[grpc.StatusCode, str]:
    if isinstance(error, Stopping):
        return grpc.StatusCode.UNAVAILABLE, str(error)
    code = next((code for code, kind in CODES.items() if isinstance(error, kind)), grpc.StatusCode.INTERNAL)
    text = sendable(str(error)).encode()
    if len(text) > _MAX_DETAILS:  # the cause comes first and the fix last
        text = text[: _MAX_DETAILS - 500] + b" ... " + text[-495:]
    return code, text.decode("utf-8", "ignore")


def sendable(text: str) -> str:
    """Without credentials, and valid in protobuf even if it names a file that is not UTF-8."""
    return redact(text).encode("utf-8", "backslashreplace").decode()
