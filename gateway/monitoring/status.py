"""A status says what the slots, queue and stages are doing. `status.proto` documents each field."""

from dataclasses import dataclass
from typing import Literal

SlotState = Literal["free", "reading", "decoding"]  # "reading" is prefill
ModelState = Literal["unloaded", "loading", "loaded", "sleeping"]  # llama-server's words


@dataclass(frozen=True)
class SlotStatus:
    state: SlotState
    request_id: str
    tokens: int
    prompt_tokens: int
    cached_tokens: int = 0


@dataclass(frozen=True)
class QueuedStatus:
    request_id: str
    unread_tokens: int


@dataclass(frozen=True)
class PieceStatus:
    request_id: str
    unread_tokens: int
    decoding: bool
    tokens: int


@dataclass(frozen=True)
class ChunkTiming:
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


@dataclass(frozen=True)
class OpenChunk:
    step_id: int
    tokens: int
    request_id: str
    position: int
    started_s: float


@dataclass(frozen=True)
class DecodeSpan:
    started_s: float
    finished_s: float
    steps: int
    sampled_tokens: int
    compute_ms: float


@dataclass(frozen=True)
class StepTime:
    predicted_ms: float
    measured_ms: float | None


@dataclass(frozen=True)
class StageStatus:
    device: str
    first_layer: int
    end_layer: int
    busy_share: float
    chunks: tuple[ChunkTiming, ...]
    name: str
    prompt: StepTime
    decode: StepTime
    decode_hit_rate: float | None
    link_busy_share: float
    open_chunk: OpenChunk | None
    decode_spans: tuple[DecodeSpan, ...]
    fast_paths: tuple[str, ...]


@dataclass(frozen=True)
class LostWorker:
    device: str
    address: str
    reason: str
    is_back: bool


@dataclass(frozen=True)
class ModelStatus:
    id: str
    status: ModelState
    waiting: int
    error: str


@dataclass(frozen=True)
class Status:
    ready: bool
    slots: tuple[SlotStatus, ...] = ()
    queue: tuple[QueuedStatus, ...] = ()
    parked_conversations: int = 0
    parked_tokens: int = 0
    park_budget_tokens: int = 0
    pieces: tuple[PieceStatus, ...] = ()
    stages: tuple[StageStatus, ...] = ()
    advice: str = ""
    reason: str = ""
    now_s: float = 0.0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    pipeline_id: str = ""
    kv_pool_tokens: int = 0
    kv_pool_used_tokens: int = 0
    stored_conversations: int = 0
    lost_workers: tuple[LostWorker, ...] = ()
    sleeping: bool = False
    models: tuple[ModelStatus, ...] = ()
