"""Models are written in these operations, which each back end implements.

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


@dataclass(frozen=True)
class ClampedSwiglu:
    """This activation is silu(g) u, with g cut off at `limit`, and u at plus or minus that."""

    limit: float


# Of gate g and up u:  silu(g) u;  gelu(g) u, by tanh;  and gpt-oss's  g sigmoid(ALPHA g) (u + 1),
# where g is cut off at LIMIT and u at both -LIMIT and LIMIT.
Activation = Literal["swiglu", "geglu", "swiglu_oai"] | ClampedSwiglu
OAI_ALPHA = 1.702
OAI_LIMIT = 7.0
# How logits become experts' scores. With "given", they are the scores already.
Scoring = Literal["softmax", "sigmoid", "sqrt_softplus", "given"]


class Tensor(Protocol):
    """A tensor holds f32 values on a device. A right operand broadcasts to the left one's shape."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def reshape(self, *shape: int) -> Self: ...

    def __add__(self, other: Self) -> Self: ...

    def __mul__(self, other: Self | float) -> Self: ...


class Weight(Protocol):
    """A weight is a checkpoint's tensor, in whatever format it is stored."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def scale(self) -> float:
        """Return the factor by which the stored values are multiplied, as in NVFP4 and FP8."""


@dataclass(frozen=True)
class Projection:
    matrix: Weight
    bias: Weight | None = None


@dataclass(frozen=True)
class ExpertWeights(Generic[Part_co]):
    """A layer's routed experts compute with these parts, whose first dimension is the expert.

    The matrices are `gate.weight` and `up.weight`, or `gate_up.weight`, and `down.weight`. Each
    product may be multiplied by a `.scale` and then have a `.bias` added.
    """

    parts: Mapping[str, Part_co]
    activation: Activation
    overflows_f16: bool = False  # in the inputs of `down`, whose blocks ggml scales in f16

    @property
    def down(self) -> Part_co:
        """Return the experts' stacked down-projection matrices."""
        return self.parts["down.weight"]

    def __iter__(self) -> Iterator[Part_co]:
        return iter(self.parts.values())

    def like(self, parts: Iterable[Part]) -> "ExpertWeights[Part]":
        """Return a copy that holds other tensors, such as copies of these on a device.

        `parts` must come in the order in which this object iterates over its own.
        """
        by_role = dict(zip(self.parts, parts, strict=True))
        return ExpertWeights(by_role, self.activation, self.overflows_f16)


@dataclass(frozen=True)
class Lookup:
    """A lookup says which rows of an embedding table a token reads. The host works them out."""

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
    offset: int = 0  # this many of a head's first values do not rotate either
    group: int = 1  # a row stands for a group of this many tokens, and turns as its first one


@dataclass(frozen=True)
class AttentionSpec:
    """Attention is causal and grouped-query. In a window, a bidirectional image sees itself."""

    keys: CacheKey
    values: CacheKey | int  # in latent attention, a value is that many of its key's first numbers
    scale: float
    window: int = 0  # the most tokens that a query reads, itself included; 0 means all
    sinks: Weight | None = None  # a score for each head, which joins its softmax and has no value


@dataclass(frozen=True)
class Routing:
    """A router scores all experts, and weights the best `top_k` by their scores.

    With groups, only the experts of the best `top_groups` can be chosen. A group is as good as its
    two best experts together.
    """

    top_k: int
    scoring: Scoring = "softmax"
    selection_bias: Weight | None = None  # added to the scores for choosing only
    renormalise: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class Pooling:
    """A group's row is its tokens' values, weighted in each channel by a softmax of their gates.

    Where groups overlap, a token has twice the channels. Its first half counts toward the next
    group, and its second half toward its own.
    """

    state: CacheKey
    group: int  # tokens
    bias: Weight | None = None  # [group, channels], added to the gates
    overlaps: bool = False


@dataclass(frozen=True)
class GroupCache:
    """A group cache has a row for each whole group of tokens."""

    key: CacheKey
    group: int


@dataclass(frozen=True)
class Picking:
    """An indexer picks each query's best `count` rows, scored as in `Indexer`.

    It may also name the best `candidate_blocks` blocks of rows, to which later indexers keep. A
    block is as good as its best row, and the newest block is always among them.
    """

    layer: int  # of the indexer, whose keys may be an earlier layer's
    keys: GroupCache
    count: int
    block: int = 0  # rows
    candidate_blocks: int = 0


