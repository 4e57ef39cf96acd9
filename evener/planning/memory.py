"""Memory accounting, shared by the planner that promises and the worker that allocates."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from evener.planning.model_shape import LayerShape, ModelShape

KvFormat = Literal["f16", "int8", "f32"]
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Size = TypeVar("Size", int, Floats)

GIB = 2**30
PREFETCH_RING_BYTES = 192_000_000  # on a card, for experts on their way to a chunk
MISS_RING_BYTES = 64_000_000  # the same, for decode
SPARSE_GATHER_BYTES = 128_000_000  # on a card, for the keys that a few sparse queries read
CPU_RUNTIME_BYTES = 450_000_000  # a worker process, its libraries and its kernels' scratch

# int8 keeps one f16 scale for every 64 values.
KV_BYTES_PER_ELEMENT: dict[KvFormat, float] = {"f32": 4, "f16": 2, "int8": 1 + 2 / 64}
_F32_BYTES = 4
# What a recurrent layer notes of a token until it is accepted, in widths of the residual stream:
# its filter's input, keys and corrections. Qwen3.8-Flash-Next needs 9.
_NOTE_HIDDENS = 10


@dataclass(frozen=True)
class Uses(Generic[Size]):
    """A stage's memory by use: integers for one stage, arrays for many at once."""

    runtime_bytes: Size
    dense_bytes: Size  # its layers' dense weights, and the embedding or head if it holds them
    expert_bytes: Size
    kv_bytes: Size  # every slot's KV cache and recurrent state, with its notes on drafts
    buffer_bytes: Size  # one chunk's activations, and the last stage's logits


@dataclass(frozen=True)
class StageMemory(Uses[int]):
    @property
    def total_bytes(self) -> int:
        weights = self.dense_bytes + self.expert_bytes
        return self.runtime_bytes + weights + self.kv_bytes + self.buffer_bytes


def stage_memory(
    shape: ModelShape,
    layers: range,
    *,
    slots: int,
    context: int,
    chunk: int,
    kv: KvFormat,
    spec: int = 0,
) -> StageMemory:
    """What a worker allocates for these layers with every slot full and a chunk in flight."""
    first, end = np.array(layers.start), np.array(layers.stop)
    sizes = {"slots": slots, "context": context, "chunk": chunk, "spec": spec}
    return as_integers(memory_by_use(shape, first, end, kv=kv, **sizes))


def memory_by_use(
    shape: ModelShape,
    first: Ints,
    end: Ints,
    *,
    slots: int,
    context: int,
    chunk: int,
    kv: KvFormat,
    spec: int,
) -> Uses[Floats]:
    """`stage_memory` for many stages at once: `first` and `end` broadcast against each other."""
    count = len(shape.layers)
    is_first, is_last = first == 0, end == count
    # A tied head is the embedding, so a stage that is both first and last stores one copy.
    embedding = shape.embedding_bytes * (is_first & ~(is_last & shape.tied_head))
    dense = layer_sum((layer.dense_bytes for layer in shape.layers), first, end)
    notes = (spec + 1) * _NOTE_HIDDENS * shape.hidden * _F32_BYTES if spec else 0
    slot_bytes = (
        context * _token_bytes(x, kv) + x.state_bytes + notes * bool(x.state_bytes)
        for x in shape.layers
    )
    logits = (slots + spec) * logit_bytes_per_token(shape)
    return Uses(
        runtime_bytes=np.array(float(CPU_RUNTIME_BYTES)),
        dense_bytes=dense + embedding + shape.head_bytes * is_last,
        expert_bytes=layer_sum((x.experts * x.expert_bytes for x in shape.layers), first, end),
        kv_bytes=slots * layer_sum(slot_bytes, first, end),
        buffer_bytes=chunk * buffer_bytes_per_token(shape) + np.where(is_last, logits, 0.0),
    )


def on_cpu(uses: Uses[Floats], shape: ModelShape, first: Ints, end: Ints) -> Uses[Floats]:
    """What those allocations take of a host's RAM, in a stage on its CPU."""
    widened = layer_sum((layer.widened_bytes for layer in shape.layers), first, end)
    # The C allocator keeps freed buffers of one size while it hands out those of another.
    buffers = 2 * uses.buffer_bytes
    return replace(uses, expert_bytes=uses.expert_bytes + widened, buffer_bytes=buffers)


def card_workspace_bytes(
    shape: ModelShape, layer_count: Ints | int, slots: int, spec: int = 0
) -> Floats:
    """What a worker takes of a real card, beyond the fixed runtime, because of this model."""
    # The rings hold two experts and one, however large those are.
    expert = max(layer.expert_bytes for layer in shape.layers)
    rings = max(0, 2 * expert - PREFETCH_RING_BYTES) + max(0, expert - MISS_RING_BYTES)
    # A decode step is recorded for each number of tokens, without drafts and with, and keeps every
    # layer's expert buffers.
    sizes = [*range(1, slots + 1), *(range(2, slots + spec + 1) if spec else ())]
    token = shape.top_k * (shape.hidden + shape.feed_forward_width) + 2 * shape.hidden
    recorded = layer_count * sum(sizes) * token * _F32_BYTES
    gathered = 1.25 * SPARSE_GATHER_BYTES * bool(shape.attention_window)  # as f32, and as stored
    return np.asarray(rings + recorded + gathered, np.float64)


def as_integers(uses: Uses[Floats]) -> StageMemory:
    return StageMemory(**{name: int(size) for name, size in vars(uses).items()})


def layer_sum(per_layer: Iterable[float], first: Ints, end: Ints) -> Floats:
    """The sum of a per-layer figure over the layers from `first` up to `end`."""
    before: Floats = np.cumsum([0.0, *per_layer])
    return before[end] - before[first]


def kv_bytes_per_token(shape: ModelShape, layers: range, kv: KvFormat) -> int:
    """What one more token of one slot adds to the state of these layers."""
    return sum(_token_bytes(layer, kv) for layer in shape.layers[layers.start : layers.stop])


def buffer_bytes_per_token(shape: ModelShape) -> int:
    """The activations that one token of a chunk needs while a layer runs."""
    per_expert = 2 * shape.hidden + 3 * shape.feed_forward_width
    return (8 * shape.hidden + max(shape.top_k, 1) * per_expert) * _F32_BYTES


def hand_off_bytes_per_token(shape: ModelShape) -> int:
    return shape.hidden * shape.residual_streams * _F32_BYTES


def logit_bytes_per_token(shape: ModelShape) -> int:
    return shape.vocabulary * _F32_BYTES


def _token_bytes(layer: LayerShape, kv: KvFormat) -> int:
    return round(layer.kv_width * KV_BYTES_PER_ELEMENT[kv]) + layer.index_bytes_per_token
