"""A mixture of experts as graph nodes: routing, the experts' products, and their weighted sum.

Routing and the sum are spelt as llama.cpp spells them, since cards fuse those very sequences.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from evener.models.ops import MlpWeights, Routing, Weight
from worker_svc.backends.batch import Batch
from worker_svc.backends.ggml.graph import Node
from worker_svc.backends.ggml.tensor import GgmlTensor

_LEAST_F16 = 2.0**-14


class Experts(Protocol):
    """Where a stage's routed experts are."""

    def step(self, batch: Batch) -> AbstractContextManager[None]:
        """Surrounds each forward pass."""

    def start(
        self, weights: MlpWeights[Weight], x: Node, topk_ids: Node, is_decode: bool
    ) -> Callable[[], Node]:
        """Returns what gives each chosen expert's output, as [tokens, top_k, hidden].

        Nodes made before that is called may run while missed experts are fetched.
        """

    def take_routing_counts(self) -> NDArray[np.int64]: ...

    def close(self) -> None: ...


class ResidentExperts:
    """All of them lie on the device like any other weight, as on a CPU stage."""

    def __init__(self, tensors: Mapping[str, GgmlTensor]) -> None:
        self._tensors = tensors

    def step(self, batch: Batch) -> AbstractContextManager[None]:
        return nullcontext()

    def start(
        self, weights: MlpWeights[Weight], x: Node, topk_ids: Node, is_decode: bool
    ) -> Callable[[], Node]:
        stack = MlpWeights(*(self._tensors[weight.name] for weight in weights))
        return lambda: run_experts(stack, x, topk_ids)

    def take_routing_counts(self) -> NDArray[np.int64]:
        return np.zeros(0, np.int64)

    def close(self) -> None:
        pass


def route(logits: Node, routing: Routing) -> tuple[Node, Node]:
    """Returns topk_ids as [tokens, top_k], and topk_weights as [tokens, top_k, 1]."""
    graph, (tokens, experts) = logits.graph, logits.shape
    probabilities = graph.op("soft_max", logits)
    topk_ids = graph.op("argsort_top_k", probabilities, routing.top_k)
    chosen = graph.op("get_rows", probabilities.reshape(tokens, experts, 1), topk_ids)
    chosen = chosen.reshape(tokens, routing.top_k)
    total = graph.op("clamp", graph.op("sum_rows", chosen), _LEAST_F16, np.inf)
    topk_weights = graph.op("div", chosen, total).reshape(tokens, routing.top_k, 1)
    graph.keep(topk_weights)
    return topk_ids, topk_weights


def run_experts(stack: MlpWeights[GgmlTensor], x: Node, slots: Node) -> Node:
    """Each token of [tokens, hidden] through the experts in its `slots` of the stacked matrices.

    On CUDA and HIP a token's slots must all differ, and none may be -1.
    """
    graph, x = x.graph, x.reshape(x.shape[0], 1, -1)
    gate, up = (graph.op("mul_mat_id", matrix, x, slots, rank=3) for matrix in stack[:2])
    return graph.op("mul_mat_id", stack.down, graph.op("swiglu_split", gate, up), slots, rank=3)


def weighted_sum(outputs: Node, topk_weights: Node) -> Node:
    graph, (tokens, top_k, hidden) = outputs.graph, outputs.shape
    if not graph.device.is_card:  # one node, since each costs the CPU's threads a barrier
        return graph.op("dsv4_hc_pre", outputs, topk_weights.reshape(tokens, top_k), rank=2)
    weighted = outputs * topk_weights
    stride = weighted.struct.nb
    terms = [
        graph.op("view_2d", weighted, hidden, tokens, stride[2], choice * stride[1], rank=2)
        for choice in range(top_k)
    ]
    for term in terms:
        graph.keep(term)
    return sum(terms[1:], terms[0]).contiguous()
