"""The back end in plain torch, over dequantised weights. It defines what the tuned ones compute."""

from functools import partial

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

from evener.checkpoint.formats import BlockFormat
from evener.checkpoint.header import StoredTensor
from evener.planning.memory import KvFormat
from worker_svc.kernels.delta import DeltaInputs, try_rows
from worker_svc.kernels.interface import (
    Attend,
    AttentionSpec,
    Batch,
    Gated,
    Layer,
    Norm,
    Operation,
    Projection,
    Span,
    span_by_span,
)
from worker_svc.kernels.kv import KvCache
from worker_svc.storage import read_bytes


def dequantise(tensor: StoredTensor) -> Tensor:
    return decode_blocks(read_bytes(tensor), tensor.format).view(tensor.shape)


def decode_blocks(data: NDArray[np.uint8], kind: BlockFormat) -> Tensor:
    blocks = data.reshape(-1, kind.block_bytes)
    if kind.name == "Q2_0":  # newer than the gguf package
        steps = (blocks[:, 2:, None] >> np.arange(0, 8, 2) & 3).reshape(len(blocks), -1) - 1
        values = steps.astype(np.float32) * blocks[:, :2].view(np.float16)
    else:
        values = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType(kind.id))
    return torch.from_numpy(values).flatten()


class ReferenceBackend:
    memory = torch.device("cpu")
    replays_decode = False

    def fuse(self, layers: Layer) -> Layer:
        return layers

    def embedding(self, table: StoredTensor) -> Operation:
        return dequantise(table).__getitem__

    host_embedding = embedding

    def projection(self, norm: Norm | None, *weights: StoredTensor) -> Projection:
        normalise, matrices = _normaliser(norm), [dequantise(weight) for weight in weights]
        return lambda x: [linear(normalise(x), matrix) for matrix in matrices]

    def feed_forward(self, norm: Norm | None, gated: Gated) -> Operation:
        normalise = _normaliser(norm)
        gate, up, down = map(dequantise, gated)
        return lambda x: _gated(normalise(x), gate, up, down)

    def routed_experts(
        self, norm: Norm | None, router: StoredTensor, experts: Gated, top_k: int
    ) -> Operation:
        normalise = _normaliser(norm)
        scorer, gate, up, down = map(dequantise, (router, *experts))

        def run(x: Tensor) -> Tensor:
            x, mixed = normalise(x), torch.zeros_like(x)
            scores, chosen = linear(x, scorer).topk(top_k)
            shares = scores.softmax(-1)
            for expert in range(len(scorer)):
                tokens, ranks = torch.where(chosen == expert)
                output = _gated(x[tokens], gate[expert], up[expert], down[expert])
                mixed[tokens] += output * shares[tokens, ranks, None]
            return mixed

        return run

    def attention(self, spec: AttentionSpec) -> Attend:
        return span_by_span(partial(_attend, spec))

    def kv_cache(self, spec: AttentionSpec, slots: int, capacity: int, kv: KvFormat) -> KvCache:
        return KvCache((slots, spec.kv_heads, capacity, spec.width), kv)

    def delta_step(self, memory: Tensor, inputs: DeltaInputs, batch: Batch) -> Tensor:
        q, k, v, write, log_keep = (part[:, :, None] for part in inputs)
        state = memory[batch.slots] * log_keep.exp()[..., None]
        memory[batch.slots] = state = state + k.mT @ (write[..., None] * (v - k @ state))
        return (q @ state)[:, :, 0]

    delta_window = staticmethod(try_rows)


def _attend(
    spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, cache: KvCache, span: Span
) -> Tensor:
    end = span.position + span.tokens
    positions = torch.arange(span.position, end)
    q, k, v = (x.reshape(len(x), -1, spec.width) for x in (q, k, v))
    cache.write(span.slot, span.position, rotate(k, positions, spec.turns), v)
    group = spec.heads // spec.kv_heads
    keys, values = (x.repeat_interleave(group, 0) for x in cache.read(span.slot, slice(end)))
    scores = torch.einsum("thw,hsw->hts", rotate(q, positions, spec.turns), keys) * spec.scale
    scores.masked_fill_(torch.arange(end) > positions[:, None], -torch.inf)
    return torch.einsum("hts,hsw->thw", scores.softmax(-1), values).flatten(1)


def _normaliser(norm: Norm | None) -> Operation:
    if norm is None:
        return lambda x: x
    weight = dequantise(norm.weight)
    return lambda x: rms_norm(x, weight.shape, weight, norm.eps)


def _gated(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return linear(silu(linear(x, gate)) * linear(x, up), down)


def rotate(x: Tensor, positions: Tensor, turns: Tensor) -> Tensor:
    """`x` is [tokens, heads, width]."""
    angles = positions[:, None, None] * turns
    pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)
