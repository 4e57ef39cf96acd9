"""`GgmlOps` implements the models' `Ops` by recording nodes of a ggml graph."""

import ctypes
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evener import ggml
from evener.checkpoint.formats import NVFP4
from evener.models.cache_spec import CacheKey
from evener.models.ops import (
    Activation,
    AttentionSpec,
    Chain,
    ExpertWeights,
    GroupCache,
    Indexer,
    Lookup,
    Picking,
    Pooling,
    Projection,
    Rope,
    Routing,
    StreamMixing,
    Weight,
)
from evener.planning.fast_paths import FUSED_KERNELS, FUSED_PREFILL
from worker_svc.backends.batch import Batch
from worker_svc.backends.ggml import joins, moe, recurrent
from worker_svc.backends.ggml.attention import (
    AttentionBuilder,
    mrope_positions,
    positions,
    rope_positions,
)
from worker_svc.backends.ggml.cache_access import CacheAccess, group_positions
from worker_svc.backends.ggml.compressed import CompressedAttentionBuilder, PickBuilder
from worker_svc.backends.ggml.cpu_prefill import CpuPrefill
from worker_svc.backends.ggml.graph import Graph, Node
from worker_svc.backends.ggml.pooling import PoolingBuilder
from worker_svc.backends.ggml.stage_caches import StageCaches
from worker_svc.backends.ggml.streams import stream_weights
from worker_svc.backends.ggml.tensor import PlacedTensor, floats, ints
from worker_svc.backends.storage import EmbeddingTables

_ROPE_TYPES = {"gptj": ggml.ROPE_TYPE_NORMAL, "neox": ggml.ROPE_TYPE_NEOX}


class _Scaling(NamedTuple):
    """ggml's rotary operations end in these arguments, whose defaults scale nothing."""

    n_ctx_orig: int = 0
    freq_base: float = 1.0
    freq_scale: float = 1.0
    ext_factor: float = 0.0
    attn_factor: float = 1.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0


@dataclass(frozen=True)
class StageTensors:
    """A stage's graphs read these tensors, and its routed experts."""

    weights: Mapping[str, PlacedTensor]
    tables: EmbeddingTables
    caches: StageCaches
    cpu_prefill: CpuPrefill | None = None


