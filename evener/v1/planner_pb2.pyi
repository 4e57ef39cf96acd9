from evener.v1 import inventory_pb2 as _inventory_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PlanRequest(_message.Message):
    __slots__ = ("inventory", "shape", "options", "profile", "preset")
    INVENTORY_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    PROFILE_FIELD_NUMBER: _ClassVar[int]
    PRESET_FIELD_NUMBER: _ClassVar[int]
    inventory: _inventory_pb2.Inventory
    shape: ModelShape
    options: PlanOptions
    profile: Profile
    preset: str
    def __init__(self, inventory: _Optional[_Union[_inventory_pb2.Inventory, _Mapping]] = ..., shape: _Optional[_Union[ModelShape, _Mapping]] = ..., options: _Optional[_Union[PlanOptions, _Mapping]] = ..., profile: _Optional[_Union[Profile, _Mapping]] = ..., preset: _Optional[str] = ...) -> None: ...

class Profile(_message.Message):
    __slots__ = ("timings", "routing_counts")
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    ROUTING_COUNTS_FIELD_NUMBER: _ClassVar[int]
    timings: _containers.RepeatedCompositeFieldContainer[StageTiming]
    routing_counts: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, timings: _Optional[_Iterable[_Union[StageTiming, _Mapping]]] = ..., routing_counts: _Optional[_Iterable[float]] = ...) -> None: ...

class StageTiming(_message.Message):
    __slots__ = ("device", "first_layer", "end_layer", "slots", "context", "kv", "link_gbps", "prompt", "decode", "hop_ms", "kv_tokens", "kv_resident")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
    END_LAYER_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    KV_FIELD_NUMBER: _ClassVar[int]
    LINK_GBPS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    DECODE_FIELD_NUMBER: _ClassVar[int]
    HOP_MS_FIELD_NUMBER: _ClassVar[int]
    KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_RESIDENT_FIELD_NUMBER: _ClassVar[int]
    device: str
    first_layer: int
    end_layer: int
    slots: int
    context: int
    kv: str
    link_gbps: float
    prompt: MeanStep
    decode: MeanStep
    hop_ms: float
    kv_tokens: int
    kv_resident: int
    def __init__(self, device: _Optional[str] = ..., first_layer: _Optional[int] = ..., end_layer: _Optional[int] = ..., slots: _Optional[int] = ..., context: _Optional[int] = ..., kv: _Optional[str] = ..., link_gbps: _Optional[float] = ..., prompt: _Optional[_Union[MeanStep, _Mapping]] = ..., decode: _Optional[_Union[MeanStep, _Mapping]] = ..., hop_ms: _Optional[float] = ..., kv_tokens: _Optional[int] = ..., kv_resident: _Optional[int] = ...) -> None: ...

class MeanStep(_message.Message):
    __slots__ = ("steps", "tokens", "depth", "total_ms", "compute_ms", "link_ms")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    DEPTH_FIELD_NUMBER: _ClassVar[int]
    TOTAL_MS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_MS_FIELD_NUMBER: _ClassVar[int]
    LINK_MS_FIELD_NUMBER: _ClassVar[int]
    steps: int
    tokens: float
    depth: float
    total_ms: float
    compute_ms: float
    link_ms: float
    def __init__(self, steps: _Optional[int] = ..., tokens: _Optional[float] = ..., depth: _Optional[float] = ..., total_ms: _Optional[float] = ..., compute_ms: _Optional[float] = ..., link_ms: _Optional[float] = ...) -> None: ...

