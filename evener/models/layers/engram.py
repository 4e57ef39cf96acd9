"""Engram looks up table rows by hashes of the last few tokens, and gates them into each stream."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from evener.models.base import Block, Scope, TensorSpec
from evener.models.config import Config, Count, Keys, Sizes
from evener.models.ops import Lookup, Ops, T, TokenIds
from evener.models.roles import NGRAM_TABLE, TensorTable


class EngramSettings(Config):
    """The layers share one table. Each list of constants has all of theirs, layer after layer."""

    engram_layers: Annotated[Sizes, Keys("ple.layers")] = ()
    engram_size: Annotated[Count, Keys("ple.ngram_size")] = 0  # tokens of the longest n-gram
    engram_heads: Annotated[Count, Keys("ple.heads_per_ngram")] = 0
    engram_width: Annotated[Count, Keys("embedding_length_per_layer_input")] = 0  # of a table row
    engram_rows: Count = 0
    engram_multipliers: Annotated[Sizes, Keys("ple.layer_multipliers")] = ()
    engram_offsets: Annotated[Sizes, Keys("ple.head_offsets")] = ()  # each head's first row
    engram_moduli: Annotated[Sizes, Keys("ple.head_vocab_sizes")] = ()
    # Tokens that differ only in case, accents or spaces hash alike, as the id that this gives them.
    engram_token_map: Annotated[Sizes, Keys("engram.token_map")] = ()
    engram_pad_token: Annotated[Count, Keys("engram.pad_token_id")] = 0  # lies before the start

    @property
    def engram_lookups(self) -> int:
        """Return how many rows of the table a token reads in one layer."""
        return (self.engram_size - 1) * self.engram_heads

    def contradictions(self) -> Iterator[str]:
        yield from super().contradictions()
        if not (layers := self.engram_layers):
            return
        if list(layers) != sorted(set(layers)) or layers[-1] >= self.layers:
            yield f"its Engram layers {list(layers)} are not some of its {self.layers}, in order"
        heads = len(layers) * self.engram_lookups
        counts = len(self.engram_multipliers), len(self.engram_offsets), len(self.engram_moduli)
        if heads < 1 or counts != (len(layers) * self.engram_size, heads, heads):
            yield "it does not state the constants of all its Engram hashes"
        ends = map(sum, zip(self.engram_offsets, self.engram_moduli, strict=False))
        if 0 in self.engram_moduli or max(ends, default=0) > self.engram_rows:
            yield f"its Engram heads do not fit their table of {self.engram_rows} rows"
        if not self.engram_pad_token < self.vocabulary <= len(self.engram_token_map):
            yield f"its Engram token map does not fit its {self.vocabulary} tokens"

    @classmethod
    def from_tensors(cls, table: TensorTable) -> dict[str, Any]:
        """Add the config field `engram_rows`: the length of the GGUF's n-gram table, or 0."""
        stored = table.tensors.get(NGRAM_TABLE)
        return super().from_tensors(table) | {"engram_rows": stored.shape[0] if stored else 0}

    def to_gguf(self) -> dict[str, Any]:
        """Return the GGUF metadata. Two arrays go as lists, which are written as int32."""
        metadata = super().to_gguf()
        if self.engram_layers:
            metadata[f"{self.architecture}.ple.layers"] = list(self.engram_layers)
            metadata[f"{self.architecture}.engram.token_map"] = list(self.engram_token_map)
        return metadata


def engram_table(config: EngramSettings) -> Iterable[TensorSpec]:
    """Yield the n-gram embedding table that all Engram layers share, if there are any."""
    if config.engram_layers:
        yield TensorSpec("per_layer_token_embd", (config.engram_rows, config.engram_width), "")


class Engram(Block):
    def __init__(self, config: EngramSettings, layer: int) -> None:
        self._config = config
        self._number = config.engram_layers.index(layer)  # among the Engram layers

    def tensors(self) -> Iterable[TensorSpec]:
        """Yield the projection from n-gram embeddings to keys and a value, and the keys' weights.

        Engram is read from GGUF only, so these have no names in a transformers checkpoint.
        """
        config = self._config
        looked_up = config.engram_lookups * config.engram_width
        yield TensorSpec("engram_kv", ((config.streams + 1) * config.hidden, looked_up), "")
        yield TensorSpec("engram_gate", (config.streams, config.hidden), "")

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        """Add a projection of each token's n-gram embeddings to the residual streams `x`.

        Each stream takes it through a sigmoid gate, by how well the stream matches its own key.
        """
        config = self._config
        tokens, streams, hidden = x.shape
        lookup = Lookup(config.engram_size - 1, config.engram_lookups, self._hash)
        rows = ops.embedding(w.tensors[NGRAM_TABLE], lookup)
        keys, value = ops.split(ops.linear(rows, w["engram_kv"]), streams * hidden, hidden)
        keys = ops.rms_norm(keys.reshape(*x.shape), config.norm_eps) * ops.values(w["engram_gate"])
        match = ops.sum(ops.rms_norm(x, config.norm_eps) * keys) * hidden**-0.5
        gates = ops.signed_sqrt(match, 1e-6).reshape(tokens, streams)
        return ops.add_to_streams(x, value, gates, scale=1.0)

    @cached_property
    def _token_map(self) -> TokenIds:
        """Return the table that maps each token id to the id that Engram's n-gram hashes use."""
        return np.array(self._config.engram_token_map, np.int64)

    def _hash(self, recent: TokenIds) -> TokenIds:
        """Return the table rows, [tokens, heads], that each token's n-grams hash to.

        `recent` has each token's id and those before it, newest first, with -1 before the start.
        Each length of n-gram, from 2 up, has its own heads.
        """
        config = self._config

        def own(constants: tuple[int, ...]) -> Any:
            by_layer = np.array(constants, np.uint64).reshape(len(config.engram_layers), -1)
            return by_layer[self._number]

        ids = self._token_map[np.where(recent < 0, config.engram_pad_token, recent)]
        terms = ids.astype(np.uint64) * own(config.engram_multipliers)
        hashes = np.bitwise_xor.accumulate(terms, axis=1)[:, 1:].repeat(config.engram_heads, 1)
        return np.asarray(hashes % own(config.engram_moduli) + own(config.engram_offsets), np.int64)
