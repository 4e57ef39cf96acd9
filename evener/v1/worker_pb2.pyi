from evener.v1 import inventory_pb2 as _inventory_pb2
from evener.v1 import step_pb2 as _step_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class JoinRequest(_message.Message):
    __slots__ = ("protocol", "model", "abandoned_pipeline_id", "keeps_stage")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ABANDONED_PIPELINE_ID_FIELD_NUMBER: _ClassVar[int]
    KEEPS_STAGE_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    model: str
    abandoned_pipeline_id: str
    keeps_stage: bool
    def __init__(self, protocol: _Optional[int] = ..., model: _Optional[str] = ..., abandoned_pipeline_id: _Optional[str] = ..., keeps_stage: bool = ...) -> None: ...

class JoinResponse(_message.Message):
    __slots__ = ("protocol", "checkpoint")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    checkpoint: Fingerprint
    def __init__(self, protocol: _Optional[int] = ..., checkpoint: _Optional[_Union[Fingerprint, _Mapping]] = ...) -> None: ...

class Fingerprint(_message.Message):
    __slots__ = ("structure", "weights", "config")
    STRUCTURE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    structure: str
    weights: str
    config: str
    def __init__(self, structure: _Optional[str] = ..., weights: _Optional[str] = ..., config: _Optional[str] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("model", "quantize", "kv")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    QUANTIZE_FIELD_NUMBER: _ClassVar[int]
    KV_FIELD_NUMBER: _ClassVar[int]
    model: str
    quantize: str
    kv: str
    def __init__(self, model: _Optional[str] = ..., quantize: _Optional[str] = ..., kv: _Optional[str] = ...) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("inventory",)
    INVENTORY_FIELD_NUMBER: _ClassVar[int]
    inventory: _inventory_pb2.Inventory
    def __init__(self, inventory: _Optional[_Union[_inventory_pb2.Inventory, _Mapping]] = ...) -> None: ...

class ProbeHopRequest(_message.Message):
    __slots__ = ("worker",)
    WORKER_FIELD_NUMBER: _ClassVar[int]
    worker: str
    def __init__(self, worker: _Optional[str] = ...) -> None: ...

class ProbeHopResponse(_message.Message):
    __slots__ = ("gbps", "round_trip_ms")
    GBPS_FIELD_NUMBER: _ClassVar[int]
    ROUND_TRIP_MS_FIELD_NUMBER: _ClassVar[int]
    gbps: float
    round_trip_ms: float
    def __init__(self, gbps: _Optional[float] = ..., round_trip_ms: _Optional[float] = ...) -> None: ...

class EchoRequest(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class EchoResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StageSpec(_message.Message):
    __slots__ = ("pipeline_id", "model", "quantize", "first_layer", "end_layer", "slots", "context", "kv", "next_worker", "overtake_share", "chunk", "cache_bytes", "pcie_frac", "routing_counts", "yarn_factor", "spec", "draft_cost", "first_worker", "draft", "draft_layer_cost", "priced_depth", "attention_share", "reserve_bytes", "kv_tokens", "kv_resident", "disk_cache_bytes", "run_id", "keeps_on_disk", "neighbours", "ram_bytes", "mmproj", "image_max_tokens", "encodes_on_card")
    PIPELINE_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    QUANTIZE_FIELD_NUMBER: _ClassVar[int]
    FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
    END_LAYER_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    KV_FIELD_NUMBER: _ClassVar[int]
    NEXT_WORKER_FIELD_NUMBER: _ClassVar[int]
    OVERTAKE_SHARE_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PCIE_FRAC_FIELD_NUMBER: _ClassVar[int]
    ROUTING_COUNTS_FIELD_NUMBER: _ClassVar[int]
    YARN_FACTOR_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    DRAFT_COST_FIELD_NUMBER: _ClassVar[int]
    FIRST_WORKER_FIELD_NUMBER: _ClassVar[int]
    DRAFT_FIELD_NUMBER: _ClassVar[int]
    DRAFT_LAYER_COST_FIELD_NUMBER: _ClassVar[int]
    PRICED_DEPTH_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_SHARE_FIELD_NUMBER: _ClassVar[int]
    RESERVE_BYTES_FIELD_NUMBER: _ClassVar[int]
    KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_RESIDENT_FIELD_NUMBER: _ClassVar[int]
    DISK_CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    KEEPS_ON_DISK_FIELD_NUMBER: _ClassVar[int]
    NEIGHBOURS_FIELD_NUMBER: _ClassVar[int]
    RAM_BYTES_FIELD_NUMBER: _ClassVar[int]
    MMPROJ_FIELD_NUMBER: _ClassVar[int]
    IMAGE_MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ENCODES_ON_CARD_FIELD_NUMBER: _ClassVar[int]
    pipeline_id: str
    model: str
    quantize: str
    first_layer: int
    end_layer: int
    slots: int
    context: int
    kv: str
    next_worker: str
    overtake_share: float
    chunk: int
    cache_bytes: int
    pcie_frac: float
    routing_counts: _containers.RepeatedScalarFieldContainer[float]
    yarn_factor: float
    spec: int
    draft_cost: float
    first_worker: str
    draft: str
    draft_layer_cost: float
    priced_depth: int
    attention_share: float
    reserve_bytes: int
    kv_tokens: int
    kv_resident: int
    disk_cache_bytes: int
    run_id: str
    keeps_on_disk: bool
    neighbours: _containers.RepeatedScalarFieldContainer[str]
    ram_bytes: int
    mmproj: str
    image_max_tokens: int
    encodes_on_card: bool
    def __init__(self, pipeline_id: _Optional[str] = ..., model: _Optional[str] = ..., quantize: _Optional[str] = ..., first_layer: _Optional[int] = ..., end_layer: _Optional[int] = ..., slots: _Optional[int] = ..., context: _Optional[int] = ..., kv: _Optional[str] = ..., next_worker: _Optional[str] = ..., overtake_share: _Optional[float] = ..., chunk: _Optional[int] = ..., cache_bytes: _Optional[int] = ..., pcie_frac: _Optional[float] = ..., routing_counts: _Optional[_Iterable[float]] = ..., yarn_factor: _Optional[float] = ..., spec: _Optional[int] = ..., draft_cost: _Optional[float] = ..., first_worker: _Optional[str] = ..., draft: _Optional[str] = ..., draft_layer_cost: _Optional[float] = ..., priced_depth: _Optional[int] = ..., attention_share: _Optional[float] = ..., reserve_bytes: _Optional[int] = ..., kv_tokens: _Optional[int] = ..., kv_resident: _Optional[int] = ..., disk_cache_bytes: _Optional[int] = ..., run_id: _Optional[str] = ..., keeps_on_disk: bool = ..., neighbours: _Optional[_Iterable[str]] = ..., ram_bytes: _Optional[int] = ..., mmproj: _Optional[str] = ..., image_max_tokens: _Optional[int] = ..., encodes_on_card: bool = ...) -> None: ...

class StageEvent(_message.Message):
    __slots__ = ("loaded", "reports", "routing", "leaving", "link_lost", "stored", "progress")
    LOADED_FIELD_NUMBER: _ClassVar[int]
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    ROUTING_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    LINK_LOST_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    loaded: StageLoaded
    reports: StepReports
    routing: RoutingCounts
    leaving: WorkerLeaving
    link_lost: str
    stored: StoredConversation
    progress: str
    def __init__(self, loaded: _Optional[_Union[StageLoaded, _Mapping]] = ..., reports: _Optional[_Union[StepReports, _Mapping]] = ..., routing: _Optional[_Union[RoutingCounts, _Mapping]] = ..., leaving: _Optional[_Union[WorkerLeaving, _Mapping]] = ..., link_lost: _Optional[str] = ..., stored: _Optional[_Union[StoredConversation, _Mapping]] = ..., progress: _Optional[str] = ...) -> None: ...

class StoredConversation(_message.Message):
    __slots__ = ("name", "tokens", "snapshots", "salt", "message_ends")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_ENDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    tokens: bytes
    snapshots: _containers.RepeatedScalarFieldContainer[int]
    salt: str
    message_ends: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., tokens: _Optional[bytes] = ..., snapshots: _Optional[_Iterable[int]] = ..., salt: _Optional[str] = ..., message_ends: _Optional[_Iterable[int]] = ...) -> None: ...

class StepReports(_message.Message):
    __slots__ = ("reports",)
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    reports: _containers.RepeatedCompositeFieldContainer[_step_pb2.StepReport]
    def __init__(self, reports: _Optional[_Iterable[_Union[_step_pb2.StepReport, _Mapping]]] = ...) -> None: ...

class RoutingCounts(_message.Message):
    __slots__ = ("counts",)
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    counts: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, counts: _Optional[_Iterable[float]] = ...) -> None: ...

