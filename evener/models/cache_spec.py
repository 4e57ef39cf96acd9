"""What a layer remembers of a conversation. The planner prices it, and back ends allocate it."""

from dataclasses import dataclass
from typing import NamedTuple

# A draft layer may run twice the most drafts ahead of the last token that is certain.
MAX_UNDONE_TOKENS = 32


@dataclass(frozen=True)
class TokenCache:
    """Keys, values or latents: a row for each token, in the format of `--kv`.

    Any prefix of it is valid.
    """

    heads: int
    head_dim: int

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


@dataclass(frozen=True)
class WindowCache:
    """The keys or values of the last `tokens` tokens, in the format of `--kv`.

    Older ones are gone, so like a recurrent state it is valid at one position only.
    """

    heads: int
    head_dim: int
    tokens: int

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


@dataclass(frozen=True)
class IndexCache:
    """A sparse attention's indexer keys: an f32 row for each whole group of tokens."""

    width: int
    group: int


@dataclass(frozen=True)
class CompressedCache(IndexCache):
    """Each whole group of tokens is compressed into one row, in f16 unless `--kv` is f32."""


@dataclass(frozen=True)
class PoolState:
    """The values and gates of the last `tokens` tokens wait here to be pooled into their group.

    It is a ring in f32, valid at one position only, and has room for drafts to be undone.
    """

    tokens: int
    width: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tokens + MAX_UNDONE_TOKENS, self.width


@dataclass(frozen=True)
class ConvState:
    """The last inputs of a causal convolution, in f32. It is valid at one position only."""

    tokens: int
    width: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tokens, self.width

    @property
    def update_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of what one token feeds the state, which is kept aside while the token is a draft."""
        return ((self.width,),)


@dataclass(frozen=True)
class DeltaState:
    """A gated delta net's matrix for each head, as [value, key] in f32, at one position."""

    key_heads: int
    heads: int
    head_dim: int
    decays: int = 1  # in a head: one, or one for each of a key's channels

    @property
    def shape(self) -> tuple[int, ...]:
        return self.heads, self.head_dim, self.head_dim

    @property
    def update_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of one token's k, v, g and beta."""
        keys = self.key_heads, self.head_dim
        return keys, (self.heads, self.head_dim), (self.heads, self.decays), (self.heads, 1)


RecurrentState = ConvState | DeltaState
CacheSpec = TokenCache | WindowCache | IndexCache | PoolState | RecurrentState


class CacheKey(NamedTuple):
    layer: int
    name: str


def rows_for(spec: TokenCache | IndexCache, tokens: int) -> int:
    """How many of the cache's rows are valid after this many tokens."""
    return tokens // spec.group if isinstance(spec, IndexCache) else tokens
