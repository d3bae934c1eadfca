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
    "partition:PartitionStage",
    "buckets:BucketsStage",
    "columns:ColumnsStage",
    "pack:PackStage",
    "editing.ban:BanStage",
)
STAGES: tuple[type[Stage[Any]], ...] = tuple(resolve_name(f"{__package__}.{name}") for name in _NAMES)
