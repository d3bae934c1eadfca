from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Checkpoint(_message.Message):
    __slots__ = ("order_version", "seed", "recipe_seed", "split", "evaluation", "step", "position", "epoch", "epoch_step", "epoch_position", "anchor", "phase", "weights_digest", "reweighted", "bucket_edges", "epoch_end")
    ORDER_VERSION_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    RECIPE_SEED_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    EPOCH_STEP_FIELD_NUMBER: _ClassVar[int]
    EPOCH_POSITION_FIELD_NUMBER: _ClassVar[int]
    ANCHOR_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    REWEIGHTED_FIELD_NUMBER: _ClassVar[int]
    BUCKET_EDGES_FIELD_NUMBER: _ClassVar[int]
    EPOCH_END_FIELD_NUMBER: _ClassVar[int]
    order_version: int
    seed: int
    recipe_seed: int
    split: str
    evaluation: bool
    step: int
    position: int
    epoch: int
    epoch_step: int
    epoch_position: int
    anchor: Anchor
    phase: Phase
    weights_digest: bytes
    reweighted: bool
    bucket_edges: _containers.RepeatedScalarFieldContainer[float]
    epoch_end: int
    def __init__(self, order_version: _Optional[int] = ..., seed: _Optional[int] = ..., recipe_seed: _Optional[int] = ..., split: _Optional[str] = ..., evaluation: bool = ..., step: _Optional[int] = ..., position: _Optional[int] = ..., epoch: _Optional[int] = ..., epoch_step: _Optional[int] = ..., epoch_position: _Optional[int] = ..., anchor: _Optional[_Union[Anchor, _Mapping]] = ..., phase: _Optional[_Union[Phase, _Mapping]] = ..., weights_digest: _Optional[bytes] = ..., reweighted: bool = ..., bucket_edges: _Optional[_Iterable[float]] = ..., epoch_end: _Optional[int] = ...) -> None: ...

class Anchor(_message.Message):
    __slots__ = ("step", "position", "epoch", "epoch_step", "epoch_position", "global_batch", "drop_last", "order_changed", "epoch_end")
    STEP_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    EPOCH_STEP_FIELD_NUMBER: _ClassVar[int]
    EPOCH_POSITION_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_BATCH_FIELD_NUMBER: _ClassVar[int]
    DROP_LAST_FIELD_NUMBER: _ClassVar[int]
    ORDER_CHANGED_FIELD_NUMBER: _ClassVar[int]
    EPOCH_END_FIELD_NUMBER: _ClassVar[int]
    step: int
    position: int
    epoch: int
    epoch_step: int
    epoch_position: int
    global_batch: int
    drop_last: bool
    order_changed: bool
    epoch_end: int
    def __init__(self, step: _Optional[int] = ..., position: _Optional[int] = ..., epoch: _Optional[int] = ..., epoch_step: _Optional[int] = ..., epoch_position: _Optional[int] = ..., global_batch: _Optional[int] = ..., drop_last: bool = ..., order_changed: bool = ..., epoch_end: _Optional[int] = ...) -> None: ...

class Phase(_message.Message):
    __slots__ = ("start", "position", "sources", "epoch_rule", "lap", "lap_position", "round_robin", "turn")
    START_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    EPOCH_RULE_FIELD_NUMBER: _ClassVar[int]
    LAP_FIELD_NUMBER: _ClassVar[int]
    LAP_POSITION_FIELD_NUMBER: _ClassVar[int]
    ROUND_ROBIN_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    start: int
    position: int
    sources: _containers.RepeatedCompositeFieldContainer[SourceState]
    epoch_rule: str
    lap: int
    lap_position: int
    round_robin: bool
    turn: int
    def __init__(self, start: _Optional[int] = ..., position: _Optional[int] = ..., sources: _Optional[_Iterable[_Union[SourceState, _Mapping]]] = ..., epoch_rule: _Optional[str] = ..., lap: _Optional[int] = ..., lap_position: _Optional[int] = ..., round_robin: bool = ..., turn: _Optional[int] = ...) -> None: ...

class SourceState(_message.Message):
    __slots__ = ("key", "fingerprint", "settings_digest", "shards", "samples", "weight", "drawn", "lap_drawn", "window", "width", "turn", "removed", "stated_weight", "stated_rule", "corrected", "seen_digest", "seen_pass", "part_of", "bucket", "round")
    KEY_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    DRAWN_FIELD_NUMBER: _ClassVar[int]
    LAP_DRAWN_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    STATED_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    STATED_RULE_FIELD_NUMBER: _ClassVar[int]
    CORRECTED_FIELD_NUMBER: _ClassVar[int]
    SEEN_DIGEST_FIELD_NUMBER: _ClassVar[int]
    SEEN_PASS_FIELD_NUMBER: _ClassVar[int]
    PART_OF_FIELD_NUMBER: _ClassVar[int]
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    key: str
    fingerprint: bytes
    settings_digest: bytes
    shards: int
    samples: int
    weight: int
    drawn: int
    lap_drawn: int
    window: int
    width: int
    turn: int
    removed: bool
    stated_weight: float
    stated_rule: bytes
    corrected: bool
    seen_digest: bytes
    seen_pass: int
    part_of: str
    bucket: int
    round: Round
    def __init__(self, key: _Optional[str] = ..., fingerprint: _Optional[bytes] = ..., settings_digest: _Optional[bytes] = ..., shards: _Optional[int] = ..., samples: _Optional[int] = ..., weight: _Optional[int] = ..., drawn: _Optional[int] = ..., lap_drawn: _Optional[int] = ..., window: _Optional[int] = ..., width: _Optional[int] = ..., turn: _Optional[int] = ..., removed: bool = ..., stated_weight: _Optional[float] = ..., stated_rule: _Optional[bytes] = ..., corrected: bool = ..., seen_digest: _Optional[bytes] = ..., seen_pass: _Optional[int] = ..., part_of: _Optional[str] = ..., bucket: _Optional[int] = ..., round: _Optional[_Union[Round, _Mapping]] = ...) -> None: ...

class Round(_message.Message):
    __slots__ = ("pass_number", "group", "block", "start", "draws", "digest")
    PASS_NUMBER_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    DRAWS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    pass_number: int
    group: int
    block: int
    start: int
    draws: int
    digest: int
    def __init__(self, pass_number: _Optional[int] = ..., group: _Optional[int] = ..., block: _Optional[int] = ..., start: _Optional[int] = ..., draws: _Optional[int] = ..., digest: _Optional[int] = ...) -> None: ...
