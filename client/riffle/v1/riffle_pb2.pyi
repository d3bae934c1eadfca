from riffle.v1 import checkpoint_pb2 as _checkpoint_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Last(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LAST_SHORT: _ClassVar[Last]
    LAST_PAD: _ClassVar[Last]
    LAST_DROP: _ClassVar[Last]

class Feature(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FEATURE_UNSPECIFIED: _ClassVar[Feature]
    FEATURE_FILLERS_ANYWHERE: _ClassVar[Feature]
    FEATURE_ORIGINS: _ClassVar[Feature]
LAST_SHORT: Last
LAST_PAD: Last
LAST_DROP: Last
FEATURE_UNSPECIFIED: Feature
FEATURE_FILLERS_ANYWHERE: Feature
FEATURE_ORIGINS: Feature

class Request(_message.Message):
    __slots__ = ("open", "start", "ack", "fetch")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    ACK_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    open: Open
    start: Start
    ack: Ack
    fetch: Fetch
    def __init__(self, open: _Optional[_Union[Open, _Mapping]] = ..., start: _Optional[_Union[Start, _Mapping]] = ..., ack: _Optional[_Union[Ack, _Mapping]] = ..., fetch: _Optional[_Union[Fetch, _Mapping]] = ...) -> None: ...

class RecipeRef(_message.Message):
    __slots__ = ("name", "local_digest", "path", "text", "json")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LOCAL_DIGEST_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    JSON_FIELD_NUMBER: _ClassVar[int]
    name: str
    local_digest: bytes
    path: str
    text: bytes
    json: str
    def __init__(self, name: _Optional[str] = ..., local_digest: _Optional[bytes] = ..., path: _Optional[str] = ..., text: _Optional[bytes] = ..., json: _Optional[str] = ...) -> None: ...

class Open(_message.Message):
    __slots__ = ("recipe", "split", "seed", "job", "batch_size", "batch_sizes", "rank", "world_size", "worker", "workers", "last", "evaluation", "single_source", "checkpoint", "identity", "seek_step", "seek_epoch", "reweight", "understands")
    class BatchSizesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZES_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    SINGLE_SOURCE_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    SEEK_STEP_FIELD_NUMBER: _ClassVar[int]
    SEEK_EPOCH_FIELD_NUMBER: _ClassVar[int]
    REWEIGHT_FIELD_NUMBER: _ClassVar[int]
    UNDERSTANDS_FIELD_NUMBER: _ClassVar[int]
    recipe: RecipeRef
    split: str
    seed: int
    job: str
    batch_size: int
    batch_sizes: _containers.ScalarMap[str, int]
    rank: int
    world_size: int
    worker: int
    workers: int
    last: Last
    evaluation: bool
    single_source: bool
    checkpoint: _checkpoint_pb2.Checkpoint
    identity: bytes
    seek_step: int
    seek_epoch: int
    reweight: Weights
    understands: _containers.RepeatedScalarFieldContainer[Feature]
    def __init__(self, recipe: _Optional[_Union[RecipeRef, _Mapping]] = ..., split: _Optional[str] = ..., seed: _Optional[int] = ..., job: _Optional[str] = ..., batch_size: _Optional[int] = ..., batch_sizes: _Optional[_Mapping[str, int]] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., worker: _Optional[int] = ..., workers: _Optional[int] = ..., last: _Optional[_Union[Last, str]] = ..., evaluation: bool = ..., single_source: bool = ..., checkpoint: _Optional[_Union[_checkpoint_pb2.Checkpoint, _Mapping]] = ..., identity: _Optional[bytes] = ..., seek_step: _Optional[int] = ..., seek_epoch: _Optional[int] = ..., reweight: _Optional[_Union[Weights, _Mapping]] = ..., understands: _Optional[_Iterable[_Union[Feature, str]]] = ...) -> None: ...

class Weights(_message.Message):
    __slots__ = ("by_name",)
    class ByNameEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    BY_NAME_FIELD_NUMBER: _ClassVar[int]
    by_name: _containers.ScalarMap[str, str]
    def __init__(self, by_name: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Start(_message.Message):
    __slots__ = ("skip", "span_steps", "once", "replicas", "shared_memory", "deal_evenly")
    SKIP_FIELD_NUMBER: _ClassVar[int]
    SPAN_STEPS_FIELD_NUMBER: _ClassVar[int]
    ONCE_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    DEAL_EVENLY_FIELD_NUMBER: _ClassVar[int]
    skip: int
    span_steps: int
    once: bool
    replicas: _containers.RepeatedScalarFieldContainer[int]
    shared_memory: bool
    deal_evenly: bool
    def __init__(self, skip: _Optional[int] = ..., span_steps: _Optional[int] = ..., once: bool = ..., replicas: _Optional[_Iterable[int]] = ..., shared_memory: bool = ..., deal_evenly: bool = ...) -> None: ...

class Ack(_message.Message):
    __slots__ = ("step", "spans", "waited_seconds", "kept")
    STEP_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    WAITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    step: int
    spans: int
    waited_seconds: float
    kept: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, step: _Optional[int] = ..., spans: _Optional[int] = ..., waited_seconds: _Optional[float] = ..., kept: _Optional[_Iterable[int]] = ...) -> None: ...

class Fetch(_message.Message):
    __slots__ = ("indexes",)
    INDEXES_FIELD_NUMBER: _ClassVar[int]
    indexes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, indexes: _Optional[_Iterable[int]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("more", "data", "progress", "opened", "span", "warning")
    MORE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    OPENED_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    more: bool
    data: bytes
    progress: Progress
    opened: Opened
    span: Span
    warning: str
    def __init__(self, more: bool = ..., data: _Optional[bytes] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., opened: _Optional[_Union[Opened, _Mapping]] = ..., span: _Optional[_Union[Span, _Mapping]] = ..., warning: _Optional[str] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("activity", "shards_done", "shards", "seconds_left", "advice")
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    SHARDS_DONE_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_LEFT_FIELD_NUMBER: _ClassVar[int]
    ADVICE_FIELD_NUMBER: _ClassVar[int]
    activity: str
    shards_done: int
    shards: int
    seconds_left: int
    advice: str
    def __init__(self, activity: _Optional[str] = ..., shards_done: _Optional[int] = ..., shards: _Optional[int] = ..., seconds_left: _Optional[int] = ..., advice: _Optional[str] = ...) -> None: ...

class Opened(_message.Message):
    __slots__ = ("checkpoint", "identity", "job", "sources", "epoch_steps", "warnings", "seed_key", "replica", "span_steps", "shared_memory", "edits_digest", "can_deal_evenly")
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    EPOCH_STEPS_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    SEED_KEY_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    SPAN_STEPS_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    EDITS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    CAN_DEAL_EVENLY_FIELD_NUMBER: _ClassVar[int]
    checkpoint: _checkpoint_pb2.Checkpoint
    identity: bytes
    job: str
    sources: _containers.RepeatedCompositeFieldContainer[SourceInfo]
    epoch_steps: int
    warnings: _containers.RepeatedScalarFieldContainer[str]
    seed_key: int
    replica: int
    span_steps: int
    shared_memory: SharedMemory
    edits_digest: bytes
    can_deal_evenly: bool
    def __init__(self, checkpoint: _Optional[_Union[_checkpoint_pb2.Checkpoint, _Mapping]] = ..., identity: _Optional[bytes] = ..., job: _Optional[str] = ..., sources: _Optional[_Iterable[_Union[SourceInfo, _Mapping]]] = ..., epoch_steps: _Optional[int] = ..., warnings: _Optional[_Iterable[str]] = ..., seed_key: _Optional[int] = ..., replica: _Optional[int] = ..., span_steps: _Optional[int] = ..., shared_memory: _Optional[_Union[SharedMemory, _Mapping]] = ..., edits_digest: _Optional[bytes] = ..., can_deal_evenly: bool = ...) -> None: ...

class SourceInfo(_message.Message):
    __slots__ = ("name", "key", "shards", "rows", "samples", "tokens", "sample_size", "more_keys")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_SIZE_FIELD_NUMBER: _ClassVar[int]
    MORE_KEYS_FIELD_NUMBER: _ClassVar[int]
    name: str
    key: str
    shards: int
    rows: int
    samples: int
    tokens: int
    sample_size: float
    more_keys: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., key: _Optional[str] = ..., shards: _Optional[int] = ..., rows: _Optional[int] = ..., samples: _Optional[int] = ..., tokens: _Optional[int] = ..., sample_size: _Optional[float] = ..., more_keys: _Optional[_Iterable[str]] = ...) -> None: ...

class SharedMemory(_message.Message):
    __slots__ = ("path", "size", "proof", "spare_slots")
    PATH_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    SPARE_SLOTS_FIELD_NUMBER: _ClassVar[int]
    path: str
    size: int
    proof: bytes
    spare_slots: int
    def __init__(self, path: _Optional[str] = ..., size: _Optional[int] = ..., proof: _Optional[bytes] = ..., spare_slots: _Optional[int] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("first_step", "epoch", "positions", "samples", "rows", "ends", "step_tables", "tables", "checkpoint", "epoch_steps", "ends_epoch", "shared_offset")
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    ENDS_FIELD_NUMBER: _ClassVar[int]
    STEP_TABLES_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    EPOCH_STEPS_FIELD_NUMBER: _ClassVar[int]
    ENDS_EPOCH_FIELD_NUMBER: _ClassVar[int]
    SHARED_OFFSET_FIELD_NUMBER: _ClassVar[int]
    first_step: int
    epoch: int
    positions: _containers.RepeatedScalarFieldContainer[int]
    samples: _containers.RepeatedScalarFieldContainer[int]
    rows: _containers.RepeatedScalarFieldContainer[int]
    ends: _containers.RepeatedScalarFieldContainer[int]
    step_tables: _containers.RepeatedScalarFieldContainer[int]
    tables: _containers.RepeatedCompositeFieldContainer[Table]
    checkpoint: _checkpoint_pb2.Checkpoint
    epoch_steps: int
    ends_epoch: bool
    shared_offset: int
    def __init__(self, first_step: _Optional[int] = ..., epoch: _Optional[int] = ..., positions: _Optional[_Iterable[int]] = ..., samples: _Optional[_Iterable[int]] = ..., rows: _Optional[_Iterable[int]] = ..., ends: _Optional[_Iterable[int]] = ..., step_tables: _Optional[_Iterable[int]] = ..., tables: _Optional[_Iterable[_Union[Table, _Mapping]]] = ..., checkpoint: _Optional[_Union[_checkpoint_pb2.Checkpoint, _Mapping]] = ..., epoch_steps: _Optional[int] = ..., ends_epoch: bool = ..., shared_offset: _Optional[int] = ...) -> None: ...

class Table(_message.Message):
    __slots__ = ("size", "sources", "places")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    size: int
    sources: bytes
    places: bytes
    def __init__(self, size: _Optional[int] = ..., sources: _Optional[bytes] = ..., places: _Optional[bytes] = ...) -> None: ...

class CommitRequest(_message.Message):
    __slots__ = ("recipe", "job", "label", "checkpoint", "time")
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    recipe: RecipeRef
    job: str
    label: str
    checkpoint: _checkpoint_pb2.Checkpoint
    time: int
    def __init__(self, recipe: _Optional[_Union[RecipeRef, _Mapping]] = ..., job: _Optional[str] = ..., label: _Optional[str] = ..., checkpoint: _Optional[_Union[_checkpoint_pb2.Checkpoint, _Mapping]] = ..., time: _Optional[int] = ...) -> None: ...

class CommitReply(_message.Message):
    __slots__ = ("outdated_by",)
    OUTDATED_BY_FIELD_NUMBER: _ClassVar[int]
    outdated_by: int
    def __init__(self, outdated_by: _Optional[int] = ...) -> None: ...

class CommitsRequest(_message.Message):
    __slots__ = ("recipe", "job")
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    recipe: RecipeRef
    job: str
    def __init__(self, recipe: _Optional[_Union[RecipeRef, _Mapping]] = ..., job: _Optional[str] = ...) -> None: ...

class CommitsReply(_message.Message):
    __slots__ = ("commits",)
    class Entry(_message.Message):
        __slots__ = ("label", "checkpoint", "time")
        LABEL_FIELD_NUMBER: _ClassVar[int]
        CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
        TIME_FIELD_NUMBER: _ClassVar[int]
        label: str
        checkpoint: str
        time: int
        def __init__(self, label: _Optional[str] = ..., checkpoint: _Optional[str] = ..., time: _Optional[int] = ...) -> None: ...
    COMMITS_FIELD_NUMBER: _ClassVar[int]
    commits: _containers.RepeatedCompositeFieldContainer[CommitsReply.Entry]
    def __init__(self, commits: _Optional[_Iterable[_Union[CommitsReply.Entry, _Mapping]]] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ("stored_jobs",)
    STORED_JOBS_FIELD_NUMBER: _ClassVar[int]
    stored_jobs: int
    def __init__(self, stored_jobs: _Optional[int] = ...) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("server", "jobs", "warnings")
    SERVER_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    server: ServerStatus
    jobs: _containers.RepeatedCompositeFieldContainer[JobStatus]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, server: _Optional[_Union[ServerStatus, _Mapping]] = ..., jobs: _Optional[_Iterable[_Union[JobStatus, _Mapping]]] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class ServerStatus(_message.Message):
    __slots__ = ("version", "uptime_seconds", "consumers", "max_consumers", "samples_per_second", "sent_bytes_per_second", "storage_bytes_per_second", "storage_requests_per_second", "storage_retries_per_second", "decoded_blocks_per_second", "block_memory_bytes", "block_memory_limit_bytes", "disk_cache_bytes", "disk_cache_limit_bytes", "cache_is_full")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CONSUMERS_FIELD_NUMBER: _ClassVar[int]
    MAX_CONSUMERS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    STORAGE_BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    STORAGE_REQUESTS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    STORAGE_RETRIES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    DECODED_BLOCKS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    BLOCK_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    BLOCK_MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    DISK_CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DISK_CACHE_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_IS_FULL_FIELD_NUMBER: _ClassVar[int]
    version: str
    uptime_seconds: float
    consumers: int
    max_consumers: int
    samples_per_second: float
    sent_bytes_per_second: float
    storage_bytes_per_second: float
    storage_requests_per_second: float
    storage_retries_per_second: float
    decoded_blocks_per_second: float
    block_memory_bytes: int
    block_memory_limit_bytes: int
    disk_cache_bytes: int
    disk_cache_limit_bytes: int
    cache_is_full: bool
    def __init__(self, version: _Optional[str] = ..., uptime_seconds: _Optional[float] = ..., consumers: _Optional[int] = ..., max_consumers: _Optional[int] = ..., samples_per_second: _Optional[float] = ..., sent_bytes_per_second: _Optional[float] = ..., storage_bytes_per_second: _Optional[float] = ..., storage_requests_per_second: _Optional[float] = ..., storage_retries_per_second: _Optional[float] = ..., decoded_blocks_per_second: _Optional[float] = ..., block_memory_bytes: _Optional[int] = ..., block_memory_limit_bytes: _Optional[int] = ..., disk_cache_bytes: _Optional[int] = ..., disk_cache_limit_bytes: _Optional[int] = ..., cache_is_full: bool = ...) -> None: ...

class JobStatus(_message.Message):
    __slots__ = ("recipe", "job", "split", "evaluation", "world_size", "run", "sources", "consumers", "places")
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    CONSUMERS_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    recipe: str
    job: str
    split: str
    evaluation: bool
    world_size: int
    run: bytes
    sources: _containers.RepeatedCompositeFieldContainer[SourceStatus]
    consumers: _containers.RepeatedCompositeFieldContainer[ConsumerStatus]
    places: _containers.RepeatedCompositeFieldContainer[Place]
    def __init__(self, recipe: _Optional[str] = ..., job: _Optional[str] = ..., split: _Optional[str] = ..., evaluation: bool = ..., world_size: _Optional[int] = ..., run: _Optional[bytes] = ..., sources: _Optional[_Iterable[_Union[SourceStatus, _Mapping]]] = ..., consumers: _Optional[_Iterable[_Union[ConsumerStatus, _Mapping]]] = ..., places: _Optional[_Iterable[_Union[Place, _Mapping]]] = ...) -> None: ...

class SourceStatus(_message.Message):
    __slots__ = ("name", "samples", "share_asked", "share_delivered")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    SHARE_ASKED_FIELD_NUMBER: _ClassVar[int]
    SHARE_DELIVERED_FIELD_NUMBER: _ClassVar[int]
    name: str
    samples: int
    share_asked: float
    share_delivered: float
    def __init__(self, name: _Optional[str] = ..., samples: _Optional[int] = ..., share_asked: _Optional[float] = ..., share_delivered: _Optional[float] = ...) -> None: ...

class ConsumerStatus(_message.Message):
    __slots__ = ("rank", "worker", "workers", "step", "place", "heard_at", "connected", "steps_per_second", "waiting")
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    HEARD_AT_FIELD_NUMBER: _ClassVar[int]
    CONNECTED_FIELD_NUMBER: _ClassVar[int]
    STEPS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    rank: int
    worker: int
    workers: int
    step: int
    place: int
    heard_at: float
    connected: bool
    steps_per_second: float
    waiting: float
    def __init__(self, rank: _Optional[int] = ..., worker: _Optional[int] = ..., workers: _Optional[int] = ..., step: _Optional[int] = ..., place: _Optional[int] = ..., heard_at: _Optional[float] = ..., connected: bool = ..., steps_per_second: _Optional[float] = ..., waiting: _Optional[float] = ...) -> None: ...

class Place(_message.Message):
    __slots__ = ("step", "position", "epoch", "drawn")
    STEP_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    DRAWN_FIELD_NUMBER: _ClassVar[int]
    step: int
    position: int
    epoch: int
    drawn: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, step: _Optional[int] = ..., position: _Optional[int] = ..., epoch: _Optional[int] = ..., drawn: _Optional[_Iterable[int]] = ...) -> None: ...

class JobRecord(_message.Message):
    __slots__ = ("version", "splits")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SPLITS_FIELD_NUMBER: _ClassVar[int]
    version: int
    splits: _containers.RepeatedCompositeFieldContainer[JobStatus]
    def __init__(self, version: _Optional[int] = ..., splits: _Optional[_Iterable[_Union[JobStatus, _Mapping]]] = ...) -> None: ...
