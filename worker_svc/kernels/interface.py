"""What a back end provides.

A back end turns stored weights into operations once, at load, and keeps the weights however it
likes. Activations are f32 tensors of [tokens, width], on its device.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from evener.checkpoint.header import StoredTensor
from evener.planning.memory import KvFormat
from worker_svc.kernels.delta import DeltaInputs
from worker_svc.kernels.kv import KvCache


class Span(NamedTuple):
    """Consecutive tokens of one slot, within a step's flat batch."""

    slot: int
    position: int
    tokens: int


class Batch(NamedTuple):
    """Whose tokens a step holds. A card replays decode steps, so for those it reads no `spans`."""

    spans: Sequence[Span]
    ids: Tensor  # of each token, as int32 on the device
    slots: Tensor
    positions: Tensor
    # A decode step has a span for each token. If it has drafts: each token's index in its row.
    depths: Tensor | None = None

    @property
    def is_decode(self) -> bool:
        return len(self.spans) == len(self.ids)

    def rows(self) -> Iterator[tuple[Span, slice]]:
        """Each span, and where its tokens lie in the batch."""
        start = 0
        for span in self.spans:
            yield span, slice(start, start := start + span.tokens)


@dataclass(frozen=True)
class Norm:
    """A root-mean-square norm."""

    weight: StoredTensor
    eps: float


class Gated(NamedTuple):
    """down(silu(gate(x)) * up(x)). Experts' matrices have a leading dimension of experts."""

    gate: StoredTensor
    up: StoredTensor
    down: StoredTensor


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    width: int
    scale: float
    turns: Tensor  # values 2i and 2i + 1 of a head turn by turns[i] radians for each position


class Routing(NamedTuple):
    x: Tensor  # normalised
    chosen: Tensor  # [tokens, top_k] experts
    shares: Tensor  # [tokens, top_k] weights of their outputs


class Mixture(Protocol):
    """The weighted sum of a routing's experts, built up as their weights come to hand."""

    def add(self, addresses: Tensor) -> None:
        """Take in, once, each expert whose gate, up and down have addresses in [3, experts]."""

    def total(self) -> Tensor: ...


Operation = Callable[[Tensor], Tensor]
Layer = Callable[[Tensor, Batch], Tensor]  # a whole layer may overwrite its input
Projection = Callable[[Tensor], Sequence[Tensor]]
Attend = Callable[[Tensor, Tensor, Tensor, KvCache, Batch], Tensor]
Router = Callable[[Tensor], Routing]
Mixer = Callable[[Routing], Mixture]
# How a card's back end hands a layer's experts to the cache: its router, its mixer unless it cannot
# multiply their formats, their weights and top_k.
AddLayer = Callable[[Router, Mixer | None, Gated, int], Operation]


class Backend(Protocol):
    memory: torch.device
    replays_decode: bool  # if so, a decode step's work must not depend on its spans

    def fuse(self, layers: Layer) -> Layer:
        """The same function for decode steps, with less of the host's time between its parts."""

    def embedding(self, table: StoredTensor) -> Operation:
        """Token ids, as int32, to their rows."""

    def host_embedding(self, table: StoredTensor) -> Operation:
        """The same, for a table that stays mapped on the host."""

    def projection(self, norm: Norm | None, *weights: StoredTensor) -> Projection:
        """Normalise once, then multiply by each of `weights`."""

    def feed_forward(self, norm: Norm | None, gated: Gated) -> Operation: ...

    def routed_experts(
        self, norm: Norm | None, router: StoredTensor, experts: Gated, top_k: int
    ) -> Operation:
        """The `top_k` best-scoring experts of each token, mixed by the softmax of their scores."""

    def attention(self, spec: AttentionSpec) -> Attend:
        """From q, k and v: rotate the tokens, add them to their slots' cache, attend causally."""

    def kv_cache(self, spec: AttentionSpec, slots: int, capacity: int, kv: KvFormat) -> KvCache: ...

    def delta_step(self, memory: Tensor, inputs: DeltaInputs, batch: Batch) -> Tensor:
        """The gated delta rule for one token a slot. `memory` is [slots, heads, key, value]."""

    def delta_window(
        self, memory: Tensor, inputs: DeltaInputs, slots: Tensor, depths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Outputs and corrections for rows of a few tokens, leaving `memory` as it is."""


def span_by_span(attend_span: Callable[[Tensor, Tensor, Tensor, KvCache, Span], Tensor]) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor, cache: KvCache, batch: Batch) -> Tensor:
        if len(batch.spans) == 1:  # splitting would cost a lone token more than its attention
            return attend_span(q, k, v, cache, batch.spans[0])
        sizes = [span.tokens for span in batch.spans]
        rows = zip(*(part.split_with_sizes(sizes) for part in (q, k, v)), batch.spans, strict=True)
        return torch.cat([attend_span(q, k, v, cache, span) for q, k, v, span in rows])

    return attend
