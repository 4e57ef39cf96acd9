"""The operations that models are written in. Each back end implements them.

Shapes are outermost first, as in torch. The first dimension is the step's tokens, of all its
conversations in a row; operations that look back know each token's slot and position themselves.

A back end may record a forward pass once and replay it, so model code must not depend on any
value but shapes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from evener.models.cache_spec import CacheKey

TokenIds = NDArray[np.int64]
Matrix_co = TypeVar("Matrix_co", covariant=True)


class Tensor(Protocol):
    """f32 values on a device. The right operand broadcasts to the left one's shape."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def reshape(self, *shape: int) -> Self: ...

    def __add__(self, other: Self) -> Self: ...

    def __mul__(self, other: Self | float) -> Self: ...


class Weight(Protocol):
    """A checkpoint's tensor, in whatever format it is stored."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


class MlpWeights(NamedTuple, Generic[Matrix_co]):
    gate: Matrix_co
    up: Matrix_co
    down: Matrix_co


@dataclass(frozen=True)
class Lookup:
    """Which rows of an embedding table a token reads. The host works them out."""

    lookback: int = 0
    rows_per_token: int = 1
    # From [tokens, 1 + lookback] ids, newest first and -1 before the start, to [tokens, rows].
    to_rows: Callable[[TokenIds], TokenIds] = np.asarray


@dataclass(frozen=True)
class Rope:
    inv_freq: tuple[float, ...]  # radians a position, for each pair; later values do not rotate
    mscale: float
    style: Literal["gptj", "neox"]  # a pair is two neighbours, or one value from each half


@dataclass(frozen=True)
class AttentionSpec:
    """Causal grouped-query attention over the whole conversation."""

    keys: CacheKey
    values: CacheKey
    scale: float


@dataclass(frozen=True)
class Routing:
    """Softmax over all experts, of which the best `top_k` are kept and renormalised."""

    top_k: int


T = TypeVar("T", bound=Tensor)


@dataclass(frozen=True)
class Indexer(Generic[T]):
    """Makes attention sparse: a query reads its best whole groups, and its own unfinished one.

    A group's score is the sum, over the indexer's heads, of relu(query . key).
    """

    queries: T  # [tokens, heads, width]
    keys: T  # [tokens, width]; a group keeps that of its last token
    cache: CacheKey
    group: int  # tokens
    budget: int  # tokens, of the whole groups


class Ops(Protocol[T]):
    def embedding(self, table: Weight, lookup: Lookup) -> T:
        """[tokens, rows x width]. The table stays on the host."""

    def values(self, weight: Weight) -> T:
        """A small float tensor."""

    def constant(self, value: float, *shape: int) -> T: ...

    def linear(self, x: T, weight: Weight) -> T: ...

    def rms_norm(self, x: T, eps: float) -> T:
        """Over the last dimension, without a weight."""

    def rope(self, x: T, rope: Rope, shift: int = 0) -> T:
        """Rotates [tokens, heads, head_dim] by each token's position plus `shift`."""

    def attention(
        self, q: T, k: T, v: T, spec: AttentionSpec, indexer: Indexer[T] | None = None
    ) -> T:
        """Caches k and v. All are [tokens, heads, head_dim], as is the result."""

    def causal_conv(self, x: T, taps: T, state: CacheKey, dilation: int = 1) -> T:
        """Filters each channel of [tokens, channels] by [channels, taps], oldest tap first."""

    def gated_delta(self, q: T, k: T, v: T, g: T, beta: T, state: CacheKey) -> T:
        """For each token and head:  S *= exp(g);  S += outer(beta * (v - S k), k);  S q / sqrt(d).

        q and k are [tokens, key heads, d], and value head h uses key head h % key heads. v and the
        result are [tokens, heads, d]. g and beta are [tokens, heads, 1].
        """

    def moe(
        self,
        x: T,
        router: Weight,
        experts: MlpWeights[Weight],
        routing: Routing,
        shared: Callable[[], T] | None = None,
    ) -> T:
        """The weighted sum of the routed experts' SwiGLU outputs, plus `shared()`.

        The shared part is a function, so that it can run while missed experts are fetched.
        """

    def mix_streams(self, streams: T, gates: T) -> T:
        """The mean over the streams of streams * sigmoid(gates), both [tokens, streams, width]."""

    def add_to_streams(self, streams: T, x: T, weights: T) -> T:
        """streams + outer(weights, x) for each token. `weights` is [tokens, streams]."""

    def logit_rows(self, x: T) -> T | None:
        """The tokens whose logits the step asks for, if there are any."""

    def swiglu(self, gate: T, up: T) -> T: ...

    def silu(self, x: T) -> T: ...

    def sigmoid(self, x: T) -> T: ...

    def softplus(self, x: T) -> T: ...

    def signed_sqrt(self, x: T, floor: float) -> T:
        """sign(x) * sqrt(max(|x|, floor))."""

    def sum(self, x: T) -> T:
        """Over the last dimension, which stays."""

    def split(self, x: T, *sizes: int) -> list[T]:
        """The first pieces of these sizes, along the last dimension."""

    def pad(self, x: T, width: int) -> T:
        """With zeros, along the last dimension."""

    def expand(self, x: T, *shape: int) -> T:
        """Repeats the dimensions of size one."""
