"""Every stage, in the order in which they run."""

from pkgutil import resolve_name
from typing import Any

from riffle_server.stages.base import Stage

_NAMES = (
    "scan:ScanStage",
    "splits:SplitsStage",
    "where:WhereStage",
    "plugins.before:FilterStage",
    "clips:ClipsStage",
    "limit:LimitStage",
    "template:TemplateStage",
    "plugins.before:MapStage",
    "tokenize:TokenizeStage",
    "media.load:PathsStage",
    "partition:PartitionStage",
    "buckets:BucketsStage",
    "columns:ColumnsStage",
    "pack:PackStage",
    "editing.seen:SeenStage",
    "editing.ban:BanStage",
    "media.load:LoadStage",
    "media.decode:DecodeStage",
    "plugins.after:TransformStage",
    "media.bad_samples:BadSamplesStage",
)
STAGES: tuple[type[Stage[Any]], ...] = tuple(resolve_name(f"{__package__}.{name}") for name in _NAMES)