class ModelShape(_message.Message):
    __slots__ = ("name", "layers", "hidden", "vocabulary", "trained_context", "embedding_bytes", "head_bytes", "query_width", "feed_forward_width", "top_k", "residual_streams", "tied_head", "attention_window", "host_only_bytes", "draft_bytes", "head_dim", "draft_layer", "carried_width", "encoder")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    TRAINED_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_BYTES_FIELD_NUMBER: _ClassVar[int]
    HEAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    QUERY_WIDTH_FIELD_NUMBER: _ClassVar[int]
    FEED_FORWARD_WIDTH_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    RESIDUAL_STREAMS_FIELD_NUMBER: _ClassVar[int]
    TIED_HEAD_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_WINDOW_FIELD_NUMBER: _ClassVar[int]
    HOST_ONLY_BYTES_FIELD_NUMBER: _ClassVar[int]
    DRAFT_BYTES_FIELD_NUMBER: _ClassVar[int]
    HEAD_DIM_FIELD_NUMBER: _ClassVar[int]
    DRAFT_LAYER_FIELD_NUMBER: _ClassVar[int]
    CARRIED_WIDTH_FIELD_NUMBER: _ClassVar[int]
    ENCODER_FIELD_NUMBER: _ClassVar[int]
    name: str
    layers: _containers.RepeatedCompositeFieldContainer[LayerShape]
    hidden: int
    vocabulary: int
    trained_context: int
    embedding_bytes: int
    head_bytes: int
    query_width: int
    feed_forward_width: int
    top_k: int
    residual_streams: int
    tied_head: bool
    attention_window: int
    host_only_bytes: int
    draft_bytes: int
    head_dim: int
    draft_layer: LayerShape
    carried_width: int
    encoder: EncoderShape
    def __init__(self, name: _Optional[str] = ..., layers: _Optional[_Iterable[_Union[LayerShape, _Mapping]]] = ..., hidden: _Optional[int] = ..., vocabulary: _Optional[int] = ..., trained_context: _Optional[int] = ..., embedding_bytes: _Optional[int] = ..., head_bytes: _Optional[int] = ..., query_width: _Optional[int] = ..., feed_forward_width: _Optional[int] = ..., top_k: _Optional[int] = ..., residual_streams: _Optional[int] = ..., tied_head: bool = ..., attention_window: _Optional[int] = ..., host_only_bytes: _Optional[int] = ..., draft_bytes: _Optional[int] = ..., head_dim: _Optional[int] = ..., draft_layer: _Optional[_Union[LayerShape, _Mapping]] = ..., carried_width: _Optional[int] = ..., encoder: _Optional[_Union[EncoderShape, _Mapping]] = ...) -> None: ...

class EncoderShape(_message.Message):
    __slots__ = ("weight_bytes", "buffer_bytes", "max_tokens", "min_chunk")
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    BUFFER_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_CHUNK_FIELD_NUMBER: _ClassVar[int]
    weight_bytes: int
    buffer_bytes: int
    max_tokens: int
    min_chunk: int
    def __init__(self, weight_bytes: _Optional[int] = ..., buffer_bytes: _Optional[int] = ..., max_tokens: _Optional[int] = ..., min_chunk: _Optional[int] = ...) -> None: ...

class LayerShape(_message.Message):
    __slots__ = ("dense_bytes", "flops_per_token", "experts", "expert_bytes", "kv_width", "index_bytes_per_token", "state_bytes", "widened_bytes", "window", "compression", "compressed_width", "picked_rows", "index_heads", "index_dim", "shares_cache")
    DENSE_BYTES_FIELD_NUMBER: _ClassVar[int]
    FLOPS_PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_FIELD_NUMBER: _ClassVar[int]
    EXPERT_BYTES_FIELD_NUMBER: _ClassVar[int]
    KV_WIDTH_FIELD_NUMBER: _ClassVar[int]
    INDEX_BYTES_PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    WIDENED_BYTES_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    COMPRESSED_WIDTH_FIELD_NUMBER: _ClassVar[int]
    PICKED_ROWS_FIELD_NUMBER: _ClassVar[int]
    INDEX_HEADS_FIELD_NUMBER: _ClassVar[int]
    INDEX_DIM_FIELD_NUMBER: _ClassVar[int]
    SHARES_CACHE_FIELD_NUMBER: _ClassVar[int]
    dense_bytes: int
    flops_per_token: float
    experts: int
    expert_bytes: int
    kv_width: int
    index_bytes_per_token: int
    state_bytes: int
    widened_bytes: int
    window: int
    compression: int
    compressed_width: int
    picked_rows: int
    index_heads: int
    index_dim: int
    shares_cache: bool
    def __init__(self, dense_bytes: _Optional[int] = ..., flops_per_token: _Optional[float] = ..., experts: _Optional[int] = ..., expert_bytes: _Optional[int] = ..., kv_width: _Optional[int] = ..., index_bytes_per_token: _Optional[int] = ..., state_bytes: _Optional[int] = ..., widened_bytes: _Optional[int] = ..., window: _Optional[int] = ..., compression: _Optional[int] = ..., compressed_width: _Optional[int] = ..., picked_rows: _Optional[int] = ..., index_heads: _Optional[int] = ..., index_dim: _Optional[int] = ..., shares_cache: bool = ...) -> None: ...

