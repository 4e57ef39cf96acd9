from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Lane(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LANE_UNSPECIFIED: _ClassVar[Lane]
    LANE_DECODE: _ClassVar[Lane]
    LANE_SHORT: _ClassVar[Lane]
    LANE_MEDIUM: _ClassVar[Lane]
    LANE_LONG: _ClassVar[Lane]
LANE_UNSPECIFIED: Lane
LANE_DECODE: Lane
LANE_SHORT: Lane
LANE_MEDIUM: Lane
LANE_LONG: Lane

class StepReport(_message.Message):
    __slots__ = ("step_id", "lane", "tokens", "queued_ms", "compute_ms", "paused_ms", "sampled", "link_wait_ms", "cpu_experts_ms", "link_busy_ms", "handoff_ms", "idle_ms", "expert_lookups", "expert_hits", "link_bytes", "position", "continues", "drafts", "loaded_tokens", "failures", "is_contended")
    STEP_ID_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_MS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_MS_FIELD_NUMBER: _ClassVar[int]
    PAUSED_MS_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    LINK_WAIT_MS_FIELD_NUMBER: _ClassVar[int]
    CPU_EXPERTS_MS_FIELD_NUMBER: _ClassVar[int]
    LINK_BUSY_MS_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_MS_FIELD_NUMBER: _ClassVar[int]
    IDLE_MS_FIELD_NUMBER: _ClassVar[int]
    EXPERT_LOOKUPS_FIELD_NUMBER: _ClassVar[int]
    EXPERT_HITS_FIELD_NUMBER: _ClassVar[int]
    LINK_BYTES_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    CONTINUES_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_FIELD_NUMBER: _ClassVar[int]
    LOADED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    IS_CONTENDED_FIELD_NUMBER: _ClassVar[int]
    step_id: int
    lane: Lane
    tokens: int
    queued_ms: float
    compute_ms: float
    paused_ms: float
    sampled: _containers.RepeatedCompositeFieldContainer[Sampled]
    link_wait_ms: float
    cpu_experts_ms: float
    link_busy_ms: float
    handoff_ms: float
    idle_ms: float
    expert_lookups: int
    expert_hits: int
    link_bytes: int
    position: int
    continues: bool
    drafts: _containers.RepeatedCompositeFieldContainer[Drafts]
    loaded_tokens: int
    failures: _containers.RepeatedScalarFieldContainer[str]
    is_contended: bool
    def __init__(self, step_id: _Optional[int] = ..., lane: _Optional[_Union[Lane, str]] = ..., tokens: _Optional[int] = ..., queued_ms: _Optional[float] = ..., compute_ms: _Optional[float] = ..., paused_ms: _Optional[float] = ..., sampled: _Optional[_Iterable[_Union[Sampled, _Mapping]]] = ..., link_wait_ms: _Optional[float] = ..., cpu_experts_ms: _Optional[float] = ..., link_busy_ms: _Optional[float] = ..., handoff_ms: _Optional[float] = ..., idle_ms: _Optional[float] = ..., expert_lookups: _Optional[int] = ..., expert_hits: _Optional[int] = ..., link_bytes: _Optional[int] = ..., position: _Optional[int] = ..., continues: bool = ..., drafts: _Optional[_Iterable[_Union[Drafts, _Mapping]]] = ..., loaded_tokens: _Optional[int] = ..., failures: _Optional[_Iterable[str]] = ..., is_contended: bool = ...) -> None: ...

class Drafts(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class Sampled(_message.Message):
    __slots__ = ("token", "logprobs")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    token: int
    logprobs: Logprobs
    def __init__(self, token: _Optional[int] = ..., logprobs: _Optional[_Union[Logprobs, _Mapping]] = ...) -> None: ...

class Logprobs(_message.Message):
    __slots__ = ("chosen", "top_tokens", "top_logprobs")
    CHOSEN_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    chosen: float
    top_tokens: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, chosen: _Optional[float] = ..., top_tokens: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("pipeline_id", "step_id", "step", "layout", "data")
    PIPELINE_ID_FIELD_NUMBER: _ClassVar[int]
    STEP_ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    pipeline_id: str
    step_id: int
    step: Step
    layout: TensorLayout
    data: bytes
    def __init__(self, pipeline_id: _Optional[str] = ..., step_id: _Optional[int] = ..., step: _Optional[_Union[Step, _Mapping]] = ..., layout: _Optional[_Union[TensorLayout, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class TensorLayout(_message.Message):
    __slots__ = ("dtype", "shape")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("lane", "commands", "rows", "stops_loops", "is_alone", "tokenizer")
    LANE_FIELD_NUMBER: _ClassVar[int]
    COMMANDS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    STOPS_LOOPS_FIELD_NUMBER: _ClassVar[int]
    IS_ALONE_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    lane: Lane
    commands: _containers.RepeatedCompositeFieldContainer[Command]
    rows: _containers.RepeatedCompositeFieldContainer[Row]
    stops_loops: bool
    is_alone: bool
    tokenizer: bytes
    def __init__(self, lane: _Optional[_Union[Lane, str]] = ..., commands: _Optional[_Iterable[_Union[Command, _Mapping]]] = ..., rows: _Optional[_Iterable[_Union[Row, _Mapping]]] = ..., stops_loops: bool = ..., is_alone: bool = ..., tokenizer: _Optional[bytes] = ...) -> None: ...

class Row(_message.Message):
    __slots__ = ("slot", "position", "tokens", "sampling", "request_id", "snapshots", "output_start", "mask", "draft_masks", "budget", "stop_tokens", "next_token", "failure", "grammar")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_START_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    DRAFT_MASKS_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NEXT_TOKEN_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    slot: int
    position: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    sampling: Sampling
    request_id: str
    snapshots: _containers.RepeatedScalarFieldContainer[int]
    output_start: int
    mask: bytes
    draft_masks: _containers.RepeatedScalarFieldContainer[bytes]
    budget: int
    stop_tokens: _containers.RepeatedScalarFieldContainer[int]
    next_token: int
    failure: str
    grammar: str
    def __init__(self, slot: _Optional[int] = ..., position: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., request_id: _Optional[str] = ..., snapshots: _Optional[_Iterable[int]] = ..., output_start: _Optional[int] = ..., mask: _Optional[bytes] = ..., draft_masks: _Optional[_Iterable[bytes]] = ..., budget: _Optional[int] = ..., stop_tokens: _Optional[_Iterable[int]] = ..., next_token: _Optional[int] = ..., failure: _Optional[str] = ..., grammar: _Optional[str] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_p", "top_k", "seed", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "top_logprobs", "repeat_last_n", "top_n_sigma", "post_sampling_probs", "typical_p", "xtc_probability", "xtc_threshold", "dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_breakers")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    REPEAT_LAST_N_FIELD_NUMBER: _ClassVar[int]
    TOP_N_SIGMA_FIELD_NUMBER: _ClassVar[int]
    POST_SAMPLING_PROBS_FIELD_NUMBER: _ClassVar[int]
    TYPICAL_P_FIELD_NUMBER: _ClassVar[int]
    XTC_PROBABILITY_FIELD_NUMBER: _ClassVar[int]
    XTC_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    DRY_MULTIPLIER_FIELD_NUMBER: _ClassVar[int]
    DRY_BASE_FIELD_NUMBER: _ClassVar[int]
    DRY_ALLOWED_LENGTH_FIELD_NUMBER: _ClassVar[int]
    DRY_PENALTY_LAST_N_FIELD_NUMBER: _ClassVar[int]
    DRY_BREAKERS_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_p: float
    top_k: int
    seed: int
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    top_logprobs: int
    repeat_last_n: int
    top_n_sigma: float
    post_sampling_probs: bool
    typical_p: float
    xtc_probability: float
    xtc_threshold: float
    dry_multiplier: float
    dry_base: float
    dry_allowed_length: int
    dry_penalty_last_n: int
    dry_breakers: _containers.RepeatedCompositeFieldContainer[Breaker]
    def __init__(self, temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., seed: _Optional[int] = ..., min_p: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., top_logprobs: _Optional[int] = ..., repeat_last_n: _Optional[int] = ..., top_n_sigma: _Optional[float] = ..., post_sampling_probs: bool = ..., typical_p: _Optional[float] = ..., xtc_probability: _Optional[float] = ..., xtc_threshold: _Optional[float] = ..., dry_multiplier: _Optional[float] = ..., dry_base: _Optional[float] = ..., dry_allowed_length: _Optional[int] = ..., dry_penalty_last_n: _Optional[int] = ..., dry_breakers: _Optional[_Iterable[_Union[Breaker, _Mapping]]] = ...) -> None: ...

class Breaker(_message.Message):
    __slots__ = ("heads", "tail")
    HEADS_FIELD_NUMBER: _ClassVar[int]
    TAIL_FIELD_NUMBER: _ClassVar[int]
    heads: bytes
    tail: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, heads: _Optional[bytes] = ..., tail: _Optional[_Iterable[int]] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("copy", "free", "resize", "save", "load", "forget")
    COPY_FIELD_NUMBER: _ClassVar[int]
    FREE_FIELD_NUMBER: _ClassVar[int]
    RESIZE_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    FORGET_FIELD_NUMBER: _ClassVar[int]
    copy: Copy
    free: int
    resize: Resize
    save: Save
    load: Load
    forget: str
    def __init__(self, copy: _Optional[_Union[Copy, _Mapping]] = ..., free: _Optional[int] = ..., resize: _Optional[_Union[Resize, _Mapping]] = ..., save: _Optional[_Union[Save, _Mapping]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., forget: _Optional[str] = ...) -> None: ...

class Copy(_message.Message):
    __slots__ = ("source", "target", "tokens")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    source: int
    target: int
    tokens: int
    def __init__(self, source: _Optional[int] = ..., target: _Optional[int] = ..., tokens: _Optional[int] = ...) -> None: ...

class Resize(_message.Message):
    __slots__ = ("slot", "tokens")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    slot: int
    tokens: int
    def __init__(self, slot: _Optional[int] = ..., tokens: _Optional[int] = ...) -> None: ...

class Save(_message.Message):
    __slots__ = ("handle", "name", "tokens", "snapshots", "salt", "message_ends")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_ENDS_FIELD_NUMBER: _ClassVar[int]
    handle: int
    name: str
    tokens: int
    snapshots: _containers.RepeatedScalarFieldContainer[int]
    salt: str
    message_ends: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, handle: _Optional[int] = ..., name: _Optional[str] = ..., tokens: _Optional[int] = ..., snapshots: _Optional[_Iterable[int]] = ..., salt: _Optional[str] = ..., message_ends: _Optional[_Iterable[int]] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("slot", "name", "tokens", "snapshots")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    slot: int
    name: str
    tokens: int
    snapshots: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, slot: _Optional[int] = ..., name: _Optional[str] = ..., tokens: _Optional[int] = ..., snapshots: _Optional[_Iterable[int]] = ...) -> None: ...
