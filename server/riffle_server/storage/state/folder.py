"""Whole small files in a local folder that other processes and machines may be changing too."""

import contextlib
import errno
import os
import uuid
from pathlib import Path

from riffle_server.storage.backends.local import Disk

TEMPORARY = ".tmp"
ABANDONED_SECONDS = 3600  # a temporary file this old belongs to no living writer
_ATTEMPTS = 8


class Folder(Disk):
    """Raises OSError."""

    def __init__(self, root: Path) -> None:
        super().__init__(mapped=False)
        self._root = root

    def load(self, path: str) -> bytes | None:
        try:
            return Path(path).read_bytes()
        except FileNotFoundError:
            return None

    def save(self, path: str, data: bytes, *, durable: bool) -> None:
        """Readers see the old content or the new, never a part."""
        target = Path(path)
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                _replace(target, data, durable)
                break
            except FileNotFoundError:  # the folder is new, or someone has just removed it for being empty
                if not attempts_left:
                    raise
                with contextlib.suppress(FileNotFoundError, FileExistsError):
                    target.parent.mkdir(parents=True)
        if durable:
            for folder in (*self._folders_above(target), self._root, self._root.parent):  # any of them may be new
                _sync_folder(folder)

    def remove(self, path: str) -> None:
        Path(path).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for folder in self._folders_above(Path(path)):
                folder.rmdir()

    def touch(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.utime(path)

    def _folders_above(self, path: Path) -> tuple[Path, ...]:
        return tuple(path.parents)[: len(path.parts) - len(self._root.parts) - 1]


def _replace(target: Path, data: bytes, durable: bool) -> None:
    temporary = target.with_name(f"{target.name}.{uuid.uuid4().hex}{TEMPORARY}")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(target)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def _sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except (FileNotFoundError, PermissionError):
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network filesystems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
