"""A cache spec says what a layer remembers. The planner prices it, and back ends allocate it."""

from dataclasses import dataclass
from typing import NamedTuple

# A draft layer may run twice the most drafts ahead of the last token that is certain.
MAX_UNDONE_TOKENS = 32


@dataclass(frozen=True)
class TokenCache:
    """A token cache has a row of keys, values or latents for each token, in `--kv`'s format.

    Any prefix of it is valid.
    """

    heads: int
    head_dim: int

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


@dataclass(frozen=True)
class WindowCache:
    """A window cache has the keys or values of the last `tokens` tokens, in `--kv`'s format.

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
    """A sparse attention's indexer keeps one key, in f32, for each whole group of tokens."""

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
        """Return the state's shape, which has extra rows so that rejected drafts can be undone."""
        return self.tokens + MAX_UNDONE_TOKENS, self.width


@dataclass(frozen=True)
class ConvState:
    """A causal convolution keeps its last inputs, in f32. They are valid at one position only."""

    tokens: int
    width: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tokens, self.width

    @property
    def update_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Return the shape of one token's input, which is kept aside while it is a draft."""
        return ((self.width,),)


@dataclass(frozen=True)
class DeltaState:
    """A gated delta net keeps a [value, key] matrix in f32 for each head, at one position."""

    key_heads: int
    heads: int
    head_dim: int
    decays: int = 1  # in a head: one, or one for each of a key's channels

    @property
    def shape(self) -> tuple[int, ...]:
        return self.heads, self.head_dim, self.head_dim

    @property
    def update_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Return the shapes of one token's k, v, g and beta."""
        keys = self.key_heads, self.head_dim
        return keys, (self.heads, self.head_dim), (self.heads, self.decays), (self.heads, 1)


RecurrentState = ConvState | DeltaState
CacheSpec = TokenCache | WindowCache | IndexCache | PoolState | RecurrentState


class CacheKey(NamedTuple):
    layer: int
    name: str


def rows_for(spec: TokenCache | IndexCache, tokens: int) -> int:
    """Return how many of the cache's rows are valid after this many tokens."""
    return tokens // spec.group if isinstance(spec, IndexCache) else tokens