@dataclass(frozen=True)
class StreamMixing:
    """Scales and biases turn a hyper-connection's logits into weights: see `stream_weights`."""

    scales: Weight  # one each for the logits of pre, post and comb
    biases: Weight
    eps: float
    sinkhorn_iterations: int


T = TypeVar("T", bound=Tensor)


@dataclass(frozen=True)
class Indexer(Generic[T]):
    """An indexer limits a query to its best whole groups of tokens, and its own unfinished one.

    A group's score is the sum, over the indexer's heads, of weight x relu(query . key).
    """

    queries: T  # [tokens, heads, width]
    keys: T  # [tokens, width]; a group keeps that of its last token
    cache: CacheKey
    group: int  # tokens
    budget: int  # tokens, of the whole groups
    weights: T | None = None  # [tokens, heads]; else all are 1
    is_pooled: bool = False  # then `keys` has the rows of `pool_groups`


class Ops(Protocol[T]):
    # Blocks leave these for later ones, a row for each token. The hand-off carries them too.
    carried: dict[str, T]

    def fused(self, chain: Chain) -> Chain:
        """Return `chain`, a function of several operations, or a kernel that does the same."""

    def embedding(self, table: Weight, lookup: Lookup) -> T:
        """Look up the step's tokens in a table in host memory, and return [tokens, rows x width].

        `lookup` says which rows a token reads. By default that is one, the row of its id.
        """

    def tally(self, table: Weight, size: int) -> T:
        """Return [tokens, size]: how often each id below `size` occurs in each token's row.

        `table` stays in host memory, and has a row of ids, such as experts', for each token id.
        """

    def values(self, weight: Weight, *shape: int) -> T:
        """Return a small weight, such as a norm's or a bias, as a tensor, in `shape` if given."""

    def constant(self, value: float, *shape: int) -> T:
        """Return a tensor of this shape, filled with `value`."""

    def of_positions(self, function: Callable[[NDArray[np.int32]], NDArray[np.float32]]) -> T:
        """Return a function of each token's position, as [tokens]. The host works it out.

        Functions that are equal share one result.
        """

    def linear(self, x: T, weight: Weight, overflows_f16: bool = False) -> T:
        """Multiply `x` by the transpose of `weight`, which is [outputs, inputs].

        `overflows_f16` says that the sums may exceed f16's range, and need a wider accumulator.
        """

    def project(self, x: T, projections: Sequence[Projection]) -> list[T]:
        """Multiply [tokens, inputs] by each matrix, and add its bias.

        Matrices of one format may run as one product, if their block declares them in this order.
        """

    def linear_by_head(self, x: T, weight: Weight) -> T:
        """Multiply each head by its own matrix, and return [tokens, heads, outputs].

        `x` is [tokens, heads, inputs], and `weight` is [heads, outputs, inputs].
        """

    def rms_norm(self, x: T, eps: float) -> T:
        """Divide the last dimension by its root mean square. No weight is applied."""

    def layer_norm(self, x: T, eps: float) -> T:
        """Give the last dimension a mean of 0 and a variance of 1."""

    def rope(self, x: T, rope: Rope, shift: int = 0) -> T:
        """Rotate [tokens, heads, head_dim] by each token's position plus `shift`."""

    def attention(
        self, q: T, k: T, v: T | None, spec: AttentionSpec, indexer: Indexer[T] | None = None
    ) -> T:
        """Cache k and v, and attend to the cache. Latent attention has no v.

        All three are [tokens, heads, head_dim], as is the result. With an `indexer` the attention
        is sparse: a query reads only the groups of tokens that score best for it.
        """

    def pool_groups(self, values: T, gates: T, pooling: Pooling) -> T:
        """Compress each group of consecutive tokens into a KV row: a weighted sum of `values`.

        The weights are a softmax of the logits `gates`, and both are [tokens, channels]. A
        conversation's n tokens in this step give ceil(n / group) rows, starting with its unfinished
        group. The row of a group that is still unfinished is wrong, and no query sees it.
        """

    def store_groups(self, rows: T, cache: GroupCache) -> None:
        """Write `rows` to `cache`. Each is one group of tokens, in the order of `pool_groups`."""

    def pick_groups(
        self, queries: T, weights: T, picking: Picking, candidates: T | None = None
    ) -> tuple[T, T | None]:
        """Return the indices of each query's best cached rows, and of its best blocks of rows.

        A row stands for a group of tokens, and scores the sum over heads of weight x relu(query .
        key). The blocks are None unless `picking` asks for them. Given an earlier call's blocks as
        `candidates`, a query selects only within those. A query that sees too few rows or blocks
        gets all of them, padded with the indices of ones that it cannot see.
        """

    def compressed_attention(
        self, q: T, kv: T, spec: AttentionSpec, compressed: GroupCache, picks: T | None
    ) -> T:
        """Attend to a sliding window of tokens, and to the `compressed` rows of whole groups.

        `picks` has the indices of the rows that each query reads, or is None for all of them. `kv`
        is the one key head, which is also the value.
        """

    def causal_conv(self, x: T, taps: T, state: CacheKey, dilation: int = 1) -> T:
        """Filter each channel of [tokens, channels] by [channels, taps], oldest tap first.

        `state` names the cache that keeps each conversation's last inputs between steps.
        """

    def gated_delta(self, q: T, k: T, v: T, g: T, beta: T, state: CacheKey) -> T:
        """Run the gated delta rule on each head's state S, token by token.

        A token does S *= exp(g), then S += outer(beta * (v - S k), k), and yields S q / sqrt(d).

        q and k are [tokens, key heads, d], and value head h uses key head h % key heads. v and the
        result are [tokens, heads, d]. g and beta are [tokens, heads, 1]. For a decay in each of a
        key's channels, g is [tokens, heads, d].
        """

    def moe(
        self, x: T, router_logits: T, experts: ExpertWeights[Weight], routing: Routing
    ) -> Callable[[], T]:
        """Start the routed experts, and return a function that gives their weighted sum.

        Whatever is computed before that is called may run while missed experts are fetched.
        """

    def mix_streams(self, streams: T, gates: T) -> T:
        """Sum streams * sigmoid(gates) over the streams. Both are [tokens, streams, width]."""

    def add_to_streams(self, streams: T, x: T, gates: T, scale: float) -> T:
        """Add scale * sigmoid(gate) * x to each stream. `gates` is [tokens, streams]."""

    def stream_weights(self, logits: T, mixing: StreamMixing) -> tuple[T, T, T]:
        """Return a hyper-connection's pre, post and comb, from [tokens, (2 + streams) x streams].

        Once the logits are scaled and biased, pre is sigmoid + eps and post is 2 sigmoid. comb is
        [tokens, from stream, to stream], a softmax that Sinkhorn's steps make doubly stochastic.
        """

    def collapse_streams(self, streams: T, weights: T) -> T:
        """Sum [tokens, streams, width] over the streams, weighted by [tokens, streams]."""

    def expand_streams(self, streams: T, x: T, post: T, comb: T) -> T:
        """Return the residual `streams` after a hyper-connection adds a block's output `x`.

        The streams are mixed by `comb`, which is [tokens, from stream, to stream]. Each then gains
        `x` times its weight in `post`, which is [tokens, streams].
        """

    def logit_rows(self, x: T) -> T | None:
        """Return the rows of the tokens whose logits the step asks for, or None if it has none."""

    def glu(self, gate: T, up: T, activation: Activation) -> T:
        """Return the gated linear unit: the activation of `gate`, times `up`. See `Activation`."""
        ...

    def tanh(self, x: T) -> T: ...

    def silu(self, x: T) -> T: ...

    def sigmoid(self, x: T) -> T: ...

    def softplus(self, x: T) -> T: ...

    def sqrt(self, x: T) -> T: ...

    def signed_sqrt(self, x: T, floor: float) -> T:
        """Return sign(x) * sqrt(max(|x|, floor))."""

    def sum(self, x: T) -> T:
        """Sum over the last dimension, and keep it with a size of one."""

    def split(self, x: T, *sizes: int) -> list[T]:
        """Cut the last dimension into parts of these sizes. Whatever follows them is dropped."""

    def concat(self, *parts: T) -> T:
        """Join the parts along the last dimension."""

    def pad(self, x: T, width: int) -> T:
        """Widen the last dimension to `width`, with zeros."""

    def expand(self, x: T, *shape: int) -> T:
        """Repeat the dimensions of size one, to give `shape`."""
