from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Status(_message.Message):
    __slots__ = ("ready", "slots", "queue", "parked_conversations", "parked_tokens", "park_budget_tokens", "pieces", "stages", "advice", "reason", "now_s", "drafted_tokens", "accepted_tokens", "pipeline_id", "kv_pool_tokens", "kv_pool_used_tokens", "stored_conversations", "lost_workers", "sleeping", "models")
    READY_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    PARKED_CONVERSATIONS_FIELD_NUMBER: _ClassVar[int]
    PARKED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PARK_BUDGET_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    ADVICE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    NOW_S_FIELD_NUMBER: _ClassVar[int]
    DRAFTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_ID_FIELD_NUMBER: _ClassVar[int]
    KV_POOL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_POOL_USED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STORED_CONVERSATIONS_FIELD_NUMBER: _ClassVar[int]
    LOST_WORKERS_FIELD_NUMBER: _ClassVar[int]
    SLEEPING_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    ready: bool
    slots: _containers.RepeatedCompositeFieldContainer[SlotStatus]
    queue: _containers.RepeatedCompositeFieldContainer[QueuedStatus]
    parked_conversations: int
    parked_tokens: int
    park_budget_tokens: int
    pieces: _containers.RepeatedCompositeFieldContainer[PieceStatus]
    stages: _containers.RepeatedCompositeFieldContainer[StageStatus]
    advice: str
    reason: str
    now_s: float
    drafted_tokens: int
    accepted_tokens: int
    pipeline_id: str
    kv_pool_tokens: int
    kv_pool_used_tokens: int
    stored_conversations: int
    lost_workers: _containers.RepeatedCompositeFieldContainer[LostWorker]
    sleeping: bool
    models: _containers.RepeatedCompositeFieldContainer[ModelStatus]
    def __init__(self, ready: bool = ..., slots: _Optional[_Iterable[_Union[SlotStatus, _Mapping]]] = ..., queue: _Optional[_Iterable[_Union[QueuedStatus, _Mapping]]] = ..., parked_conversations: _Optional[int] = ..., parked_tokens: _Optional[int] = ..., park_budget_tokens: _Optional[int] = ..., pieces: _Optional[_Iterable[_Union[PieceStatus, _Mapping]]] = ..., stages: _Optional[_Iterable[_Union[StageStatus, _Mapping]]] = ..., advice: _Optional[str] = ..., reason: _Optional[str] = ..., now_s: _Optional[float] = ..., drafted_tokens: _Optional[int] = ..., accepted_tokens: _Optional[int] = ..., pipeline_id: _Optional[str] = ..., kv_pool_tokens: _Optional[int] = ..., kv_pool_used_tokens: _Optional[int] = ..., stored_conversations: _Optional[int] = ..., lost_workers: _Optional[_Iterable[_Union[LostWorker, _Mapping]]] = ..., sleeping: bool = ..., models: _Optional[_Iterable[_Union[ModelStatus, _Mapping]]] = ...) -> None: ...

class ModelStatus(_message.Message):
    __slots__ = ("id", "status", "waiting", "error")
    ID_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: str
    status: str
    waiting: int
    error: str
    def __init__(self, id: _Optional[str] = ..., status: _Optional[str] = ..., waiting: _Optional[int] = ..., error: _Optional[str] = ...) -> None: ...

class LostWorker(_message.Message):
    __slots__ = ("device", "address", "reason", "is_back")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    IS_BACK_FIELD_NUMBER: _ClassVar[int]
    device: str
    address: str
    reason: str
    is_back: bool
    def __init__(self, device: _Optional[str] = ..., address: _Optional[str] = ..., reason: _Optional[str] = ..., is_back: bool = ...) -> None: ...

class SlotStatus(_message.Message):
    __slots__ = ("state", "request_id", "tokens", "prompt_tokens", "cached_tokens")
    STATE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    state: str
    request_id: str
    tokens: int
    prompt_tokens: int
    cached_tokens: int
    def __init__(self, state: _Optional[str] = ..., request_id: _Optional[str] = ..., tokens: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ...) -> None: ...

class QueuedStatus(_message.Message):
    __slots__ = ("request_id", "unread_tokens")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    UNREAD_TOKENS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    unread_tokens: int
    def __init__(self, request_id: _Optional[str] = ..., unread_tokens: _Optional[int] = ...) -> None: ...

class PieceStatus(_message.Message):
    __slots__ = ("request_id", "unread_tokens", "decoding", "tokens")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    UNREAD_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DECODING_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    unread_tokens: int
    decoding: bool
    tokens: int
    def __init__(self, request_id: _Optional[str] = ..., unread_tokens: _Optional[int] = ..., decoding: bool = ..., tokens: _Optional[int] = ...) -> None: ...

