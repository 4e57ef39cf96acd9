"""Compute `Ops` in plain torch."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from evener.models.ops import (
    OAI_ALPHA,
    OAI_LIMIT,
    Activation,
    Chain,
    ClampedSwiglu,
    ExpertWeights,
    Lookup,
    Projection,
    Rope,
    Routing,
    StreamMixing,
    Weight,
)
from worker_svc.backends.batch import Batch
from worker_svc.backends.reference.cache_ops import CacheOps, group_numbers
from worker_svc.backends.reference.tensors import TorchTensors


class TorchOps(CacheOps):
    def __init__(self, tensors: TorchTensors, batch: Batch) -> None:
        super().__init__(tensors, batch)
        self.carried: dict[str, Tensor] = {}

    def fused(self, chain: Chain) -> Chain:
        """Return the function of several operations as it is, since this back end fuses none."""
        return chain

    def embedding(self, table: Weight, lookup: Lookup) -> Tensor:
        return self.upload(self._tensors.tables.look_up(table, lookup, self._batch))

    def tally(self, table: Weight, size: int) -> Tensor:
        """Count how often each id below `size` is in each token's row of a table of ids."""
        return self.upload(self._tensors.tables.tally(table, size, self._batch))

    def constant(self, value: float, *shape: int) -> Tensor:
        return torch.full(shape, value, device=self._tensors.device)

    def of_positions(self, function: Callable[[NDArray[np.int32]], NDArray[np.float32]]) -> Tensor:
        """Return `function` of the tokens' positions, computed on the host, as [tokens]."""
        return self.upload(function(self._batch.positions))

    def linear(self, x: Tensor, weight: Weight, overflows_f16: bool = False) -> Tensor:
        """Multiply by the weight. `overflows_f16` is ignored, since all sums here are in f32."""
        return x @ self.values(weight).T

    def project(self, x: Tensor, projections: Sequence[Projection]) -> list[Tensor]:
        return [
            self.linear(x, each.matrix) + (self.values(each.bias) if each.bias else 0)
            for each in projections
        ]

    def linear_by_head(self, x: Tensor, weight: Weight) -> Tensor:
        """Multiply each head of [tokens, heads, inputs] by its own [outputs, inputs] matrix."""
        return torch.einsum("thi,hoi->tho", x, self.values(weight))

    def rms_norm(self, x: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], eps=eps)

    def layer_norm(self, x: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], eps=eps)

    def rope(self, x: Tensor, rope: Rope, shift: int = 0) -> Tensor:
        """Rotate pairs of each head's values by the token's position, plus `shift`.

        A row that stands for a group of tokens takes its first token's position. Under M-RoPE, the
        pairs take turns among the axes of position.
        """
        pairs = len(rope.inv_freq)
        positions = (self._positions + shift)[:, None]  # [tokens, 1 or pairs]
        if rope.group > 1:
            groups = [group_numbers(span, rope.group) for span in self._batch.spans]
            positions = self.upload(np.concatenate(groups) * rope.group)[:, None]
        if rope.mrope_pairs:
            axes = [0] * pairs
            for axis, count in enumerate(rope.mrope_pairs, 1):
                axes[axis : 3 * count : 3] = [axis] * count
            positions = self.upload(self._batch.mrope_positions(shift)[axes].T)
        angles = positions[:, None] * x.new_tensor(rope.inv_freq)
        cos = angles.cos() * rope.mscale
        sin = angles.sin() * rope.mscale
        if rope.style == "neox":
            first = slice(pairs)
            second = slice(pairs, 2 * pairs)
        else:
            first = slice(0, 2 * pairs, 2)
            second = slice(1, 2 * pairs, 2)
        kept, x = x.tensor_split([rope.offset], -1)
        rotated = x.clone()
        rotated[..., first] = x[..., first] * cos - x[..., second] * sin
        rotated[..., second] = x[..., first] * sin + x[..., second] * cos
        return torch.cat([kept, rotated], -1)

    def moe(
        self, x: Tensor, router_logits: Tensor, experts: ExpertWeights[Weight], routing: Routing
    ) -> Callable[[], Tensor]:
        """Run each token's chosen experts, and return a function that gives their weighted sum."""
        parts = experts.like(map(self.values, experts)).parts

        def product(name: str, expert: int, x: Tensor) -> Tensor:
            result = x @ parts[f"{name}.weight"][expert].T
            if f"{name}.scale" in parts:
                result *= parts[f"{name}.scale"][expert]
            return result + parts[f"{name}.bias"][expert] if f"{name}.bias" in parts else result

        topk_ids, topk_weights = self._route(router_logits, routing)
        output = torch.zeros_like(x)
        for expert in set(topk_ids.flatten().tolist()):
            tokens, choices = torch.where(topk_ids == expert)
            if "gate_up.weight" in parts:
                gate, up = product("gate_up", expert, x[tokens]).chunk(2, -1)
            else:
                gate = product("gate", expert, x[tokens])
                up = product("up", expert, x[tokens])
            outputs = product("down", expert, self.glu(gate, up, experts.activation))
            output[tokens] += outputs * topk_weights[tokens, choices, None]
        return lambda: output

    def _route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Return the ids and the weights of each token's experts."""
        topk_ids = self.choose_experts(logits, routing)
        topk_weights = _expert_scores(logits, routing).gather(1, topk_ids)
        if routing.renormalise:
            topk_weights /= topk_weights.sum(-1, keepdim=True)
        return topk_ids, topk_weights * routing.scale

    def choose_experts(self, logits: Tensor, routing: Routing) -> Tensor:
        """Return each token's experts, as [tokens, top_k]."""
        scores = _expert_scores(logits, routing)
        if routing.selection_bias:
            scores = scores + self.values(routing.selection_bias)
        if routing.top_groups < routing.groups:
            by_group = scores.view(len(scores), routing.groups, -1)
            ranks = by_group.topk(2).values.sum(-1).argsort(descending=True).argsort()
            is_out = ranks[..., None] >= routing.top_groups
            scores = by_group.masked_fill(is_out, -torch.inf).flatten(1)
        return scores.topk(routing.top_k).indices

    def mix_streams(self, streams: Tensor, gates: Tensor) -> Tensor:
        """Sum [tokens, streams, width] over a hyper-connection's residual streams, each gated."""
        return (streams * gates.sigmoid()).sum(1)

    def add_to_streams(self, streams: Tensor, x: Tensor, gates: Tensor, scale: float) -> Tensor:
        """Add a block's output `x` to each residual stream, gated by [tokens, streams] logits."""
        return streams + scale * gates.sigmoid()[..., None] * x[:, None]

    def stream_weights(self, logits: Tensor, mixing: StreamMixing) -> tuple[Tensor, Tensor, Tensor]:
        """Return a hyper-connection's weights: into the block, out of it, and among the streams.

        `logits` is [tokens, (2 + streams) x streams], in that order. Sinkhorn's iterations make the
        last result, [tokens, streams, streams], doubly stochastic.
        """
        streams = math.isqrt(logits.shape[1])
        sizes = np.array([streams, streams, streams**2])
        scales = self.values(mixing.scales).repeat_interleave(self.upload(sizes))
        pre, post, comb = self.split(logits * scales + self.values(mixing.biases), *sizes.tolist())
        comb = comb.reshape(-1, streams, streams).softmax(2) + mixing.eps
        for axis in ([2, 1] * mixing.sinkhorn_iterations)[1:]:
            comb = comb / (comb.sum(axis, keepdim=True) + mixing.eps)
        return pre.sigmoid() + mixing.eps, 2 * post.sigmoid(), comb

    def collapse_streams(self, streams: Tensor, weights: Tensor) -> Tensor:
        """Sum [tokens, streams, width] over the residual streams, weighted by [tokens, streams]."""
        return (streams * weights[..., None]).sum(1)

    def expand_streams(self, streams: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
        """Mix a hyper-connection's residual streams, and add the block's output `x` to each.

        `comb` is [tokens, from stream, to stream], and `post`, [tokens, streams], weights `x`.
        """
        return comb.mT @ streams + post[..., None] * x[:, None]

    def logit_rows(self, x: Tensor) -> Tensor | None:
        """Return the rows of the tokens that need logits, or None if none does."""
        rows = self._batch.logit_rows
        return x[self.upload(rows)] if len(rows) else None

    def glu(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        if isinstance(activation, ClampedSwiglu):
            limit = activation.limit
            return functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        if activation == "swiglu":
            return functional.silu(gate) * up
        if activation == "geglu":
            return functional.gelu(gate, approximate="tanh") * up
        gate = gate.clamp(max=OAI_LIMIT)
        return gate * (OAI_ALPHA * gate).sigmoid() * (up.clamp(-OAI_LIMIT, OAI_LIMIT) + 1)

    def tanh(self, x: Tensor) -> Tensor:
        return x.tanh()

    def silu(self, x: Tensor) -> Tensor:
        return functional.silu(x)

    def sigmoid(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def softplus(self, x: Tensor) -> Tensor:
        return functional.softplus(x)

    def sqrt(self, x: Tensor) -> Tensor:
        return x.sqrt()

    def signed_sqrt(self, x: Tensor, floor: float) -> Tensor:
        return x.abs().clamp(min=floor).sqrt() * x.sign()

    def sum(self, x: Tensor) -> Tensor:
        return x.sum(-1, keepdim=True)

    def split(self, x: Tensor, *sizes: int) -> list[Tensor]:
        """Cut the last dimension into parts of these sizes, and drop whatever follows them."""
        return list(x[..., : sum(sizes)].split_with_sizes(sizes, -1))

    def concat(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, -1)

    def pad(self, x: Tensor, width: int) -> Tensor:
        return functional.pad(x, (0, width - x.shape[-1]))

    def expand(self, x: Tensor, *shape: int) -> Tensor:
        return x.expand(shape)


def _expert_scores(logits: Tensor, routing: Routing) -> Tensor:
    match routing.scoring:
        case "softmax":
            return logits.softmax(-1)
        case "sigmoid":
            return logits.sigmoid()
        case "sqrt_softplus":
            return functional.softplus(logits).sqrt()
        case "given":
            return logits
