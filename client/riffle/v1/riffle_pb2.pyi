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
LAST_SHORT: Last
LAST_PAD: Last
LAST_DROP: Last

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
    __slots__ = ("recipe", "split", "seed", "job", "batch_size", "batch_sizes", "rank", "world_size", "worker", "workers", "last", "evaluation", "single_source", "checkpoint", "identity", "seek_step", "seek_epoch", "reweight")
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
    def __init__(self, recipe: _Optional[_Union[RecipeRef, _Mapping]] = ..., split: _Optional[str] = ..., seed: _Optional[int] = ..., job: _Optional[str] = ..., batch_size: _Optional[int] = ..., batch_sizes: _Optional[_Mapping[str, int]] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., worker: _Optional[int] = ..., workers: _Optional[int] = ..., last: _Optional[_Union[Last, str]] = ..., evaluation: bool = ..., single_source: bool = ..., checkpoint: _Optional[_Union[_checkpoint_pb2.Checkpoint, _Mapping]] = ..., identity: _Optional[bytes] = ..., seek_step: _Optional[int] = ..., seek_epoch: _Optional[int] = ..., reweight: _Optional[_Union[Weights, _Mapping]] = ...) -> None: ...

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
    __slots__ = ("skip", "span_steps", "once", "replicas", "shared_memory")
    SKIP_FIELD_NUMBER: _ClassVar[int]
    SPAN_STEPS_FIELD_NUMBER: _ClassVar[int]
    ONCE_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    skip: int
    span_steps: int
    once: bool
    replicas: _containers.RepeatedScalarFieldContainer[int]
    shared_memory: bool
    def __init__(self, skip: _Optional[int] = ..., span_steps: _Optional[int] = ..., once: bool = ..., replicas: _Optional[_Iterable[int]] = ..., shared_memory: bool = ...) -> None: ...

class Ack(_message.Message):
    __slots__ = ("step", "spans", "waited_seconds")
    STEP_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    WAITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    step: int
    spans: int
    waited_seconds: float
    def __init__(self, step: _Optional[int] = ..., spans: _Optional[int] = ..., waited_seconds: _Optional[float] = ...) -> None: ...

class Fetch(_message.Message):
    __slots__ = ("indexes",)
    INDEXES_FIELD_NUMBER: _ClassVar[int]
    indexes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, indexes: _Optional[_Iterable[int]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("more", "data", "progress", "opened", "span")
    MORE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    OPENED_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    more: bool
    data: bytes
    progress: Progress
    opened: Opened
    span: Span
    def __init__(self, more: bool = ..., data: _Optional[bytes] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., opened: _Optional[_Union[Opened, _Mapping]] = ..., span: _Optional[_Union[Span, _Mapping]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("activity", "shards_done", "shards")
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    SHARDS_DONE_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    activity: str
    shards_done: int
    shards: int
    def __init__(self, activity: _Optional[str] = ..., shards_done: _Optional[int] = ..., shards: _Optional[int] = ...) -> None: ...

class Opened(_message.Message):
    __slots__ = ("checkpoint", "identity", "job", "sources", "epoch_steps", "warnings", "seed_key", "replica", "span_steps", "shared_memory")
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
    def __init__(self, checkpoint: _Optional[_Union[_checkpoint_pb2.Checkpoint, _Mapping]] = ..., identity: _Optional[bytes] = ..., job: _Optional[str] = ..., sources: _Optional[_Iterable[_Union[SourceInfo, _Mapping]]] = ..., epoch_steps: _Optional[int] = ..., warnings: _Optional[_Iterable[str]] = ..., seed_key: _Optional[int] = ..., replica: _Optional[int] = ..., span_steps: _Optional[int] = ..., shared_memory: _Optional[_Union[SharedMemory, _Mapping]] = ...) -> None: ...

class SourceInfo(_message.Message):
    __slots__ = ("name", "key", "shards", "rows", "samples", "tokens", "sample_size")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_SIZE_FIELD_NUMBER: _ClassVar[int]
    name: str
    key: str
    shards: int
    rows: int
    samples: int
    tokens: int
    sample_size: float
    def __init__(self, name: _Optional[str] = ..., key: _Optional[str] = ..., shards: _Optional[int] = ..., rows: _Optional[int] = ..., samples: _Optional[int] = ..., tokens: _Optional[int] = ..., sample_size: _Optional[float] = ...) -> None: ...

class SharedMemory(_message.Message):
    __slots__ = ("path", "size", "proof")
    PATH_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    path: str
    size: int
    proof: bytes
    def __init__(self, path: _Optional[str] = ..., size: _Optional[int] = ..., proof: _Optional[bytes] = ...) -> None: ...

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
