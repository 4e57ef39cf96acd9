"""These graph nodes compute the weights of a manifold-constrained hyper-connection."""

import math

import numpy as np

from evener.models.ops import StreamMixing
from worker_svc.backends.ggml.graph import Node


def stream_weights(
    logits: Node, scales: Node, biases: Node, mixing: StreamMixing
) -> tuple[Node, Node, Node]:
    """Return a hyper-connection's weights: into the block, out of it, and among the streams.

    Those are called pre and post, each [tokens, streams], and comb, [tokens, streams, streams].
    `logits` and `biases` have their values in that order, and `scales` has one factor for each of
    the three. Pre and post are computed together, to share their kernels.
    """
    graph = logits.graph
    tokens, count = logits.shape
    streams = math.isqrt(count)
    gates = logits.narrow(1, 0, 2 * streams).reshape(tokens, 2, streams)
    gate_scales = scales.narrow(0, 0, 2).reshape(2, 1)
    gate_biases = biases.narrow(0, 0, 2 * streams).reshape(2, streams)
    factors = graph.constant(np.array([[1], [2]], np.float32))
    offsets = graph.constant(np.array([[mixing.eps], [0]], np.float32))
    both = graph.op("sigmoid", gates * gate_scales + gate_biases) * factors + offsets
    both = both.reshape(tokens, -1)
    comb = graph.op(
        "dsv4_hc_comb", logits, scales, biases, mixing.eps, mixing.sinkhorn_iterations, rank=3
    )
    if not graph.device.supports(comb.pointer):  # Vulkan's kernel needs subgroups of 16
        pairs = streams * streams
        scaled = logits.narrow(1, 2 * streams, pairs) * scales.narrow(0, 2, 1)
        biased = scaled + biases.narrow(0, 2 * streams, pairs)
        comb = _sinkhorn(biased.reshape(tokens, streams, streams), mixing)
    return both.narrow(1, 0, streams), both.narrow(1, streams, streams), comb


def _sinkhorn(logits: Node, mixing: StreamMixing) -> Node:
    """After a softmax of each row, normalise the columns and the rows by turns."""
    graph = logits.graph

    def plus_eps(x: Node) -> Node:
        return graph.op("scale_bias", x, 1.0, mixing.eps)

    matrix = plus_eps(graph.op("soft_max", logits))
    for _ in range(2 * mixing.sinkhorn_iterations - 1):
        matrix = matrix.swap_axes(1, 2).contiguous()
        matrix = graph.op("div", matrix, plus_eps(graph.op("sum_rows", matrix)))
    return matrix.swap_axes(1, 2).contiguous()