class StageLoaded(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WorkerLeaving(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class HandOverRequest(_message.Message):
    __slots__ = ("run_id", "first_layer", "end_layer")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
    END_LAYER_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    first_layer: int
    end_layer: int
    def __init__(self, run_id: _Optional[str] = ..., first_layer: _Optional[int] = ..., end_layer: _Optional[int] = ...) -> None: ...

class FilePiece(_message.Message):
    __slots__ = ("name", "data", "is_last")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    IS_LAST_FIELD_NUMBER: _ClassVar[int]
    name: str
    data: bytes
    is_last: bool
    def __init__(self, name: _Optional[str] = ..., data: _Optional[bytes] = ..., is_last: bool = ...) -> None: ...

class ImageRequest(_message.Message):
    __slots__ = ("pipeline_id", "data", "digest")
    PIPELINE_ID_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    pipeline_id: str
    data: bytes
    digest: bytes
    def __init__(self, pipeline_id: _Optional[str] = ..., data: _Optional[bytes] = ..., digest: _Optional[bytes] = ...) -> None: ...

class ImageLayout(_message.Message):
    __slots__ = ("digest", "parts")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    parts: _containers.RepeatedCompositeFieldContainer[ImagePart]
    def __init__(self, digest: _Optional[bytes] = ..., parts: _Optional[_Iterable[_Union[ImagePart, _Mapping]]] = ...) -> None: ...

class ImagePart(_message.Message):
    __slots__ = ("text", "lines", "columns", "is_bidirectional")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    LINES_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    IS_BIDIRECTIONAL_FIELD_NUMBER: _ClassVar[int]
    text: str
    lines: int
    columns: int
    is_bidirectional: bool
    def __init__(self, text: _Optional[str] = ..., lines: _Optional[int] = ..., columns: _Optional[int] = ..., is_bidirectional: bool = ...) -> None: ...

class EmbeddingsPiece(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class FeedResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LocalFeedRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LocalFeedOffer(_message.Message):
    __slots__ = ("address", "secret")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    address: bytes
    secret: bytes
    def __init__(self, address: _Optional[bytes] = ..., secret: _Optional[bytes] = ...) -> None: ...
