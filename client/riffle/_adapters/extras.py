"""Turns the failed import of an optional dependency into the command that installs it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def extra(module: str, name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        message = f'{module} needs the package {error.name}: pip install "riffle-data[{name}]"'
        raise ModuleNotFoundError(message, name=error.name) from None
