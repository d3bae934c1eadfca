"""One file for each format, behind one small protocol. The names below are what a plug-in needs."""

from riffle_server.formats.base import Ambiguous, Format, Piece, Scan, ScanWarning, Shard
from riffle_server.order.constants import BLOCK_BYTES

__all__ = ["BLOCK_BYTES", "Ambiguous", "Format", "Piece", "Scan", "ScanWarning", "Shard"]
