"""These blocks are the RMS norm, and the pre-norm residual connection around another block."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from evener.models.base import Block, Layer, Rearrange, Scope, TensorSpec, unchanged
from evener.models.cache_spec import CacheSpec
from evener.models.config import Config
from evener.models.ops import Ops, T


@dataclass(frozen=True)
class RmsNorm(Block):
    """This block norms the last dimension, and multiplies it by a weight."""

    config: Config
    name: str
    source: str
    width: int
    rearrange: Rearrange = unchanged
    groups: int = 1  # of `width` values each, with their own weights
    scale: float = 1.0  # of the result

    def tensors(self) -> Iterable[TensorSpec]:
        shape = (self.groups * self.width,)
        yield TensorSpec(self.name, shape, self.source, self.rearrange, folded_scale=self.scale)

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        weight = ops.values(w[self.name], self.groups, self.width)
        return ops.rms_norm(x, self.config.norm_eps) * weight


@dataclass(frozen=True)
class Residual(Block):
    norm: RmsNorm
    block: Block
    scale: float

    def tensors(self) -> Iterable[TensorSpec]:
        return *self.norm.tensors(), *self.block.tensors()

    def caches(self) -> Mapping[str, CacheSpec]:
        return self.block.caches()

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        return self.block(ops, w, self.norm(ops, w, x)) * self.scale + x


def pre_norm_layer(
    config: Config,
    mixer: Block,
    feed_forward: Block,
    second_norm: str = "ffn_norm",
    rearrange: Rearrange = unchanged,
) -> Layer:
    """Return the usual layer: a mixer and a feed-forward block, each normed and added back.

    The `mixer` is attention or a recurrent block. `second_norm` is the GGUF name of the
    feed-forward block's norm. `rearrange` converts both norms' weights from how transformers stores
    them.
    """

    def residual(block: Block, name: str, source: str) -> Residual:
        norm = RmsNorm(config, name, source, config.hidden, rearrange)
        return Residual(norm, block, config.residual_scale)

    return Layer(
        residual(mixer, "attn_norm", "input_layernorm"),
        residual(feed_forward, second_norm, "post_attention_layernorm"),
    )


def final_norm(config: Config, rearrange: Rearrange = unchanged) -> RmsNorm:
    """Return the norm before the head. `rearrange` converts its weights from transformers' form."""
    return RmsNorm(config, "output_norm", "norm", config.hidden, rearrange)
