"""A checkpoint as text. proto/riffle/v1/checkpoint.proto describes the format."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Mapping

from google.protobuf.message import DecodeError

from riffle._wire.errors import CheckpointError
from riffle.v1.checkpoint_pb2 import Checkpoint

_VERSION = 1
_CHECKSUM_BYTES = 6
_TEXT = re.compile(r"riffle(\d{1,6})_([\w-]*)", re.ASCII)


def at_step(template: Checkpoint, step: int, position: int) -> Checkpoint:
    message = Checkpoint()
    message.CopyFrom(template)
    message.step, message.position = step, position
    return message


def encode(message: Checkpoint) -> str:
    return f"riffle{_VERSION}_{_with_checksum(message.SerializeToString(deterministic=True))}"


def decode(text: object) -> Checkpoint:
    if isinstance(text, Mapping):
        raise CheckpointError('a checkpoint is a str, not a dict. Pass its "checkpoint", or use `load_state_dict`.')
    if not isinstance(text, str):
        raise CheckpointError(
            f"a checkpoint is a str, not a {type(text).__name__}. Pass `batch.checkpoint` as it was saved."
        )
    match = _TEXT.fullmatch(text.strip().lstrip("\ufeff"))
    if match and int(match[1]) > _VERSION:
        raise CheckpointError(
            f"the checkpoint has format {match[1]}, and this Riffle reads up to {_VERSION}. Upgrade it."
        )
    if match and match[1] == str(_VERSION):
        try:
            body = base64.urlsafe_b64decode(match[2] + "==")[:-_CHECKSUM_BYTES]
            if _with_checksum(body) == match[2]:
                return Checkpoint.FromString(body)
        except (ValueError, DecodeError):
            pass
    if len(text) < 200 and not text.startswith("riffle"):
        raise CheckpointError(
            f'{text[:80]!r} is not a checkpoint, or is a damaged one: they begin with "riffle{_VERSION}_". For a file, '
            "pass what it holds. For the label of a commit, pass `stream.commits()[label]`."
        )
    raise CheckpointError(
        f"the checkpoint {text[:24]!r}... ({len(text):,} characters) is damaged, cut short or not from Riffle. "
        "Use an earlier one, and store each whole."
    )


def _with_checksum(body: bytes) -> str:
    return base64.urlsafe_b64encode(body + hashlib.sha256(body).digest()[:_CHECKSUM_BYTES]).decode().rstrip("=")
