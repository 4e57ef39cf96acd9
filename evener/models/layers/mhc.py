"""Manifold-constrained hyper-connections (mHC) take the place of a residual connection.

The residual is [tokens, streams, hidden]. For each token, a block reads a weighted sum of the
streams (pre), and is added to each by a weight (post). The streams are also mixed (comb).
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from evener.models.base import Block, Scope, TensorSpec
from evener.models.cache_spec import CacheSpec
from evener.models.config import Config, Keys, Size
from evener.models.ops import Ops, StreamMixing, T

STREAMS = 4  # ggml's kernel for Sinkhorn's steps takes no other number
CARRIED_PRE = "pre"


class MhcSettings(Config):
    """A family's config must list this base first, or pydantic ignores its keys for `streams`."""

    streams: Annotated[Size, Keys("hyper_connection.count", "hc_mult")] = STREAMS
    sinkhorn_iterations: Annotated[
        Size, Field(le=1024), Keys("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters")
    ] = 20
    stream_eps: Annotated[PositiveFloat, Keys("hyper_connection.epsilon", "hc_eps")] = 1e-6

    def contradictions(self) -> Iterator[str]:
        yield from super().contradictions()
        if self.streams != STREAMS:
            yield f"it has {self.streams} residual streams, and Evener mixes only {STREAMS}"


@dataclass(frozen=True)
class Mhc(Block):
    """A hyper-connection wraps a block: it mixes the block's input, and adds its output back.

    In a single-pass one, the previous hyper-connection's pre mixes the input.
    """

    config: MhcSettings
    name: Literal["attn", "ffn"]
    norm: Block
    block: Block
    is_single_pass: bool = False

    def tensors(self) -> Iterable[TensorSpec]:
        name = f"hc_{self.name}"
        streams = self.config.streams
        logits = (2 + streams) * streams  # of pre, post and comb, which each have one scale
        yield from projection_tensors(self.config, name, name, logits, scales=3)
        yield from self.norm.tensors()
        yield from self.block.tensors()

    def caches(self) -> Mapping[str, CacheSpec]:
        return self.block.caches()

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        """Run the block on a weighted sum of the residual streams `x`, and add its output back.

        `pre` weights that sum, `post` weights the output for each stream, and `comb` mixes the
        streams. If single-pass, this block uses the previous block's `pre`, and passes on its own.
        """
        config = self.config
        name = f"hc_{self.name}"
        mixing = StreamMixing(
            w[f"{name}_scale"], w[f"{name}_base"], config.stream_eps, config.sinkhorn_iterations
        )
        pre, post, comb = ops.stream_weights(stream_logits(config, ops, w, x, name), mixing)
        if self.is_single_pass:
            collapsed = collapse_by_carried_pre(ops, x)
            ops.carried[CARRIED_PRE] = pre
        else:
            collapsed = ops.collapse_streams(x, pre)
        output = self.block(ops, w, self.norm(ops, w, collapsed))
        return ops.expand_streams(x, output, post, comb)


def projection_tensors(
    config: Config, name: str, source: str, logits: int, scales: int
) -> list[TensorSpec]:
    """Return a hyper-connection's matrix (`fn`), biases (`base`) and scales.

    `name` and `source` start their names in GGUF and in transformers. The matrix turns all the
    residual streams into `logits` outputs, and there are `scales` scales.
    """
    shapes = {"fn": (logits, config.streams * config.hidden), "base": (logits,), "scale": (scales,)}
    return [
        TensorSpec(f"{name}_{part}", shape, f"{source}_{part}") for part, shape in shapes.items()
    ]


def stream_logits(config: Config, ops: Ops[T], w: Scope, x: T, name: str) -> T:
    """Norm the residual streams `x`, and project them to the hyper-connection `name`'s logits."""
    normed = ops.rms_norm(x.reshape(x.shape[0], -1), config.norm_eps)
    return ops.linear(normed, w[f"{name}_fn"])


def collapse_by_carried_pre(ops: Ops[T], x: T) -> T:
    """Sum the residual streams `x` by the input weights that the last hyper-connection passed on.

    The model's first block has none before it, and reads the first stream.
    """
    if CARRIED_PRE in ops.carried:
        return ops.collapse_streams(x, ops.carried[CARRIED_PRE])
    tokens, _, hidden = x.shape
    return ops.split(x.reshape(tokens, -1), hidden)[0]
