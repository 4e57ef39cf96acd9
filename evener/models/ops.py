"""The operations that models are written in. Each back end implements them.

Shapes are outermost first, as in torch. The first dimension is the step's tokens, of all its
conversations in a row; operations that look back know each token's slot and position themselves.

A back end may record a forward pass once and replay it, so model code must not depend on any
value but shapes.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from evener.models.cache_spec import CacheKey

TokenIds = NDArray[np.int64]
Part = TypeVar("Part")
Part_co = TypeVar("Part_co", covariant=True)
Chain = TypeVar("Chain", bound=Callable[..., Any])

# Of gate g and up u:  silu(g) u;  gelu(g) u, by tanh;  and gpt-oss's  g sigmoid(ALPHA g) (u + 1),
# where g is cut off at LIMIT and u at both -LIMIT and LIMIT.
Activation = Literal["swiglu", "geglu", "swiglu_oai"]
OAI_ALPHA, OAI_LIMIT = 1.702, 7.0


class Tensor(Protocol):
    """f32 values on a device. The right operand broadcasts to the left one's shape."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def reshape(self, *shape: int) -> Self: ...

    def __add__(self, other: Self) -> Self: ...

    def __mul__(self, other: Self | float) -> Self: ...


class Weight(Protocol):
    """A checkpoint's tensor, in whatever format it is stored."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def scale(self) -> float:
        """The stored values are multiplied by this, as in the formats NVFP4 and FP8."""


@dataclass(frozen=True)
class Projection:
    matrix: Weight
    bias: Weight | None = None


@dataclass(frozen=True)
class ExpertWeights(Generic[Part_co]):
    """All that a layer's routed experts compute with. Each part's first dimension is the expert.

    The matrices are `gate.weight` and `up.weight`, or `gate_up.weight`, and `down.weight`. Each
    product may be multiplied by a `.scale` and then have a `.bias` added.
    """

    parts: Mapping[str, Part_co]
    activation: Activation

    @property
    def down(self) -> Part_co:
        return self.parts["down.weight"]

    def __iter__(self) -> Iterator[Part_co]:
        return iter(self.parts.values())

    def like(self, parts: Iterable[Part]) -> "ExpertWeights[Part]":
        """Other tensors in the same roles, such as copies on a device."""
        return ExpertWeights(dict(zip(self.parts, parts, strict=True)), self.activation)


@dataclass(frozen=True)
class Lookup:
    """Which rows of an embedding table a token reads. The host works them out."""

    lookback: int = 0
    rows_per_token: int = 1
    # From [tokens, 1 + lookback] ids, newest first and -1 before the start, to [tokens, rows].
    to_rows: Callable[[TokenIds], TokenIds] = np.asarray
    image_token: int = 0  # the id that stands for each token of an image
    scale: float = 1.0  # multiplies the table's rows
    takes_embeddings: bool = False  # then an image's tokens get their own, which are not scaled


@dataclass(frozen=True)
class Rope:
    inv_freq: tuple[float, ...]  # radians a position, for each pair; later values do not rotate
    mscale: float
    style: Literal["gptj", "neox"]  # a pair is two neighbours, or one value from each half
    # Interleaved M-RoPE: of every three pairs, the second turns with a token's line in its image
    # and the third with its column, until these many have. None is one position for each token.
    mrope_pairs: tuple[int, int] | None = None


@dataclass(frozen=True)
class AttentionSpec:
    """Causal grouped-query attention. In a window, a bidirectional image sees all of itself."""

    keys: CacheKey
    values: CacheKey | int  # in latent attention, a value is that many of its key's first numbers
    scale: float
    window: int = 0  # the most tokens that a query reads, itself included; 0 means all
    sinks: Weight | None = None  # a score for each head, which joins its softmax and has no value


@dataclass(frozen=True)
class Routing:
    """Scores all experts, and weights the best `top_k` by their scores.

    With groups, only the experts of the best `top_groups` can be chosen. A group is as good as its
    two best experts together.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    selection_bias: Weight | None = None  # added to the scores for choosing only
    renormalise: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1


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
    def fused(self, chain: Chain) -> Chain:
        """Return this function of several operations, or one that does the same in fewer."""

    def embedding(self, table: Weight, lookup: Lookup) -> T:
        """[tokens, rows x width]. The table stays on the host."""

    def values(self, weight: Weight, *shape: int) -> T:
        """Return a small float tensor, in its own shape unless another is given."""

    def constant(self, value: float, *shape: int) -> T: ...

    def linear(self, x: T, weight: Weight, overflows_f16: bool = False) -> T: ...

    def project(self, x: T, projections: Sequence[Projection]) -> list[T]:
        """Multiply [tokens, inputs] by each matrix, and add its bias.

        Matrices of one format may run as one product, if their block declares them in this order.
        """

    def linear_by_head(self, x: T, weight: Weight) -> T:
        """[tokens, heads, inputs] by [heads, outputs, inputs], to [tokens, heads, outputs]."""

    def rms_norm(self, x: T, eps: float) -> T:
        """Over the last dimension, without a weight."""

    def rope(self, x: T, rope: Rope, shift: int = 0) -> T:
        """Rotates [tokens, heads, head_dim] by each token's position plus `shift`."""

    def attention(
        self, q: T, k: T, v: T | None, spec: AttentionSpec, indexer: Indexer[T] | None = None
    ) -> T:
        """Caches k and v. All are [tokens, heads, head_dim], as is the result.

        Latent attention has no v.
        """

    def causal_conv(self, x: T, taps: T, state: CacheKey, dilation: int = 1) -> T:
        """Filters each channel of [tokens, channels] by [channels, taps], oldest tap first."""

    def gated_delta(self, q: T, k: T, v: T, g: T, beta: T, state: CacheKey) -> T:
        """For each token and head:  S *= exp(g);  S += outer(beta * (v - S k), k);  S q / sqrt(d).

        q and k are [tokens, key heads, d], and value head h uses key head h % key heads. v and the
        result are [tokens, heads, d]. g and beta are [tokens, heads, 1].
        """

    def moe(
        self, x: T, router_logits: T, experts: ExpertWeights[Weight], routing: Routing
    ) -> Callable[[], T]:
        """Starts the routed experts, and returns what gives the weighted sum of their outputs.

        Whatever is computed before that is called may run while missed experts are fetched.
        """

    def mix_streams(self, streams: T, gates: T) -> T:
        """Sum streams * sigmoid(gates) over the streams. Both are [tokens, streams, width]."""

    def add_to_streams(self, streams: T, x: T, gates: T, scale: float) -> T:
        """Add scale * sigmoid(gate) * x to each stream. `gates` is [tokens, streams]."""

    def logit_rows(self, x: T) -> T | None:
        """The tokens whose logits the step asks for, if there are any."""

    def glu(self, gate: T, up: T, activation: Activation) -> T: ...

    def tanh(self, x: T) -> T: ...

    def silu(self, x: T) -> T: ...

    def sigmoid(self, x: T) -> T: ...

    def softplus(self, x: T) -> T: ...

    def signed_sqrt(self, x: T, floor: float) -> T:
        """sign(x) * sqrt(max(|x|, floor))."""

    def sum(self, x: T) -> T:
        """Over the last dimension, which stays."""

    def split(self, x: T, *sizes: int) -> list[T]:
        """The first pieces of these sizes, along the last dimension."""

    def concat(self, *parts: T) -> T:
        """Along the last dimension."""

    def pad(self, x: T, width: int) -> T:
        """With zeros, along the last dimension."""

    def expand(self, x: T, *shape: int) -> T:
        """Repeats the dimensions of size one."""