class PlanOptions(_message.Message):
    __slots__ = ("devices", "split", "objective", "decode_tolerance", "cost_model", "slots", "context", "chunk", "kv", "prompt_tokens", "output_tokens", "pcie_frac", "engine", "kv_resident", "top", "use_all_devices", "spec", "max_context", "reserve_gib", "moe_cache_mib", "auto_spec", "kv_tokens", "park_gib", "snapshot_gib")
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    OBJECTIVE_FIELD_NUMBER: _ClassVar[int]
    DECODE_TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    COST_MODEL_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    KV_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PCIE_FRAC_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    KV_RESIDENT_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    USE_ALL_DEVICES_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    MAX_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    RESERVE_GIB_FIELD_NUMBER: _ClassVar[int]
    MOE_CACHE_MIB_FIELD_NUMBER: _ClassVar[int]
    AUTO_SPEC_FIELD_NUMBER: _ClassVar[int]
    KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PARK_GIB_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_GIB_FIELD_NUMBER: _ClassVar[int]
    devices: _containers.RepeatedScalarFieldContainer[str]
    split: _containers.RepeatedScalarFieldContainer[int]
    objective: str
    decode_tolerance: float
    cost_model: str
    slots: int
    context: int
    chunk: int
    kv: str
    prompt_tokens: int
    output_tokens: int
    pcie_frac: float
    engine: str
    kv_resident: int
    top: int
    use_all_devices: bool
    spec: int
    max_context: bool
    reserve_gib: _containers.RepeatedCompositeFieldContainer[Reserve]
    moe_cache_mib: int
    auto_spec: bool
    kv_tokens: int
    park_gib: float
    snapshot_gib: float
    def __init__(self, devices: _Optional[_Iterable[str]] = ..., split: _Optional[_Iterable[int]] = ..., objective: _Optional[str] = ..., decode_tolerance: _Optional[float] = ..., cost_model: _Optional[str] = ..., slots: _Optional[int] = ..., context: _Optional[int] = ..., chunk: _Optional[int] = ..., kv: _Optional[str] = ..., prompt_tokens: _Optional[int] = ..., output_tokens: _Optional[int] = ..., pcie_frac: _Optional[float] = ..., engine: _Optional[str] = ..., kv_resident: _Optional[int] = ..., top: _Optional[int] = ..., use_all_devices: bool = ..., spec: _Optional[int] = ..., max_context: bool = ..., reserve_gib: _Optional[_Iterable[_Union[Reserve, _Mapping]]] = ..., moe_cache_mib: _Optional[int] = ..., auto_spec: bool = ..., kv_tokens: _Optional[int] = ..., park_gib: _Optional[float] = ..., snapshot_gib: _Optional[float] = ...) -> None: ...

class Reserve(_message.Message):
    __slots__ = ("gib", "device")
    GIB_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    gib: float
    device: str
    def __init__(self, gib: _Optional[float] = ..., device: _Optional[str] = ...) -> None: ...

