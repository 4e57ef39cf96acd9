"""Fused kernels replace the models' chains of small operations, where their sizes allow.

Each private method has a chain's signature, and calls the chain for sizes that its kernels lack.
"""

from collections.abc import Callable, Mapping
from typing import cast

import triton

from evener.ggml import Type
from evener.models.cache_spec import CacheKey
from evener.models.families.qwen4_exp import MAX_INJECTION, MixWeights, hyper_connection
from evener.models.layers.delta_net import DeltaHeads, DeltaInputs, delta_heads, silu_conv
from evener.models.layers.mlp import add_shared_expert
from evener.models.ops import Chain, Ops, Weight
from worker_svc.backends.batch import Batch
from worker_svc.backends.ggml import moe
from worker_svc.backends.ggml.caches import GgmlCache
from worker_svc.backends.ggml.graph import Graph, Node
from worker_svc.backends.ggml.kernels import (
    block_output,
    convolution,
    delta_rule,
    matrices,
    stream_mix,
    stream_mix_tiled,
)
from worker_svc.backends.ggml.kernels.block_output import Injection, MoeTerms
from worker_svc.backends.ggml.kernels.stream_mix import MixTensors
from worker_svc.backends.ggml.tensor import PlacedTensor

Mix = Callable[[Node, MixTensors], tuple[Node, Node]]


class FusedChains:
    def __init__(
        self,
        graph: Graph,
        batch: Batch,
        weights: Mapping[str, PlacedTensor],
        caches: Mapping[CacheKey, GgmlCache],
    ) -> None:
        """Prepare to record Triton kernels in the graph, in place of chains of small ops."""
        self._graph = graph
        self._batch = batch
        self._weights = weights
        self._caches = caches
        self._moe_terms: dict[Node, MoeTerms] = {}  # by their sum

    def replace(self, chain: Chain) -> Chain:
        """Return the fused form of `chain`, a function of several operations, or else `chain`."""
        fused: dict[object, object] = {
            hyper_connection: self._hyper_connection,
            add_shared_expert: self._add_shared_expert,
            silu_conv: self._silu_conv,
            delta_heads: self._delta_heads,
        }
        return cast(Chain, fused.get(chain, chain))

    def convolve(
        self, x: Node, taps: Node, state: CacheKey, dilation: int = 1, has_silu: bool = False
    ) -> Node | None:
        """Run a causal convolution over [tokens, channels] in one kernel, with SiLU if `has_silu`.

        `state` names the cache of earlier inputs. Return None if that is too long for the kernel.
        """
        cache = self._caches[state]
        if cache.tensors[0].shape[0] > convolution.MAX_STATE_TOKENS:
            return None
        parts = [
            convolution.convolve_span(x, taps, dilation, cache, span, has_silu)
            for span in self._batch.spans
        ]
        return self._graph.concat(parts)

    def _silu_conv(self, ops: Ops[Node], x: Node, taps: Node, state: CacheKey) -> Node:
        """Run a causal convolution and SiLU in one kernel, or if need be as plain operations."""
        return self.convolve(x, taps, state, has_silu=True) or silu_conv(ops, x, taps, state)

    def _delta_heads(
        self, ops: Ops[Node], inputs: DeltaInputs[Node], heads: DeltaHeads, state: CacheKey
    ) -> Node:
        """Run a gated delta net's heads, with their norm and gate, in one kernel for each sequence.

        A prefill, and heads of a size that the kernel does not take, use the plain operations.
        """
        fits = heads.key_dim == heads.value_dim == heads.padded_dim <= delta_rule.MAX_HEAD_DIM
        if not (fits and self._batch.is_decode):
            return delta_heads(ops, inputs, heads, state)
        cache = self._caches[state]
        parts = [delta_rule.advance_span(inputs, heads, cache, span) for span in self._batch.spans]
        return self._graph.concat(parts)

    def _add_shared_expert(
        self, ops: Ops[Node], routed: Callable[[], Node], shared: Node, logit: Node
    ) -> Node:
        """Return the `routed` experts' weighted sum plus sigmoid(logit) x `shared`, in one kernel.

        The terms are remembered, so that a hyper-connection can sum them in its own kernel instead.
        """
        assert isinstance(routed, moe.Routed)
        terms = MoeTerms(routed.outputs().contiguous(), routed.topk_weights, shared, logit)
        total = block_output.sum_moe(terms)
        self._moe_terms[total] = terms
        return total

    def _hyper_connection(
        self,
        ops: Ops[Node],
        streams: Node,
        weights: MixWeights[Node],
        inject: Weight,
        block: Callable[[Node], Node],
    ) -> Node:
        """Run `block` on a gated mix of the residual streams, and add its output to each of them.

        `inject` is the matrix that gives the logits of each stream's gate on that output. Sizes and
        formats that the kernels do not take use the plain operations.
        """
        stored = weights.down, inject, weights.up
        down, injecting, up = (self._weights[matrix.name] for matrix in stored)
        tensors = MixTensors(weights.norm, down, injecting, up, weights.norm_eps)
        mix = _choose_mix(streams.shape, tensors)
        if not mix or any(matrix.scale != 1 for matrix in stored):
            return hyper_connection(ops, streams, weights, inject, block)
        streams = streams.contiguous()
        mixed, partials = mix(streams, tensors)
        output = block(mixed)
        # A MoE's own sum is then left with no reader, and so is never computed.
        terms = self._moe_terms.pop(output, None) or output.contiguous()
        injection = Injection(streams, partials, down.shape[0], MAX_INJECTION)
        return block_output.inject(terms, injection)


def _choose_mix(shape: tuple[int, ...], tensors: MixTensors) -> Mix | None:
    """Return the function whose kernels mix residual streams of [tokens, streams, hidden].

    One suits a few tokens, and one a prefill. None means that neither takes these sizes and
    formats.
    """
    tokens, count, hidden = shape
    rank = tensors.down.shape[0]
    formats = [matrix.layout.type for matrix in (tensors.down, tensors.up, tensors.inject)]
    fits = (
        set(formats) <= set(matrices.FORMATS)
        and count == triton.next_power_of_2(count) <= stream_mix.MAX_STREAMS
        and hidden % stream_mix_tiled.HIDDEN_MULTIPLE == 0
        and hidden <= stream_mix.MAX_HIDDEN
        and rank % stream_mix_tiled.RANK_MULTIPLE == 0
        and rank <= stream_mix.MAX_RANK
    )
    if fits and tokens <= stream_mix.MAX_TOKENS:
        return stream_mix.mix
    asks_for_f32 = Type.F32 in formats[:2]
    if fits and tokens >= stream_mix_tiled.MIN_TOKENS and not asks_for_f32:
        return stream_mix_tiled.mix
    return None