class GgmlOps:
    """These operations record a graph that may run again on any batch with equal spans."""

    def __init__(
        self, graph: Graph, batch: Batch, tensors: StageTensors, experts: moe.Experts
    ) -> None:
        self._graph = graph
        self._op = graph.op
        self._batch = batch
        self._tensors = tensors
        self._experts = experts
        self.carried: dict[str, Node] = {}
        self._cpu_prefill = None if batch.is_decode else tensors.cpu_prefill
        self._fused = None
        if (FUSED_KERNELS if batch.is_decode else FUSED_PREFILL) in graph.device.features:
            from worker_svc.backends.ggml.kernels.chains import FusedChains  # it needs Triton

            self._fused = FusedChains(graph, batch, tensors.weights, tensors.caches)

    def fused(self, chain: Chain) -> Chain:
        """Return a fused kernel for `chain`, a function of several operations, or else `chain`."""
        return self._fused.replace(chain) if self._fused else chain

    def embedding(self, table: Weight, lookup: Lookup) -> Node:
        """Return a graph input that the host fills with each token's rows of an embedding table."""
        layout = floats(self._batch.tokens, lookup.rows_per_token * table.shape[1])
        look_up = self._tensors.tables.look_up
        key = table.name, lookup
        return self._graph.input(key, layout, lambda batch: look_up(table, lookup, batch))

    def tally(self, table: Weight, size: int) -> Node:
        """Return how often each id below `size` is in each token's row of a table of ids.

        The host does the counting, and the result is [tokens, size].
        """
        layout = floats(self._batch.tokens, size)
        tally = self._tensors.tables.tally
        return self._graph.input(table.name, layout, lambda batch: tally(table, size, batch))

    def values(self, weight: Weight, *shape: int) -> Node:
        """Return a small weight as an f32 node, in its own shape unless another is given."""
        tensor = self._tensors.weights[weight.name]
        if shape:  # a reshape's node would stand between operations that cards fuse
            tensor = tensor.alias(tensor.layout._replace(shape=shape))
        return self._graph.lift(tensor).cast(ggml.Type.F32)

    def constant(self, value: float, *shape: int) -> Node:
        return self._graph.constant(np.full(shape, value, np.float32))

    def of_positions(self, function: Callable[[NDArray[np.int32]], NDArray[np.float32]]) -> Node:
        """Return `function` of the tokens' positions, as [tokens]. The host computes it."""
        layout = floats(self._batch.tokens)
        return self._graph.input(function, layout, lambda batch: function(batch.positions))

    def linear(self, x: Node, weight: Weight, overflows_f16: bool = False) -> Node:
        """Multiply by the weight and its scale. `overflows_f16` keeps a card's sums out of f16."""
        matrix = self._tensors.weights[weight.name]
        if self._cpu_prefill:
            return self._cpu_prefill.product(matrix, weight, x) * weight.scale
        product = self._op("mul_mat", matrix, x, rank=len(x.shape))
        if overflows_f16 or matrix.struct.type == NVFP4.id:
            moe.widen_sums(product)
        return product * weight.scale

    def project(self, x: Node, projections: Sequence[Projection]) -> list[Node]:
        """Apply each projection to `x`. In decode, those adjacent in memory run as one product."""
        # A prefill would gain little by fewer launches, and would hold all the results at once.
        if not self._batch.is_decode:
            return [self._project_one(x, each) for each in projections]
        results: dict[Projection, Node] = {}
        for run in joins.runs(projections, self._tensors.weights, x.shape[0]):
            if len(run) == 1:
                parts = [self._project_one(x, run[0])]
            else:
                product = joins.product(x, run, self._tensors.weights)
                parts = self.split(product, *(each.matrix.shape[0] for each in run))
            results.update(zip(run, parts, strict=True))
        return [results[each] for each in projections]

    def _project_one(self, x: Node, projection: Projection) -> Node:
        product = self.linear(x, projection.matrix)
        return product + self.values(projection.bias) if projection.bias else product

    def linear_by_head(self, x: Node, weight: Weight) -> Node:
        """Multiply each head of [tokens, heads, inputs] by its own [outputs, inputs] matrix."""
        return self.linear(x.swap_axes(0, 1), weight).swap_axes(0, 1).contiguous()

    def rms_norm(self, x: Node, eps: float) -> Node:
        return self._op("rms_norm", x, eps)

    def layer_norm(self, x: Node, eps: float) -> Node:
        return self._op("norm", x, eps)

    def rope(self, x: Node, rope: Rope, shift: int = 0) -> Node:
        """Rotate [tokens, heads, head_dim] by each token's position plus `shift`.

        If `rope.group` is above 1, a row stands for that many tokens, and turns as the first does.
        """
        # With a base of 1, the divisors alone set the frequencies, whatever scaling made them.
        divisors = self._graph.constant(np.reciprocal(rope.inv_freq).astype(np.float32))
        pairs = len(rope.inv_freq)
        scaling = _Scaling(attn_factor=rope.mscale)
        # Text has one position a token, and so takes the plain kernel, which cards fuse.
        if rope.mrope_pairs and (shift or self._batch.has_images):
            at = mrope_positions(self._graph, self._batch, shift)
            sections = (ctypes.c_int * 4)(pairs - sum(rope.mrope_pairs), *rope.mrope_pairs, 0)
            mode = ggml.ROPE_TYPE_IMROPE
            return self._op("rope_multi", x, at, divisors, 2 * pairs, sections, mode, *scaling)
        if rope.group > 1:
            at = group_positions(self._graph, self._batch, rope.group)
        elif rope.mrope_pairs:
            at = rope_positions(self._graph, self._batch, shift)
        else:
            at = positions(self._graph, self._batch, shift)
        turned = self._op("rope_ext", x, at, divisors, 2 * pairs, _ROPE_TYPES[rope.style], *scaling)
        if rope.offset:
            ggml.lib.rope_set_offset(turned.pointer, rope.offset)
        return turned

    def attention(
        self,
        q: Node,
        k: Node,
        v: Node | None,
        spec: AttentionSpec,
        indexer: Indexer[Node] | None = None,
    ) -> Node:
        """Cache the new keys and values, and attend. All are [tokens, heads, head_dim].

        Latent attention has no `v`. An `indexer` makes the attention sparse.
        """
        caches = self._tensors.caches
        sinks = self.values(spec.sinks) if spec.sinks else None
        attend = AttentionBuilder(self._graph, self._batch, caches, spec, sinks, self._cpu_prefill)
        return attend(q, k, v, indexer)

    def pool_groups(self, values: Node, gates: Node, pooling: Pooling) -> Node:
        """Pool [tokens, channels] into a row for each group of tokens that may end in this step.

        A row is the group's values, weighted in each channel by a softmax of their gates.
        """
        bias = self.values(pooling.bias) if pooling.bias else None
        pool = PoolingBuilder(self._graph, self._batch, self._tensors.caches)
        return pool(values, gates, pooling, bias)

    def store_groups(self, rows: Node, cache: GroupCache) -> None:
        """Cache one row for each group of tokens that may end in this step."""
        CacheAccess(self._graph, self._batch, self._tensors.caches).store_groups(rows, cache)

    def pick_groups(
        self, queries: Node, weights: Node, picking: Picking, candidates: Node | None = None
    ) -> tuple[Node, Node | None]:
        """Return the numbers of the groups of tokens that an indexer scores highest for each query.

        `weights` weigh the indexer's heads. The second result is each query's best blocks of
        groups, if `picking` asks for them. Given such blocks as `candidates`, a query chooses only
        within them.
        """
        pick = PickBuilder(self._graph, self._batch, self._tensors.caches)
        return pick(queries, weights, picking, candidates)

    def compressed_attention(
        self, q: Node, kv: Node, spec: AttentionSpec, compressed: GroupCache, picks: Node | None
    ) -> Node:
        """Attend to a sliding window and to a cache that has one row for each group of tokens.

        `kv` serves as both keys and values. `picks` has the numbers of the `compressed` rows that
        each query reads, and None means all.
        """
        sinks = self.values(spec.sinks) if spec.sinks else None
        builder = CompressedAttentionBuilder(
            self._graph, self._batch, self._tensors.caches, spec, sinks, self._cpu_prefill
        )
        return builder.attend(q, kv, compressed, picks)

    def causal_conv(self, x: Node, taps: Node, state: CacheKey, dilation: int = 1) -> Node:
        """Filter each channel of [tokens, channels] by [channels, taps], oldest tap first.

        `state` names the cache that holds the inputs from before this step.
        """
        if self._fused and (filtered := self._fused.convolve(x, taps, state, dilation)):
            return filtered
        cache = self._tensors.caches[state]
        return recurrent.causal_conv(x, taps, dilation, cache, self._batch.spans)

    def gated_delta(self, q: Node, k: Node, v: Node, g: Node, beta: Node, state: CacheKey) -> Node:
        """Run the gated delta rule on the cached `state`. `g` is the log of the state's decay."""
        cache = self._tensors.caches[state]
        return recurrent.gated_delta(q, (k, v, g, beta), cache, self._batch.spans)

    def moe(
        self, x: Node, router_logits: Node, experts: ExpertWeights[Weight], routing: Routing
    ) -> Callable[[], Node]:
        """Route the tokens and start their experts. Return a function that gives the weighted sum.

        Whatever is recorded before that is called may run while missed experts are fetched.
        """
        bias = self.values(routing.selection_bias) if routing.selection_bias else None
        topk_ids, topk_weights = moe.route(router_logits.contiguous(), routing, bias)
        return moe.Routed(self._experts.start(experts, x, topk_ids), topk_weights)

    def mix_streams(self, streams: Node, gates: Node) -> Node:
        """Sum [tokens, streams, width] over the residual streams, each times sigmoid(gates)."""
        return self._op("dsv4_hc_pre_gated", streams, gates, 1.0, rank=2)

    def add_to_streams(self, streams: Node, x: Node, gates: Node, scale: float) -> Node:
        """Add scale * sigmoid(gate) * x to each residual stream. `gates` is [tokens, streams]."""
        device = self._graph.device
        rows = x.reshape(x.shape[0], 1, -1)
        if not device.is_card:  # the CPU's other kernels would work value by value
            weights = self.sigmoid(gates) * scale
            return streams + self._op("out_prod", rows, weights.reshape(x.shape[0], 1, -1))
        # Cards fuse the sigmoid into the kernel only where it stands between two scales.
        weights = self._op("scale", self.sigmoid(self._op("scale", gates.contiguous(), 1.0)), scale)
        fused = self._op("dsv4_hc_post", x, streams, weights, None, rank=3)
        if device.supports(fused.pointer):  # Vulkan's kernel takes four streams only
            return fused
        weights = self.sigmoid(gates) * scale
        return streams + rows.expand(*streams.shape) * weights.reshape(*gates.shape, 1)

    def stream_weights(self, logits: Node, mixing: StreamMixing) -> tuple[Node, Node, Node]:
        """Return a hyper-connection's weights: into the block, out of it, and among the streams."""
        return stream_weights(
            logits, self.values(mixing.scales), self.values(mixing.biases), mixing
        )

    def collapse_streams(self, streams: Node, weights: Node) -> Node:
        """Sum [tokens, streams, width] over the residual streams, weighted by [tokens, streams]."""
        return self._op("dsv4_hc_pre", streams, weights, rank=2)

    def expand_streams(self, streams: Node, x: Node, post: Node, comb: Node) -> Node:
        """Mix a hyper-connection's residual streams, and add the block's output `x` to each.

        `comb` is [tokens, from stream, to stream], and `post`, [tokens, streams], weights `x`.
        """
        return self._op("dsv4_hc_post", x, streams, post, comb, rank=3)

    def logit_rows(self, x: Node) -> Node | None:
        """Return the rows of the tokens that need logits, or None if none does."""
        count = len(self._batch.logit_rows)
        tokens = x.shape[0]
        if count in (0, tokens):
            return x if count else None
        rows = self._graph.input("logit rows", ints(count), lambda batch: batch.logit_rows)
        return self._op("get_rows", x.reshape(tokens, -1), rows).reshape(count, *x.shape[1:])

    def glu(self, gate: Node, up: Node, activation: Activation) -> Node:
        return moe.glu(gate, up, activation)

    def tanh(self, x: Node) -> Node:
        return self._op("tanh", x)

    def silu(self, x: Node) -> Node:
        return self._op("silu", x)

    def sigmoid(self, x: Node) -> Node:
        return self._op("sigmoid", x)

    def softplus(self, x: Node) -> Node:
        return self._op("softplus", x)

    def sqrt(self, x: Node) -> Node:
        return self._op("sqrt", x)

    def signed_sqrt(self, x: Node, floor: float) -> Node:
        """Return sign(x) * sqrt(max(|x|, floor))."""
        magnitude = self._op("clamp", self._op("abs", x), floor, np.inf)
        return self._op("sqrt", magnitude) * self._op("sgn", x)

    def sum(self, x: Node) -> Node:
        return self._op("sum_rows", x)

    def split(self, x: Node, *sizes: int) -> list[Node]:
        """Cut the last dimension into parts of these sizes, and drop whatever follows them."""
        starts = itertools.accumulate(sizes, initial=0)
        return [x.narrow(-1, at, size) for at, size in zip(starts, sizes, strict=False)]

    def concat(self, *parts: Node) -> Node:
        """Join the parts along the last dimension, in f32."""
        as_floats = [part.cast(ggml.Type.F32) for part in parts]  # picks are integers until now
        return self._graph.concat(as_floats, len(parts[0].shape) - 1)

    def pad(self, x: Node, width: int) -> Node:
        if width == x.shape[-1]:
            return x
        return self._op("pad", x.contiguous(), width - x.shape[-1], 0, 0, 0)

    def expand(self, x: Node, *shape: int) -> Node:
        return x.expand(*shape)
