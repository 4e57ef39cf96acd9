"""How much of a card each engine gets when it is to hold a share of the experts."""

import math

from evener.planning.memory import GIB, card_workspace_bytes, stage_memory
from evener.planning.model_shape import ModelShape
from worker_svc.hardware.devices import CARD_RUNTIME_BYTES


def expert_bytes(shape: ModelShape) -> int:
    layers = range(len(shape.layers))
    return stage_memory(shape, layers, slots=1, context=1, chunk=1, kv="f16").expert_bytes


def card_gib(
    shape: ModelShape, layers: range, context: int, chunk: int, share: float, slots: int = 1
) -> float:
    """Return the --memory-gib with which a stage caches `share` of its experts during a prefill.

    llama.cpp's buffers come on top of its experts, so Evener's do too.
    """
    decoding = stage_memory(shape, layers, slots=slots, context=context, chunk=1, kv="f16")
    prefilling = stage_memory(shape, layers, slots=slots, context=context, chunk=chunk, kv="f16")
    nbytes = CARD_RUNTIME_BYTES + float(card_workspace_bytes(shape, len(layers), slots))
    nbytes += decoding.dense_bytes + decoding.kv_bytes + prefilling.buffer_bytes
    # The size is rounded up to a 64th of a GiB.
    return math.ceil(64 * (nbytes + share * decoding.expert_bytes) / GIB) / 64
