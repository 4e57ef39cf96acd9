"""A family is made of blocks, which each declare their tensors, caches and forward pass."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from evener.models.cache_spec import CacheKey, CacheSpec
from evener.models.config import Config
from evener.models.ops import Ops, T, Weight
from evener.models.roles import EMBEDDING, HEAD

Values = NDArray[np.float32]
Rearrange = Callable[[Values], Values]
C = TypeVar("C", bound=Config)


def unchanged(values: Values) -> Values:
    return values


def plus_one(values: Values) -> Values:
    """Return the weights of a norm whose checkpoint stores their distance from one."""
    return values + 1


@dataclass(frozen=True)
class TensorSpec:
    """A spec gives a tensor's GGUF name and shape, and its source in a transformers checkpoint.

    Where llama.cpp's converter reorders or rescales a tensor, so does `rearrange`.
    """

    name: str
    shape: tuple[int, ...]
    source: str  # with {} in it, numbered tensors that follow one another
    rearrange: Rearrange = unchanged
    otherwise: "TensorSpec | None" = None  # for a checkpoint without `source`
    beside: tuple[str, ...] = ()  # matrices whose columns follow those of `source`
    folded_scale: float = 1.0  # multiplies a vector once, as a stage loads it, and not in the file

    def placed(self, prefix: str, source_prefix: str) -> "TensorSpec":
        """Return a copy with full names, such as `blk.3.attn_q.weight` for `attn_q`.

        `prefix` goes before the GGUF name, and `source_prefix` before the transformers names.
        """
        return dataclasses.replace(
            self,
            name=_full_name(prefix, self.name),
            source=source_prefix + self.source,
            beside=tuple(source_prefix + source for source in self.beside),
            otherwise=self.otherwise and self.otherwise.placed(prefix, source_prefix),
        )


def _full_name(prefix: str, name: str) -> str:
    """Return a tensor's full GGUF name, which ends in `.weight` for all but a few kinds."""
    needs_no_suffix = name == "ssm_a" or name.endswith((".bias", ".scale"))
    return prefix + name + ("" if needs_no_suffix else ".weight")


@dataclass(frozen=True)
class Scope:
    """A scope finds one layer's weights and caches by their short names, such as `attn_q`.

    With no layer, it finds the weights that lie outside all layers.
    """

    tensors: Mapping[str, Weight]
    layer: int | None = None

    def __getitem__(self, name: str) -> Weight:
        """Return a weight by its GGUF name, given without this layer's `blk.N.` prefix."""
        return self.tensors[_full_name("" if self.layer is None else f"blk.{self.layer}.", name)]

    def cache(self, name: str) -> CacheKey:
        """Return the key by which `Ops` finds this layer's cache of that name, such as `k`."""
        assert self.layer is not None
        return CacheKey(self.layer, name)


class Block(ABC):
    """A block is a part of a layer. It declares its tensors and caches, and computes with them."""

    @abstractmethod
    def tensors(self) -> Iterable[TensorSpec]:
        """Return the block's tensors, named without their layer's prefix."""

    def caches(self) -> Mapping[str, CacheSpec]:
        """Return the KV caches and recurrent states that the block keeps between steps, by name."""
        return {}

    @abstractmethod
    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        """Run the block on the activations `x`. `w` finds the layer's weights and caches."""


class Layer:
    """A layer is a chain of blocks, each of which takes the residual stream and returns it.

    The last is the feed-forward block, which keeps nothing and treats each token alone.
    """

    def __init__(self, *blocks: Block) -> None:
        self.blocks = blocks

    def tensors(self) -> Iterator[TensorSpec]:
        return (spec for block in self.blocks for spec in block.tensors())

    def caches(self) -> dict[str, CacheSpec]:
        return {name: spec for block in self.blocks for name, spec in block.caches().items()}


@dataclass(frozen=True)
class DraftLayer:
    """A draft layer predicts the token after next (MTP). GGUF numbers it after the others."""

    join: Block  # combines the model's last state with the next token's embedding
    layer: Layer
    final_norm: Block
    reads_normed: bool  # whether a state is taken after a final norm, or before it
    source: str  # what its names start with in a transformers checkpoint
    layer_source: str  # and what those of `layer` start with

    def tensors(self, index: int) -> Iterator[TensorSpec]:
        """Yield the draft layer's tensors under their full names, as GGUF's layer `index`."""
        for spec in (*self.join.tensors(), *self.final_norm.tensors()):
            yield spec.placed(f"blk.{index}.", self.source)
        for spec in self.layer.tensors():
            yield spec.placed(f"blk.{index}.", self.layer_source)


class StoredFacts(Protocol):
    """A few of a model's settings are in its safetensors and not in its config."""

    def integers(self, source: str) -> tuple[int, ...]:
        """Return the values of the integer tensor with this name."""

    def rows(self, source: str) -> int:
        """Return how many rows the table with this name has, over all its shards."""


@dataclass(frozen=True)
class Family(Generic[C]):
    """A family says how to read one architecture's settings, and how to build its layers."""

    model_type: str  # in a transformers config
    architecture: str  # in GGUF metadata
    layer: Callable[[C, int], Layer]
    final_norm: Callable[[C], Block]
    config: type[C]  # it inherits the settings of the family's parts
    is_moe: bool | None = True  # None if it has models of both kinds
    aliases: tuple[str, ...] = ()  # other model types with the same tensors and mathematics
    # Embedding tables beside the tokens' own. Like that one, they stay on the host.
    tables: Callable[[C], Iterable[TensorSpec]] = lambda config: ()
    required: Mapping[str, Any] = field(default_factory=dict)  # the only values that it can run
    # Settings of either kind of checkpoint that it implements, and other families refuse.
    honours: tuple[str, ...] = ()
    # The values of fields that a checkpoint does not state.
    defaults: Callable[[C], Mapping[str, Any]] = lambda config: {}
    # Config fields worked out from a transformers config, and from the weights if they are here.
    derive: Callable[[Mapping[str, Any], StoredFacts | None], dict[str, Any]] = lambda *_: {}
    draft: Callable[[C], DraftLayer] | None = None

    def tensors(self, config: C, tied_head: bool) -> Iterator[TensorSpec]:
        """Yield every tensor of the model, without those of its draft layer.

        With `tied_head`, the output head is the embedding table, and has no tensor of its own.
        """
        table = (config.vocabulary, config.hidden)
        yield TensorSpec(EMBEDDING, table, "model.embed_tokens")
        for index in range(config.layers):
            for spec in self.layer(config, index).tensors():
                yield spec.placed(f"blk.{index}.", f"model.layers.{index}.")
        for spec in (*self.final_norm(config).tensors(), *self.tables(config)):
            yield spec.placed("", "model.")
        if not tied_head:
            yield TensorSpec(HEAD, table, "lm_head")
