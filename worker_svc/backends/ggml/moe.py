"""A mixture of experts is recorded as its routing, its experts' products and their sum.

Routing and the sum are spelt as llama.cpp spells them, since cards fuse those very sequences.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from evener.checkpoint.formats import NVFP4
from evener.ggml import PREC_BF16, PREC_Q8, lib
from evener.models.ops import (
    OAI_ALPHA,
    OAI_LIMIT,
    Activation,
    ClampedSwiglu,
    ExpertWeights,
    Routing,
    Weight,
)
from evener.planning.memory import TILE_TOKENS
from worker_svc.backends.batch import Batch
from worker_svc.backends.ggml.cpu_prefill import CpuPrefill, shared_input
from worker_svc.backends.ggml.graph import Node
from worker_svc.backends.ggml.tensor import GgmlTensor

_MIN_F16 = 2.0**-14


class Experts(Protocol):
    """`Experts` run a stage's routed experts for one step, wherever their weights are."""

    @property
    def tile_tokens(self) -> int:
        """Return the most tokens that one graph of a prefill may have."""

    def start(self, weights: ExpertWeights[Weight], x: Node, topk_ids: Node) -> Callable[[], Node]:
        """Start `x` through each token's chosen experts, and return a function that finishes.

        The function returns each chosen expert's output, as [tokens, top_k, hidden]. Whatever is
        recorded before it is called may run while missed experts are fetched.
        """


class StageExperts(Protocol):
    """`StageExperts` hold a stage's routed experts from step to step."""

    @property
    def tile_tokens(self) -> int:
        """Return the most tokens that one graph of any prefill may have."""

    @property
    def decoding(self) -> Experts:
        """Return the `Experts` that a decode step would get now. Equal ones record equal graphs."""

    def step(self, batch: Batch) -> AbstractContextManager[Experts]:
        """Return a context manager to hold around a forward pass, whose value runs the experts."""

    def take_routing_counts(self) -> NDArray[np.int64]:
        """Return the tokens routed to each (layer, expert) since the last call, if counted."""

    def close(self) -> None: ...


class ResidentExperts:
    """These experts all lie on the device like any other weight, as on a CPU stage."""

    tile_tokens = TILE_TOKENS

    def __init__(
        self, tensors: Mapping[str, GgmlTensor], cpu_prefill: CpuPrefill | None = None
    ) -> None:
        """Hold the experts' tensors by name. `cpu_prefill` picks a prefill's kernels."""
        self._tensors = tensors
        self._cpu_prefill = cpu_prefill
        self._decoding = ResidentExperts(tensors) if cpu_prefill else None

    @property
    def decoding(self) -> Experts:
        """Return these experts as a decode step runs them, without the CPU's prefill kernels."""
        return self._decoding or self

    def step(self, batch: Batch) -> AbstractContextManager[Experts]:
        """Return a context manager whose value runs this batch's experts."""
        return nullcontext(self.decoding if batch.is_decode else self)

    def start(self, weights: ExpertWeights[Weight], x: Node, topk_ids: Node) -> Callable[[], Node]:
        """Return a function that records the chosen experts' [tokens, top_k, hidden] outputs."""
        stack = weights.like(self._tensors[weight.name] for weight in weights)
        if cpu := self._cpu_prefill:
            rows = math.prod(topk_ids.shape) // weights.down.shape[0]  # of an average expert
            stack = weights.like(
                cpu.matrix(*each, rows) for each in zip(stack, weights, strict=True)
            )
            x = cpu_prefill_input(x, stack)
        return lambda: run_experts(stack, x, topk_ids)

    def take_routing_counts(self) -> NDArray[np.int64]:
        """Return no counts, since only a stage with an expert cache counts its routing."""
        return np.zeros(0, np.int64)

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class Routed:
    """These routed experts have been started. Calling it gives their weighted sum."""

    outputs: Callable[[], Node]
    topk_weights: Node

    def __call__(self) -> Node:
        """Record the chosen experts, and return their weighted sum, as [tokens, hidden]."""
        total = weighted_sum(self.outputs(), self.topk_weights)
        total.graph.keep(total)  # cards fuse the sum only if no other node comes within it
        return total


