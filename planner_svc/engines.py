"""How each engine uses a card."""

import math
from dataclasses import dataclass

from evener.planning.memory import PREFETCH_RING_BYTES
from evener.planning.plan import EngineName


@dataclass(frozen=True)
class Engine:
    slots: int  # unless --slots says otherwise
    chunks: tuple[int, ...]  # the sizes worth trying, rising
    expert_cache: bool  # or else a layer's experts are all on the card or all on the host
    draft_layer: bool = False  # kept beside the head, and run on prompts too
    embedding_on_host: bool = False
    buffer_factor: float = 1.0  # its chunk buffers over Evener's
    loopback_gbps: float = math.inf  # of a hand-off between processes
    hand_off_ms: float = 0.05
    prefetch_bytes: int = 0  # of experts that it streams before their layer is routed


ENGINES: dict[EngineName, Engine] = {
    "evener": Engine(
        slots=4,
        chunks=(128, 256, 512, 1024, 2048, 4096, 8192),
        expert_cache=True,
        # Measured with gRPC's asyncio API on loopback; the delay is half a round trip.
        loopback_gbps=0.7,
        hand_off_ms=0.22,
        prefetch_bytes=PREFETCH_RING_BYTES,
    ),
    "strata": Engine(
        slots=1,
        chunks=(512, 1024, 2048, 4096, 6144, 8192),
        expert_cache=True,
        draft_layer=True,
        buffer_factor=1.25,
    ),
    "llama.cpp": Engine(
        slots=1,
        chunks=(512, 1024, 2048, 4096),
        expert_cache=False,
        embedding_on_host=True,
    ),
}
