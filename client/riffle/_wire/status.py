"""Which gRPC status stands for which error."""

import grpc

from riffle._wire.errors import AccessDenied, CheckpointError, DataError, RecipeError, RiffleError, Unavailable

CODES: dict[grpc.StatusCode, type[RiffleError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: RecipeError,
    grpc.StatusCode.DATA_LOSS: DataError,
    grpc.StatusCode.FAILED_PRECONDITION: CheckpointError,
    grpc.StatusCode.PERMISSION_DENIED: AccessDenied,
    grpc.StatusCode.UNAUTHENTICATED: AccessDenied,
    grpc.StatusCode.ABORTED: Unavailable,
}