class PlanResponse(_message.Message):
    __slots__ = ("plans", "model", "objective", "cost_model", "engine", "context", "slots", "prompt_tokens", "output_tokens", "exact", "warnings", "estimates", "advice", "calibrated", "spec", "left_out", "kv_tokens", "kv_resident", "moe_cache_mib", "encoder")
    PLANS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OBJECTIVE_FIELD_NUMBER: _ClassVar[int]
    COST_MODEL_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    ESTIMATES_FIELD_NUMBER: _ClassVar[int]
    ADVICE_FIELD_NUMBER: _ClassVar[int]
    CALIBRATED_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_RESIDENT_FIELD_NUMBER: _ClassVar[int]
    MOE_CACHE_MIB_FIELD_NUMBER: _ClassVar[int]
    ENCODER_FIELD_NUMBER: _ClassVar[int]
    plans: _containers.RepeatedCompositeFieldContainer[Plan]
    model: str
    objective: str
    cost_model: str
    engine: str
    context: int
    slots: int
    prompt_tokens: int
    output_tokens: int
    exact: bool
    warnings: _containers.RepeatedScalarFieldContainer[str]
    estimates: _containers.RepeatedScalarFieldContainer[str]
    advice: _containers.RepeatedScalarFieldContainer[str]
    calibrated: _containers.RepeatedScalarFieldContainer[str]
    spec: int
    left_out: _containers.RepeatedScalarFieldContainer[str]
    kv_tokens: int
    kv_resident: int
    moe_cache_mib: int
    encoder: EncoderPlan
    def __init__(self, plans: _Optional[_Iterable[_Union[Plan, _Mapping]]] = ..., model: _Optional[str] = ..., objective: _Optional[str] = ..., cost_model: _Optional[str] = ..., engine: _Optional[str] = ..., context: _Optional[int] = ..., slots: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., output_tokens: _Optional[int] = ..., exact: bool = ..., warnings: _Optional[_Iterable[str]] = ..., estimates: _Optional[_Iterable[str]] = ..., advice: _Optional[_Iterable[str]] = ..., calibrated: _Optional[_Iterable[str]] = ..., spec: _Optional[int] = ..., left_out: _Optional[_Iterable[str]] = ..., kv_tokens: _Optional[int] = ..., kv_resident: _Optional[int] = ..., moe_cache_mib: _Optional[int] = ..., encoder: _Optional[_Union[EncoderPlan, _Mapping]] = ...) -> None: ...

