"""Riffle streams mixed and shuffled training data, and resumes it exactly."""

from riffle._batch import Batch
from riffle._dataset import Dataset
from riffle._errors import AccessDenied, CheckpointError, DataError, RecipeError, RiffleError, Unavailable
from riffle._server import Server
from riffle._stream import Stream

__all__ = [
    "AccessDenied",
    "Batch",
    "CheckpointError",
    "DataError",
    "Dataset",
    "RecipeError",
    "RiffleError",
    "Server",
    "Stream",
    "Unavailable",
]
