"""Turns an optional dependency that is missing or too old into the command that installs it."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator

# The adapters rely on hooks that older versions lack or call in another order, which may show only at a resume.
OLDEST = {"accelerate": "1.16.0", "lightning": "2.6.6", "transformers": "5.27.1", "trl": "1.20.0"}


@contextlib.contextmanager
def extra(module: str, name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        message = f'{module} needs the package {error.name}: pip install "riffle-data[{name}]"'
        raise ModuleNotFoundError(message, name=error.name) from None


def check_version(module: str, name: str) -> None:
    found = importlib.import_module(name).__version__
    from packaging.version import Version  # each of those packages requires it

    if Version(found).release < Version(OLDEST[name]).release:
        raise ImportError(
            f'{module} needs {name} {OLDEST[name]} or later, and found {found}: pip install "{name}>={OLDEST[name]}"',
            name=name,
        )
