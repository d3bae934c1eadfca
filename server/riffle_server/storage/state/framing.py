"""The frame around each stored record: magic, format version, then a checksum of its name and content."""

import struct
import zlib

from riffle import DataError

_MAGIC = b"RIFFLE"
_VERSION = 1
_HEADER = struct.Struct("<6sHI")  # these three fields and the checksum's rule are the same in every version


class DamagedRecord(DataError):
    """A record is not what was written."""


def frame(name: str, data: bytes) -> bytes:
    return _HEADER.pack(_MAGIC, _VERSION, _checksum(_VERSION, name, data)) + data


def unframe(name: str, framed: bytes, where: str) -> bytes:
    if len(framed) >= _HEADER.size:
        magic, version, checksum = _HEADER.unpack_from(framed)
        data = framed[_HEADER.size :]
        if magic == _MAGIC and checksum == _checksum(version, name, data):
            if version > _VERSION:
                raise DataError(f"{where} was written by a newer Riffle, in format {version}. Upgrade riffle-data.")
            return data
    raise DamagedRecord(f"{where} is damaged: its checksum does not match. Restore it from a backup, or delete it.")


def _checksum(version: int, name: str, data: bytes) -> int:
    # With the name in it, a whole record in another's place is noticed too.
    return zlib.crc32(data, zlib.crc32(f"{version} {name} {len(data)}".encode()))