class EncoderPlan(_message.Message):
    __slots__ = ("device", "is_on_card", "memory_bytes")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    IS_ON_CARD_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    device: str
    is_on_card: bool
    memory_bytes: int
    def __init__(self, device: _Optional[str] = ..., is_on_card: bool = ..., memory_bytes: _Optional[int] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("devices", "split", "chunk", "prompt_tps", "decode_tps", "workload_s", "bottleneck", "stages", "draft_cost", "prompt_range", "decode_range", "draft_layer_cost", "drafted_tps", "max_snapshots", "park_bytes", "attention_share")
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TPS_FIELD_NUMBER: _ClassVar[int]
    DECODE_TPS_FIELD_NUMBER: _ClassVar[int]
    WORKLOAD_S_FIELD_NUMBER: _ClassVar[int]
    BOTTLENECK_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    DRAFT_COST_FIELD_NUMBER: _ClassVar[int]
    PROMPT_RANGE_FIELD_NUMBER: _ClassVar[int]
    DECODE_RANGE_FIELD_NUMBER: _ClassVar[int]
    DRAFT_LAYER_COST_FIELD_NUMBER: _ClassVar[int]
    DRAFTED_TPS_FIELD_NUMBER: _ClassVar[int]
    MAX_SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    PARK_BYTES_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_SHARE_FIELD_NUMBER: _ClassVar[int]
    devices: _containers.RepeatedScalarFieldContainer[str]
    split: _containers.RepeatedScalarFieldContainer[int]
    chunk: int
    prompt_tps: float
    decode_tps: float
    workload_s: float
    bottleneck: str
    stages: _containers.RepeatedCompositeFieldContainer[Stage]
    draft_cost: float
    prompt_range: SpeedRange
    decode_range: SpeedRange
    draft_layer_cost: float
    drafted_tps: float
    max_snapshots: int
    park_bytes: int
    attention_share: float
    def __init__(self, devices: _Optional[_Iterable[str]] = ..., split: _Optional[_Iterable[int]] = ..., chunk: _Optional[int] = ..., prompt_tps: _Optional[float] = ..., decode_tps: _Optional[float] = ..., workload_s: _Optional[float] = ..., bottleneck: _Optional[str] = ..., stages: _Optional[_Iterable[_Union[Stage, _Mapping]]] = ..., draft_cost: _Optional[float] = ..., prompt_range: _Optional[_Union[SpeedRange, _Mapping]] = ..., decode_range: _Optional[_Union[SpeedRange, _Mapping]] = ..., draft_layer_cost: _Optional[float] = ..., drafted_tps: _Optional[float] = ..., max_snapshots: _Optional[int] = ..., park_bytes: _Optional[int] = ..., attention_share: _Optional[float] = ...) -> None: ...

class SpeedRange(_message.Message):
    __slots__ = ("low", "high")
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    low: float
    high: float
    def __init__(self, low: _Optional[float] = ..., high: _Optional[float] = ...) -> None: ...

class Stage(_message.Message):
    __slots__ = ("device", "name", "host", "first_layer", "end_layer", "memory", "free_bytes", "cache_bytes", "experts", "cached_experts", "host_expert_layers", "hit_rate", "link_gbps", "link_scale", "prompt_ms", "decode_ms", "prompt_limit", "decode_limit", "host_kv_bytes", "snapshot_bytes", "parked_bytes", "ram_bytes", "disk_experts", "fast_paths")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
    END_LAYER_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_FIELD_NUMBER: _ClassVar[int]
    CACHED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    HOST_EXPERT_LAYERS_FIELD_NUMBER: _ClassVar[int]
    HIT_RATE_FIELD_NUMBER: _ClassVar[int]
    LINK_GBPS_FIELD_NUMBER: _ClassVar[int]
    LINK_SCALE_FIELD_NUMBER: _ClassVar[int]
    PROMPT_MS_FIELD_NUMBER: _ClassVar[int]
    DECODE_MS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LIMIT_FIELD_NUMBER: _ClassVar[int]
    DECODE_LIMIT_FIELD_NUMBER: _ClassVar[int]
    HOST_KV_BYTES_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_BYTES_FIELD_NUMBER: _ClassVar[int]
    PARKED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RAM_BYTES_FIELD_NUMBER: _ClassVar[int]
    DISK_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    FAST_PATHS_FIELD_NUMBER: _ClassVar[int]
    device: str
    name: str
    host: str
    first_layer: int
    end_layer: int
    memory: StageMemory
    free_bytes: int
    cache_bytes: int
    experts: int
    cached_experts: int
    host_expert_layers: _containers.RepeatedScalarFieldContainer[int]
    hit_rate: float
    link_gbps: float
    link_scale: float
    prompt_ms: float
    decode_ms: float
    prompt_limit: str
    decode_limit: str
    host_kv_bytes: int
    snapshot_bytes: int
    parked_bytes: int
    ram_bytes: int
    disk_experts: int
    fast_paths: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, device: _Optional[str] = ..., name: _Optional[str] = ..., host: _Optional[str] = ..., first_layer: _Optional[int] = ..., end_layer: _Optional[int] = ..., memory: _Optional[_Union[StageMemory, _Mapping]] = ..., free_bytes: _Optional[int] = ..., cache_bytes: _Optional[int] = ..., experts: _Optional[int] = ..., cached_experts: _Optional[int] = ..., host_expert_layers: _Optional[_Iterable[int]] = ..., hit_rate: _Optional[float] = ..., link_gbps: _Optional[float] = ..., link_scale: _Optional[float] = ..., prompt_ms: _Optional[float] = ..., decode_ms: _Optional[float] = ..., prompt_limit: _Optional[str] = ..., decode_limit: _Optional[str] = ..., host_kv_bytes: _Optional[int] = ..., snapshot_bytes: _Optional[int] = ..., parked_bytes: _Optional[int] = ..., ram_bytes: _Optional[int] = ..., disk_experts: _Optional[int] = ..., fast_paths: _Optional[_Iterable[str]] = ...) -> None: ...

class StageMemory(_message.Message):
    __slots__ = ("runtime_bytes", "dense_bytes", "expert_bytes", "kv_bytes", "buffer_bytes")
    RUNTIME_BYTES_FIELD_NUMBER: _ClassVar[int]
    DENSE_BYTES_FIELD_NUMBER: _ClassVar[int]
    EXPERT_BYTES_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_FIELD_NUMBER: _ClassVar[int]
    BUFFER_BYTES_FIELD_NUMBER: _ClassVar[int]
    runtime_bytes: int
    dense_bytes: int
    expert_bytes: int
    kv_bytes: int
    buffer_bytes: int
    def __init__(self, runtime_bytes: _Optional[int] = ..., dense_bytes: _Optional[int] = ..., expert_bytes: _Optional[int] = ..., kv_bytes: _Optional[int] = ..., buffer_bytes: _Optional[int] = ...) -> None: ...