def route(logits: Node, routing: Routing, selection_bias: Node | None) -> tuple[Node, Node]:
    """Choose each token's experts, and return their ids and their weights.

    The ids are [tokens, top_k], and the weights [tokens, top_k, 1]. `selection_bias` is added to
    the scores for choosing only.
    """
    graph = logits.graph
    tokens, experts = logits.shape
    is_plain = not selection_bias and routing.top_groups >= routing.groups
    if graph.device.is_host and is_plain and routing.scoring == "softmax" and routing.renormalise:
        return _route_by_logits(logits, routing)
    scores = _scores(logits, routing)
    scores_for_choice = scores + selection_bias if selection_bias else scores
    if routing.top_groups < routing.groups:
        scores_for_choice = _within_best_groups(scores_for_choice, routing)
    # The CPU would sort all the experts, which takes longer than a small layer's products.
    choose = "top_k" if graph.device.is_host else "argsort_top_k"
    topk_ids = graph.op(choose, scores_for_choice, routing.top_k)
    topk_weights = graph.op("get_rows", scores.reshape(tokens, experts, 1), topk_ids)
    if routing.renormalise:
        chosen = topk_weights.reshape(tokens, routing.top_k)
        total = graph.op("clamp", graph.op("sum_rows", chosen), _MIN_F16, np.inf)
        topk_weights = graph.op("div", chosen, total).reshape(tokens, routing.top_k, 1)
    topk_weights *= routing.scale
    graph.keep(topk_weights)
    return topk_ids, topk_weights


def _route_by_logits(logits: Node, routing: Routing) -> tuple[Node, Node]:
    """Return each token's top-k expert ids, and as their weights a softmax of those logits alone.

    That equals a renormalised softmax of all, and spares the CPU's threads three barriers.
    """
    graph = logits.graph
    tokens = logits.shape[0]
    topk_ids = graph.op("top_k", logits, routing.top_k)
    best = graph.op("get_rows", logits.reshape(tokens, -1, 1), topk_ids).reshape(tokens, -1)
    topk_weights = graph.op("soft_max", best).reshape(tokens, -1, 1) * routing.scale
    graph.keep(topk_weights)
    return topk_ids, topk_weights


def _scores(logits: Node, routing: Routing) -> Node:
    graph = logits.graph
    match routing.scoring:
        case "softmax":
            return graph.op("soft_max", logits)
        case "sigmoid":
            return graph.op("sigmoid", logits)
        case "sqrt_softplus":
            return graph.op("sqrt", graph.op("softplus", logits))
        case "given":
            return logits


def _within_best_groups(scores_for_choice: Node, routing: Routing) -> Node:
    """Return the scores, with -inf for the experts outside each token's best groups."""
    graph = scores_for_choice.graph
    tokens = scores_for_choice.shape[0]
    by_group = scores_for_choice.reshape(tokens, routing.groups, -1)
    best_two = graph.op("argsort_top_k", by_group, 2)
    best_two = graph.op("get_rows", by_group.reshape(*by_group.shape, 1), best_two)
    group_scores = graph.op("sum_rows", best_two.reshape(tokens, routing.groups, 2))
    best = graph.op("argsort_top_k", group_scores.reshape(tokens, -1), routing.top_groups)
    kept = graph.op("get_rows", by_group, best)
    return graph.op("set_rows", graph.op("fill", by_group, -np.inf), kept, best).reshape(tokens, -1)


def cpu_prefill_input(x: Node, stack: ExpertWeights[GgmlTensor]) -> Node:
    """Return `x` quantised once for the experts' gate and up matrices, where both can take that."""
    if "up.weight" not in stack.parts:
        return x
    return shared_input(x, [stack.parts["gate.weight"], stack.parts["up.weight"]])


