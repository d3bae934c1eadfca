"""Riffle streams mixed and shuffled training data, and resumes it exactly."""

from importlib import import_module as _import_module

from riffle._batch.batch import Batch
from riffle._stream.dataset import Dataset
from riffle._stream.stream import Stream
from riffle._transport.server import Server
from riffle._transport.status import status
from riffle._wire.errors import AccessDenied, CheckpointError, DataError, RecipeError, RiffleError, Unavailable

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
    "status",
]
for _name in __all__:  # tracebacks and pickles then name the public module, so the private ones may move
    globals()[_name].__module__ = __name__


def __getattr__(name: str) -> object:
    """An adapter is imported when it is first named, so that `import riffle` loads no framework."""
    if name not in ("torch", "hf", "trl", "lightning", "ray", "torchtitan", "megatron", "jax"):
        raise AttributeError(f"module 'riffle' has no attribute {name!r}")
    return _import_module(f"riffle.{name}")
