"""Checks what a client asks for, and names the status with which each error is sent."""

from __future__ import annotations

import grpc

from riffle import RecipeError, RiffleError
from riffle._status import CODES
from riffle.v1 import riffle_pb2 as pb
from riffle_server.storage.secrets import redact

MAX_REQUEST_BYTES = 32 << 20
MAX_BATCH = 1 << 22  # samples for one rank
MAX_GLOBAL_BATCH = 1 << 26
MAX_NAME = 256  # characters
MAX_WORKERS = 1 << 12
_MAX_DETAILS = 2500  # bytes: they travel in metadata, up to three times as long, of which gRPC allows 8 KiB


def check_open(request: pb.Open) -> None:
    for what, name in (("recipe", request.recipe.name), ("job", request.job), ("split", request.split)):
        if len(name) > MAX_NAME:
            raise RecipeError(f"the name of the {what} has {len(name):,} characters. Use at most {MAX_NAME}.")
    if not request.rank < request.world_size:
        raise RecipeError(f"rank is {request.rank}, but world_size is {request.world_size}. Ranks count from 0.")
    if not request.worker < max(request.workers, 1) <= MAX_WORKERS:
        raise RecipeError(
            f"worker {request.worker} of {request.workers} cannot be. Use at most {MAX_WORKERS:,}, from 0."
        )
    if request.batch_sizes and not request.single_source:
        raise RecipeError("a batch size for each source needs single_source=True.")
    for size in request.batch_sizes.values() or [request.batch_size]:
        if not 0 < size <= MAX_BATCH or size * request.world_size > MAX_GLOBAL_BATCH:
            raise RecipeError(
                f"batch_size is {size:,} on {request.world_size:,} ranks. Use 1 to {MAX_BATCH:,} samples for a rank, and "
                f"at most {MAX_GLOBAL_BATCH:,} for all."
            )
    if request.evaluation and request.last == pb.LAST_DROP:
        raise RecipeError('an evaluation gives every sample, so last="drop" is refused. Use "short" or "pad".')
    if request.identity and not request.HasField("checkpoint"):
        raise RecipeError("an Open with an identity needs a checkpoint.")


def status_of(error: RiffleError) -> tuple[grpc.StatusCode, str]:
    code = next((code for code, kind in CODES.items() if isinstance(error, kind)), grpc.StatusCode.INTERNAL)
    text = redact(str(error)).encode("utf-8", "backslashreplace")
    if len(text) > _MAX_DETAILS:  # the cause comes first and the fix last
        text = text[: _MAX_DETAILS - 500] + b" ... " + text[-495:]
    return code, text.decode("utf-8", "ignore")