class StageStatus(_message.Message):
    __slots__ = ("device", "first_layer", "end_layer", "busy_share", "chunks", "name", "prompt", "decode", "decode_hit_rate", "link_busy_share", "open_chunk", "decode_spans", "fast_paths")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
    END_LAYER_FIELD_NUMBER: _ClassVar[int]
    BUSY_SHARE_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    DECODE_FIELD_NUMBER: _ClassVar[int]
    DECODE_HIT_RATE_FIELD_NUMBER: _ClassVar[int]
    LINK_BUSY_SHARE_FIELD_NUMBER: _ClassVar[int]
    OPEN_CHUNK_FIELD_NUMBER: _ClassVar[int]
    DECODE_SPANS_FIELD_NUMBER: _ClassVar[int]
    FAST_PATHS_FIELD_NUMBER: _ClassVar[int]
    device: str
    first_layer: int
    end_layer: int
    busy_share: float
    chunks: _containers.RepeatedCompositeFieldContainer[ChunkTiming]
    name: str
    prompt: StepTime
    decode: StepTime
    decode_hit_rate: float
    link_busy_share: float
    open_chunk: OpenChunk
    decode_spans: _containers.RepeatedCompositeFieldContainer[DecodeSpan]
    fast_paths: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, device: _Optional[str] = ..., first_layer: _Optional[int] = ..., end_layer: _Optional[int] = ..., busy_share: _Optional[float] = ..., chunks: _Optional[_Iterable[_Union[ChunkTiming, _Mapping]]] = ..., name: _Optional[str] = ..., prompt: _Optional[_Union[StepTime, _Mapping]] = ..., decode: _Optional[_Union[StepTime, _Mapping]] = ..., decode_hit_rate: _Optional[float] = ..., link_busy_share: _Optional[float] = ..., open_chunk: _Optional[_Union[OpenChunk, _Mapping]] = ..., decode_spans: _Optional[_Iterable[_Union[DecodeSpan, _Mapping]]] = ..., fast_paths: _Optional[_Iterable[str]] = ...) -> None: ...

class OpenChunk(_message.Message):
    __slots__ = ("step_id", "tokens", "request_id", "position", "started_s")
    STEP_ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    STARTED_S_FIELD_NUMBER: _ClassVar[int]
    step_id: int
    tokens: int
    request_id: str
    position: int
    started_s: float
    def __init__(self, step_id: _Optional[int] = ..., tokens: _Optional[int] = ..., request_id: _Optional[str] = ..., position: _Optional[int] = ..., started_s: _Optional[float] = ...) -> None: ...

class DecodeSpan(_message.Message):
    __slots__ = ("started_s", "finished_s", "steps", "sampled_tokens", "compute_ms")
    STARTED_S_FIELD_NUMBER: _ClassVar[int]
    FINISHED_S_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_MS_FIELD_NUMBER: _ClassVar[int]
    started_s: float
    finished_s: float
    steps: int
    sampled_tokens: int
    compute_ms: float
    def __init__(self, started_s: _Optional[float] = ..., finished_s: _Optional[float] = ..., steps: _Optional[int] = ..., sampled_tokens: _Optional[int] = ..., compute_ms: _Optional[float] = ...) -> None: ...

class StepTime(_message.Message):
    __slots__ = ("predicted_ms", "measured_ms")
    PREDICTED_MS_FIELD_NUMBER: _ClassVar[int]
    MEASURED_MS_FIELD_NUMBER: _ClassVar[int]
    predicted_ms: float
    measured_ms: float
    def __init__(self, predicted_ms: _Optional[float] = ..., measured_ms: _Optional[float] = ...) -> None: ...

class ChunkTiming(_message.Message):
    __slots__ = ("step_id", "tokens", "queued_ms", "compute_ms", "paused_ms", "finished_s", "link_wait_ms", "cpu_experts_ms", "link_busy_ms", "handoff_ms", "idle_ms", "expert_lookups", "expert_hits", "link_bytes", "request_id", "position")
    STEP_ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_MS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_MS_FIELD_NUMBER: _ClassVar[int]
    PAUSED_MS_FIELD_NUMBER: _ClassVar[int]
    FINISHED_S_FIELD_NUMBER: _ClassVar[int]
    LINK_WAIT_MS_FIELD_NUMBER: _ClassVar[int]
    CPU_EXPERTS_MS_FIELD_NUMBER: _ClassVar[int]
    LINK_BUSY_MS_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_MS_FIELD_NUMBER: _ClassVar[int]
    IDLE_MS_FIELD_NUMBER: _ClassVar[int]
    EXPERT_LOOKUPS_FIELD_NUMBER: _ClassVar[int]
    EXPERT_HITS_FIELD_NUMBER: _ClassVar[int]
    LINK_BYTES_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    step_id: int
    tokens: int
    queued_ms: float
    compute_ms: float
    paused_ms: float
    finished_s: float
    link_wait_ms: float
    cpu_experts_ms: float
    link_busy_ms: float
    handoff_ms: float
    idle_ms: float
    expert_lookups: int
    expert_hits: int
    link_bytes: int
    request_id: str
    position: int
    def __init__(self, step_id: _Optional[int] = ..., tokens: _Optional[int] = ..., queued_ms: _Optional[float] = ..., compute_ms: _Optional[float] = ..., paused_ms: _Optional[float] = ..., finished_s: _Optional[float] = ..., link_wait_ms: _Optional[float] = ..., cpu_experts_ms: _Optional[float] = ..., link_busy_ms: _Optional[float] = ..., handoff_ms: _Optional[float] = ..., idle_ms: _Optional[float] = ..., expert_lookups: _Optional[int] = ..., expert_hits: _Optional[int] = ..., link_bytes: _Optional[int] = ..., request_id: _Optional[str] = ..., position: _Optional[int] = ...) -> None: ...
