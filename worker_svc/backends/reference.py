"""`Ops` in plain torch, on any torch device. It defines what the ggml back end must compute.

It holds every weight as f32, keeps no expert cache, and stores `--kv int8` as f16. Every slot has
its whole context on the device, whatever `--kv-tokens` and `--kv-resident` say.
"""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from evener.checkpoint.gguf_file import StoredTensor
from evener.models.cache_spec import (
    CacheKey,
    CacheSpec,
    IndexCache,
    TokenCache,
    WindowCache,
    rows_for,
)
from evener.models.ops import (
    OAI_ALPHA,
    OAI_LIMIT,
    Activation,
    AttentionSpec,
    Chain,
    ExpertWeights,
    Indexer,
    Lookup,
    Projection,
    Rope,
    Routing,
    Weight,
)
from evener.planning.memory import KvFormat
from worker_svc.backends.batch import Batch, Span
from worker_svc.backends.interface import Bytes, Floats, Model, OutOfMemoryError
from worker_svc.backends.storage import EmbeddingTables, dequantise, read_bytes


class TorchCache:
    def __init__(
        self, spec: CacheSpec, slots: int, capacity: int, kv: KvFormat, device: torch.device
    ) -> None:
        is_half = isinstance(spec, TokenCache | WindowCache) and kv != "f32"
        if isinstance(spec, TokenCache | IndexCache):
            shape: tuple[int, ...] = rows_for(spec, capacity), spec.width
        elif isinstance(spec, WindowCache):
            shape = 1, spec.tokens, spec.width  # oldest first
        else:
            shape = 1, *spec.shape
        # Unlike torch's zeros, numpy's take the host's memory only as they are written.
        zeros = np.zeros((slots, *shape), np.float16 if is_half else np.float32)
        self.rows = torch.from_numpy(zeros).to(device)
        self.row_bytes = self._bytes(0).shape[1]
        # By slot: a state or window as it would be after each token of the last row with drafts.
        self.drafted: dict[int, list[Tensor]] = {}

    def read(self, slot: int, rows: int, first_row: int = 0) -> Bytes:
        return self._bytes(slot)[first_row : first_row + rows].to("cpu", copy=True).numpy()

    def write(self, slot: int, rows: Bytes, first_row: int = 0) -> None:
        self._bytes(slot)[first_row : first_row + len(rows)] = torch.from_numpy(rows)

    def copy(self, source: int, target: int, rows: int) -> None:
        self.rows[target, :rows] = self.rows[source, :rows]

    def zero(self, slot: int, first_row: int = 0) -> None:
        self.rows[slot, first_row:] = 0

    def _bytes(self, slot: int) -> Tensor:
        return self.rows[slot].flatten(1).view(torch.uint8)


class TorchBackend:
    def __init__(self, model: Model, slots: int, capacity: int, kv: KvFormat, device: str) -> None:
        self._model, self.device = model, torch.device(device)
        self.extents = [capacity] * slots
        self.tables = EmbeddingTables(model.tensors)
        stored = [*model.dense_weights, *(part for mlp in model.experts.values() for part in mlp)]
        with _reporting_memory():
            self.weights = {tensor.name: self._load(tensor) for tensor in stored}
            self.caches = {
                key: TorchCache(spec, slots, capacity, kv, self.device)
                for key, spec in model.caches.items()
            }

    def forward(self, batch: Batch, x: Floats | None) -> Generator[None, None, Floats | None]:
        ops, layers = TorchOps(self, batch), self._model.layers
        with _reporting_memory():
            hidden = None if x is None else ops.upload(x)
            for layer in layers:
                if layer != layers.start and not batch.is_decode:
                    yield
                hidden = self._model.forward(ops, hidden, range(layer, layer + 1))
            return None if hidden is None else hidden.cpu().numpy()

    def resize(self, slot: int, tokens: int) -> None:
        pass

    def accept(self, slot: int, drafts: range) -> None:
        for cache in self.caches.values():
            if slot in cache.drafted:
                cache.rows[slot, 0] = cache.drafted[slot][: drafts.stop][-1]

    def take_routing_counts(self) -> NDArray[np.int64]:
        return np.zeros(0, np.int64)

    def close(self) -> None:
        pass

    def _load(self, tensor: StoredTensor) -> Tensor:
        values = dequantise(read_bytes(tensor), tensor.format).reshape(tensor.shape)
        return torch.from_numpy(values).to(self.device).mul_(tensor.scale)


@contextlib.contextmanager
def _reporting_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        # torch goes on to give its allocator's statistics, and advice on tuning it.
        raise OutOfMemoryError(". ".join(str(error).split(". ")[:2])) from None


