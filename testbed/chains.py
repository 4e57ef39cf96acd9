"""Run each fused chain alone in a real graph, on random values, and return all that it computes."""

import numpy as np

from evener.checkpoint.convert import quantise_rows
from evener.checkpoint.gguf_file import StoredTensor
from evener.models.cache_spec import CacheKey, ConvState, DeltaState
from evener.models.families.qwen4_exp import MixWeights, hyper_connection
from evener.models.layers.delta_net import DeltaHeads, DeltaInputs, delta_heads, silu_conv
from evener.models.layers.mlp import add_shared_expert
from evener.pipeline.kv_pool import KvPool
from evener.pipeline.step import Lane, Row, Step
from worker_svc.backends.batch import Batch
from worker_svc.backends.ggml.executor import Executor
from worker_svc.backends.ggml.moe import Routed
from worker_svc.backends.ggml.ops import GgmlOps, StageTensors
from worker_svc.backends.ggml.stage_caches import StageCaches
from worker_svc.backends.ggml.tensor import TensorLayout
from worker_svc.backends.storage import dequantise
from worker_svc.probe.random_model import BY_NAME

_STATE = CacheKey(0, "state")
_MAX_DRAFTS = 7


class Chains:
    """Equal calls see equal values on any device. `rows` has each slot's tokens.

    A device with no fast path gets its matrices in f32, so that ggml rounds none of its inputs.
    """

    def __init__(self, device, *rows, lane=Lane.DECODE):
        """Prepare a step on the ggml `device`. `rows` has the number of tokens of each slot."""
        self._device = device
        self._rng = np.random.default_rng(0)
        self._tokens = sum(rows)
        step = Step(0, lane, tuple(Row(slot, 0, [0] * count) for slot, count in enumerate(rows)))
        self._batch = Batch(step, [4096] * len(rows), None)
        self._weights = {}
        self._caches = {}

    def hyper_connection(self, hidden, rank, formats, streams=4, top_k=0):
        """Run a hyper-connection around a block, on random values.

        Return the block's input, and then each of the updated residual streams. `rank` is the inner
        width of the mix, and `formats` names the types of its down, up and inject matrices. The
        block is the weighted sum of `top_k` experts and a shared one, or a tanh if `top_k` is 0.
        """
        wide = streams * hidden
        shapes = (rank, wide), (wide, rank), (streams, wide)
        down, up, inject = map(self._matrix, ("down", "up", "inject"), shapes, formats)
        norm = self._random(streams, hidden, mean=1, spread=0.2)
        sizes = np.geomspace(0.01, 1e5, streams, dtype=np.float32)[:, None]  # past f16's range
        x = self._random(self._tokens, streams, hidden) * sizes

        def build(ops, place):
            def block(mixed):
                inputs.append(mixed)
                return self._moe_tail(ops, place, hidden, top_k) if top_k else ops.tanh(mixed)

            inputs = []
            weights = MixWeights(place(norm), 1e-6, down, up)
            result = ops.fused(hyper_connection)(ops, place(x), weights, inject, block)
            return ops.concat(inputs[0], result.reshape(self._tokens, -1))

        return np.hsplit(self._run(build), streams + 1)

    def moe_tail(self, hidden, top_k):
        """Run the weighted sum of `top_k` experts and a shared one. Return a list of the result."""
        return [self._run(lambda ops, place: self._moe_tail(ops, place, hidden, top_k))]

    def convolution(self, channels, taps, dilation=1, has_silu=False):
        """Run a causal convolution with `taps` weights a channel, and then SiLU if `has_silu`.

        Return its output, followed by the slots' states and pending updates.
        """
        self._allocate(ConvState((taps - 1) * dilation, channels))

        def build(ops, place):
            _, x = ops.split(place(self._random(self._tokens, 8 + channels)), 8, channels)
            filters = place(self._random(channels, taps))
            if has_silu:
                return ops.fused(silu_conv)(ops, x, filters, _STATE)
            return ops.causal_conv(x, filters, _STATE, dilation)

        return [self._run(build), *self._kept()]

    def delta_heads(self, count, key_heads, dim, is_tiled, output_gate):
        """Run a gated delta net's `count` value heads and `key_heads` key heads, all `dim` wide.

        Return the output, followed by the slots' states and pending updates. `is_tiled` says that
        value head i reads key head i % `key_heads`. `output_gate` is "silu" or "sigmoid".
        """
        heads = DeltaHeads(count, key_heads, dim, dim, is_tiled, output_gate, 1e-6)
        self._allocate(DeltaState(key_heads if is_tiled else count, count, dim))

        def build(ops, place):
            sizes = count * dim, count, count
            z, beta, alpha = ops.split(place(self._random(self._tokens, sum(sizes))), *sizes)
            inputs = DeltaInputs(
                mixed=place(self._random(self._tokens, (2 * key_heads + count) * dim)),
                z=z,
                beta=beta,
                alpha=alpha,
                dt_bias=place(np.linspace(-8, 100, count, dtype=np.float32)),
                decay_rate=place(self._random(count, mean=-0.02, spread=0.005)),
                norm=place(self._random(dim, mean=1, spread=0.2)),
            )
            return ops.fused(delta_heads)(ops, inputs, heads, _STATE)

        return [self._run(build), *self._kept()]

    def _moe_tail(self, ops, place, hidden, top_k):
        """Record the weighted sum of `top_k` random experts' outputs and a gated shared one's.

        `place` turns an array into a constant of the graph.
        """
        outputs = place(self._random(self._tokens, top_k, hidden))
        routed = Routed(lambda: outputs, place(self._random(self._tokens, top_k, 1)))
        _, logit = ops.split(place(self._random(self._tokens, 5)), 4, 1)
        shared = place(self._random(self._tokens, hidden))
        return ops.fused(add_shared_expert)(ops, routed, shared, logit)

    def _run(self, build):
        """Record a graph with `build(ops, place)`, run it, and return its output.

        `place` turns an array into a constant of the graph.
        """

        def record(graph):
            ops = GgmlOps(graph, self._batch, StageTensors(self._weights, None, self._caches), None)
            return build(ops, graph.constant)

        return Executor(self._device).run(record)

    def _random(self, *shape, mean=0.0, spread=1.0):
        return self._rng.normal(mean, spread, shape).astype(np.float32)

    def _matrix(self, name, shape, format_name):
        """Put a random matrix on the device, and return the record by which operations name it.

        Its values are rounded to the format. A device with no fast path gets those values in f32.
        """
        kind = BY_NAME[format_name]
        data = quantise_rows(self._random(*shape, spread=shape[1] ** -0.5), kind)
        if not self._device.features:
            data = dequantise(data, kind)
            kind = BY_NAME["F32"]
        (self._weights[name],) = self._device.allocate_tensors([TensorLayout(kind.id, shape)])
        self._device.write(self._weights[name], data)
        return StoredTensor(name=name, shape=shape, format=kind, file=None, offset=0)

    def _allocate(self, spec):
        """Give each slot a random recurrent state, of the kind that `spec` describes."""
        slots = len(self._batch.spans)
        pool = KvPool(256 * slots, 256, 256)
        self._caches = StageCaches(
            self._device, {_STATE: spec}, slots=slots, pool=pool, kv="f32", drafts=_MAX_DRAFTS
        )
        for state in self._caches[_STATE].tensors:
            self._device.write(state, self._random(*state.shape))

    def _kept(self):
        """Return the slots' recurrent states, and the updates still pending for draft tokens."""
        cache = self._caches[_STATE]
        tensors = [*cache.tensors, *(x for updates in cache.pending_updates for x in updates)]
        return [self._device.read(x, x.layout.nbytes).view(np.float32) for x in tensors]