def run_experts(
    stack: ExpertWeights[GgmlTensor], x: Node, slots: Node, scale_slots: Node | None = None
) -> Node:
    """Run each token of [tokens, hidden] through its experts. Return [tokens, choices, hidden].

    `stack` holds experts' weights along its first axis, and `slots`, [tokens, choices], index that
    axis. If `x` is [tokens, choices, hidden], each choice has an input of its own.

    On CUDA and HIP a token's slots must all differ, and none may be -1. The CPU gives zeros for a
    slot of -1, but must then be given real `scale_slots` to look up any scales by.
    """
    graph = x.graph
    x = x.reshape(x.shape[0], -1, x.shape[-1])

    def product(name: str, x: Node) -> Node:
        """Apply the chosen experts' matrix of this name, with any scale and bias."""
        matrix = stack.parts[f"{name}.weight"]
        result = graph.op("mul_mat_id", matrix, x, slots, rank=3)
        if matrix.struct.type == NVFP4.id:
            widen_sums(result)
        if scales := stack.parts.get(f"{name}.scale"):
            column = graph.op("reshape_4d", scales, 1, scales.shape[0], 1, 1, rank=2)
            rows = (scale_slots or slots).reshape(-1)
            result *= graph.op("get_rows", column, rows).reshape(*slots.shape, 1)
        if biases := stack.parts.get(f"{name}.bias"):
            result = graph.op("add_id", result, biases, slots)
        return result

    if "gate_up.weight" in stack.parts:
        both = product("gate_up", x)
        width = stack.down.shape[-1]
        gate = both.narrow(-1, 0, width)
        up = both.narrow(-1, width, width)
    else:
        gate = product("gate", x)
        up = product("up", x)
    inner = glu(gate, up, stack.activation)
    if not stack.overflows_f16:
        return product("down", inner)
    # Each row is shrunk to a length of one for the product, which is linear in it.
    squares = graph.op("sum_rows", inner * inner)
    lengths = graph.op("sqrt", graph.op("scale_bias", squares, 1.0, _MIN_F16))
    return product("down", graph.op("div", inner, lengths)) * lengths


def glu(gate: Node, up: Node, activation: Activation) -> Node:
    graph = gate.graph
    if isinstance(activation, ClampedSwiglu):
        return graph.op("swiglu_clamp", gate, up, activation.limit)
    if activation == "swiglu_oai":
        return graph.op("swiglu_oai", gate, up, OAI_ALPHA, OAI_LIMIT)
    if activation == "geglu" and graph.device.is_host:
        # The CPU's own GELU is a table of f16. This is its formula, with tanh as a sigmoid.
        gate = gate.contiguous()
        root = math.sqrt(8 / math.pi)
        slope = graph.op("scale_bias", gate * gate, 0.044715 * root, root)
        return graph.op("sigmoid", slope * gate) * gate * up
    return graph.op(f"{activation}_split", gate, up)


def widen_sums(product: Node) -> None:
    """Keep a card from summing a matrix product in f16, or rounding its input to four bits.

    Blackwell would round the input of an FP4 matrix, which a GGUF's `prec_a4` may forbid.
    """
    lib.prec_set_acc(product.pointer, PREC_BF16)
    lib.prec_set_src(product.pointer, PREC_Q8, 1)


def weighted_sum(outputs: Node, topk_weights: Node) -> Node:
    """Sum the experts' [tokens, top_k, hidden] outputs, weighted by [tokens, top_k, 1]."""
    graph = outputs.graph
    tokens, top_k, hidden = outputs.shape
    # The CPU's `mul` broadcasts value by value, and each further node costs its threads a barrier.
    if not graph.device.is_card:
        return graph.op("out_prod", outputs, topk_weights).reshape(tokens, hidden)
    weighted = outputs * topk_weights
    stride = weighted.struct.nb
    terms = [
        graph.op("view_2d", weighted, hidden, tokens, stride[2], choice * stride[1], rank=2)
        for choice in range(top_k)
    ]
    for term in terms:
        graph.keep(term)
    return sum(terms[1:], terms[0]).contiguous()