class TorchOps:
    def __init__(self, backend: TorchBackend, batch: Batch) -> None:
        self._backend, self._batch = backend, batch
        self._positions = self.upload(batch.positions)

    def upload(self, array: NDArray[np.generic]) -> Tensor:
        return torch.tensor(array, device=self._backend.device)

    def fused(self, chain: Chain) -> Chain:
        return chain

    def embedding(self, table: Weight, lookup: Lookup) -> Tensor:
        return self.upload(self._backend.tables.look_up(table, lookup, self._batch))

    def values(self, weight: Weight, *shape: int) -> Tensor:
        return self._backend.weights[weight.name].view(shape or weight.shape)

    def constant(self, value: float, *shape: int) -> Tensor:
        return torch.full(shape, value, device=self._backend.device)

    def linear(self, x: Tensor, weight: Weight, overflows_f16: bool = False) -> Tensor:
        return x @ self.values(weight).T

    def project(self, x: Tensor, projections: Sequence[Projection]) -> list[Tensor]:
        return [
            self.linear(x, each.matrix) + (self.values(each.bias) if each.bias else 0)
            for each in projections
        ]

    def linear_by_head(self, x: Tensor, weight: Weight) -> Tensor:
        return torch.einsum("thi,hoi->tho", x, self.values(weight))

    def rms_norm(self, x: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], eps=eps)

    def rope(self, x: Tensor, rope: Rope, shift: int = 0) -> Tensor:
        pairs = len(rope.inv_freq)
        positions = (self._positions + shift)[:, None]  # [tokens, 1 or pairs]
        if rope.mrope_pairs:
            axes = [0] * pairs
            for axis, count in enumerate(rope.mrope_pairs, 1):
                axes[axis : 3 * count : 3] = [axis] * count
            positions = self.upload(self._batch.mrope_positions(shift)[axes].T)
        angles = positions[:, None] * x.new_tensor(rope.inv_freq)
        cos, sin = angles.cos() * rope.mscale, angles.sin() * rope.mscale
        if rope.style == "neox":
            first, second = slice(pairs), slice(pairs, 2 * pairs)
        else:
            first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
        rotated = x.clone()
        rotated[..., first] = x[..., first] * cos - x[..., second] * sin
        rotated[..., second] = x[..., first] * sin + x[..., second] * cos
        return rotated

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        spec: AttentionSpec,
        indexer: Indexer[Tensor] | None = None,
    ) -> Tensor:
        def remember(key: CacheKey, new: Tensor, span: Span) -> Tensor:
            """All that the span may read, up to its own end, as [query heads, tokens, head_dim]."""
            cache, own = self._backend.caches[key], _of(span, new).flatten(1)
            rows = _slide(cache, own, span) if spec.window else _append(cache, own, span)
            heads = rows.float().view(-1, *new.shape[1:]).transpose(0, 1)
            return heads.repeat_interleave(q.shape[1] // len(heads), 0)

        outputs = []
        for span in self._batch.spans:
            keys, end = remember(spec.keys, k, span), span.position + span.tokens
            if isinstance(spec.values, int):
                values = keys[..., : spec.values]
            else:
                assert v is not None
                values = remember(spec.values, v, span)
            columns = torch.arange(end - keys.shape[1], end, device=q.device)
            ages = _of(span, self._positions)[:, None] - columns
            ahead = (
                _of(span, self.upload(self._batch.tokens_seen_ahead))[:, None] if spec.window else 0
            )
            is_read = (columns >= 0) & (ages >= -ahead) & (ages < (spec.window or end))
            if indexer:
                is_read &= self._selected_groups(indexer, span)[:, columns // indexer.group]
            scores = _of(span, q).transpose(0, 1) @ keys.mT * spec.scale
            scores = scores.masked_fill(~is_read, -torch.inf)
            if spec.sinks:
                sinks = self.values(spec.sinks)[:, None, None].expand(-1, span.tokens, 1)
                scores = torch.cat([scores, sinks], -1)
            outputs.append((scores.softmax(-1)[..., : len(columns)] @ values).transpose(0, 1))
        return torch.cat(outputs)

    def _selected_groups(self, indexer: Indexer[Tensor], span: Span) -> Tensor:
        """[tokens, whole groups + 1]: each query's best groups, and its own unfinished one."""
        group, positions = indexer.group, _of(span, self._positions).long()
        keys = self._backend.caches[indexer.cache].rows[span.slot]
        ends_group = (positions + 1) % group == 0
        keys[positions[ends_group] // group] = _of(span, indexer.keys)[ends_group]

        count, whole = (span.position + span.tokens) // group, (positions[:, None] + 1) // group
        scores = (_of(span, indexer.queries) @ keys[:count].T).relu().sum(1)
        numbers = torch.arange(count + 1, device=keys.device)
        scores = scores.masked_fill(numbers[:count] >= whole, -torch.inf)
        return (numbers == whole).scatter(1, self.choose_groups(scores, indexer, span), True)

    def choose_groups(self, scores: Tensor, indexer: Indexer[Tensor], span: Span) -> Tensor:
        """Return each query's best groups, from scores that are -inf for those it cannot see."""
        return scores.topk(min(indexer.budget // indexer.group, scores.shape[1])).indices

    def causal_conv(self, x: Tensor, taps: Tensor, state: CacheKey, dilation: int = 1) -> Tensor:
        def step(past: Tensor, token: int) -> tuple[Tensor, Tensor]:
            window = torch.cat([past, x[token, None]])
            return window[1:], (window[::dilation] * taps.T).sum(0)

        return self._scan(state, step)

    def gated_delta(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: CacheKey
    ) -> Tensor:
        q, k = (x.repeat(1, v.shape[1] // x.shape[1], 1) for x in (q, k))

        def step(matrix: Tensor, token: int) -> tuple[Tensor, Tensor]:
            matrix, key = matrix * g[token, :, None].exp(), k[token, :, None]
            delta = beta[token] * (v[token] - (matrix * key).sum(-1))
            matrix = matrix + delta[..., None] * key
            return matrix, (matrix * q[token, :, None]).sum(-1) / q.shape[-1] ** 0.5

        return self._scan(state, step)

    def _scan(self, key: CacheKey, step: Callable[[Tensor, int], tuple[Tensor, Tensor]]) -> Tensor:
        """`step` takes a state and a token's index, and returns the next state and an output."""
        cache, outputs = self._backend.caches[key], []
        for span in self._batch.spans:
            state, cache.drafted[span.slot] = cache.rows[span.slot, 0], []
            for token in range(span.offset, span.offset + span.tokens):
                state, output = step(state, token)
                outputs.append(output)
                if span.has_drafts:
                    cache.drafted[span.slot].append(state)
            if not span.has_drafts:
                cache.rows[span.slot, 0] = state
        return torch.stack(outputs)

    def moe(
        self, x: Tensor, router_logits: Tensor, experts: ExpertWeights[Weight], routing: Routing
    ) -> Callable[[], Tensor]:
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
                gate, up = product("gate", expert, x[tokens]), product("up", expert, x[tokens])
            outputs = product("down", expert, self.glu(gate, up, experts.activation))
            output[tokens] += outputs * topk_weights[tokens, choices, None]
        return lambda: output

    def _route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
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
        return (streams * gates.sigmoid()).sum(1)

    def add_to_streams(self, streams: Tensor, x: Tensor, gates: Tensor, scale: float) -> Tensor:
        return streams + scale * gates.sigmoid()[..., None] * x[:, None]

    def logit_rows(self, x: Tensor) -> Tensor | None:
        rows = self._batch.logit_rows
        return x[self.upload(rows)] if len(rows) else None

    def glu(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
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

    def signed_sqrt(self, x: Tensor, floor: float) -> Tensor:
        return x.abs().clamp(min=floor).sqrt() * x.sign()

    def sum(self, x: Tensor) -> Tensor:
        return x.sum(-1, keepdim=True)

    def split(self, x: Tensor, *sizes: int) -> list[Tensor]:
        return list(x[..., : sum(sizes)].split_with_sizes(sizes, -1))

    def concat(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, -1)

    def pad(self, x: Tensor, width: int) -> Tensor:
        return functional.pad(x, (0, width - x.shape[-1]))

    def expand(self, x: Tensor, *shape: int) -> Tensor:
        return x.expand(shape)


def _expert_scores(logits: Tensor, routing: Routing) -> Tensor:
    return logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()


def _of(span: Span, x: Tensor) -> Tensor:
    return x[span.offset : span.offset + span.tokens]


def _append(cache: TorchCache, new: Tensor, span: Span) -> Tensor:
    rows = cache.rows[span.slot, : span.position + span.tokens]
    rows[span.position :] = new
    return rows


def _slide(cache: TorchCache, new: Tensor, span: Span) -> Tensor:
    """Returns the window as it was, and then the new tokens."""
    window = cache.rows[span.slot, 0]
    rows = torch.cat([window, new.to(window.dtype)])
    if span.has_drafts:
        cache.drafted[span.slot] = [rows[n + 1 :][: len(window)] for n in range(span.tokens)]
    else:
        window[:] = rows[span.tokens :]
    return rows
