"""Every stage, in the order in which they run."""

from pkgutil import resolve_name
from typing import Any

from riffle_server.stages.base import Stage

_NAMES = (
    "scan:ScanStage",
    "splits:SplitsStage",
    "where:WhereStage",
    "limit:LimitStage",
    "template:TemplateStage",
    "tokenize:TokenizeStage",
    "media.load:PathsStage",
    "partition:PartitionStage",
    "buckets:BucketsStage",
    "columns:ColumnsStage",
    "pack:PackStage",
    "editing.ban:BanStage",
    "media.load:LoadStage",
    "media.decode:DecodeStage",
    "media.bad_samples:BadSamplesStage",
)
STAGES: tuple[type[Stage[Any]], ...] = tuple(resolve_name(f"{__package__}.{name}") for name in _NAMES)
