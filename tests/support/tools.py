"""Finds the programs that some tests need."""

import shutil
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[2] / ".tools" / "bin"


def find_tool(name: str) -> Path | None:
    """Looks where the Makefile installs tools, then on PATH."""
    found = shutil.which(name, path=TOOLS) or shutil.which(name)
    return Path(found) if found else None
