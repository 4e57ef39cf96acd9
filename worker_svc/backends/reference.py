"""`Ops` in plain torch, on any torch device. It defines what the ggml back end must compute.

It holds every weight as f32, keeps no expert cache, and stores `--kv int8` as f16. Every slot has
its whole context on the device, whatever `--kv-tokens` and `--kv-resident` say.
"""

import contextlib
import math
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
    CompressedCache,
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
    ClampedSwiglu,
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
from evener.planning.memory import KvFormat
from worker_svc.backends.batch import Batch, Span
from worker_svc.backends.interface import Bytes, Floats, Model, OutOfMemoryError
from worker_svc.backends.storage import EmbeddingTables, dequantise, read_bytes


class TorchCache:
    def __init__(
        self, spec: CacheSpec, slots: int, capacity: int, kv: KvFormat, device: torch.device
    ) -> None:
        is_half = isinstance(spec, TokenCache | WindowCache | CompressedCache) and kv != "f32"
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
            if hidden is not None and not self._model.is_last:
                hidden = self._model.hand_off(ops, hidden)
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
        self.carried: dict[str, Tensor] = {}

    def upload(self, array: NDArray[np.generic]) -> Tensor:
        return torch.tensor(array, device=self._backend.device)

    def fused(self, chain: Chain) -> Chain:
        return chain

    def embedding(self, table: Weight, lookup: Lookup) -> Tensor:
        return self.upload(self._backend.tables.look_up(table, lookup, self._batch))

    def tally(self, table: Weight, size: int) -> Tensor:
        return self.upload(self._backend.tables.tally(table, size, self._batch))

    def values(self, weight: Weight, *shape: int) -> Tensor:
        return self._backend.weights[weight.name].view(shape or weight.shape)

    def constant(self, value: float, *shape: int) -> Tensor:
        return torch.full(shape, value, device=self._backend.device)

    def of_positions(self, function: Callable[[NDArray[np.int32]], NDArray[np.float32]]) -> Tensor:
        return self.upload(function(self._batch.positions))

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

    def layer_norm(self, x: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], eps=eps)

    def rope(self, x: Tensor, rope: Rope, shift: int = 0) -> Tensor:
        pairs = len(rope.inv_freq)
        positions = (self._positions + shift)[:, None]  # [tokens, 1 or pairs]
        if rope.group > 1:
            groups = [_groups(span, rope.group) for span in self._batch.spans]
            positions = self.upload(np.concatenate(groups) * rope.group)[:, None]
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
        kept, x = x.tensor_split([rope.offset], -1)
        rotated = x.clone()
        rotated[..., first] = x[..., first] * cos - x[..., second] * sin
        rotated[..., second] = x[..., first] * sin + x[..., second] * cos
        return torch.cat([kept, rotated], -1)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        spec: AttentionSpec,
        indexer: Indexer[Tensor] | None = None,
    ) -> Tensor:
        if indexer:
            self._store_index_keys(indexer)
        spans = self._batch.spans
        return torch.cat(
            [self._attend(q, *self._remembered(q, k, v, spec, x, indexer), spec, x) for x in spans]
        )

    def compressed_attention(
        self,
        q: Tensor,
        kv: Tensor,
        spec: AttentionSpec,
        compressed: GroupCache,
        picks: Tensor | None,
    ) -> Tensor:
        outputs = []
        for span in self._batch.spans:
            window, _, is_in_window = self._remembered(q, kv, None, spec, span)
            rows, is_read = self._whole_groups(compressed, span)
            if picks is not None:
                is_read &= _is_among(torch.arange(len(rows), device=q.device), _of(span, picks))
            keys = torch.cat([window, rows.expand(len(window), -1, -1)], 1)
            is_read = torch.cat([is_in_window, is_read], 1)
            outputs.append(self._attend(q, keys, keys, is_read, spec, span))
        return torch.cat(outputs)

    def _remembered(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        spec: AttentionSpec,
        span: Span,
        indexer: Indexer[Tensor] | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Cache the span's tokens. Return keys, values and which of them each query reads."""

        def remember(key: CacheKey, new: Tensor) -> Tensor:
            """Return all that the span may read, as [query heads, tokens, head_dim]."""
            cache = self._backend.caches[key]
            own = _of(span, new).flatten(1)
            rows = _slide(cache, own, span) if spec.window else _append(cache, own, span)
            heads = rows.float().view(-1, *new.shape[1:]).transpose(0, 1)
            return heads.repeat_interleave(q.shape[1] // len(heads), 0)

        keys = remember(spec.keys, k)
        if isinstance(spec.values, int):
            values = keys[..., : spec.values]
        else:
            assert v is not None
            values = remember(spec.values, v)
        end = span.position + span.tokens
        columns = torch.arange(end - keys.shape[1], end, device=q.device)
        ages = _of(span, self._positions)[:, None] - columns
        ahead = _of(span, self.upload(self._batch.tokens_seen_ahead))[:, None] if spec.window else 0
        is_read = (columns >= 0) & (ages >= -ahead) & (ages < (spec.window or end))
        if indexer:
            is_read &= self._is_selected(columns // indexer.group, indexer, span)
        return keys, values, is_read

    def _attend(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        is_read: Tensor,
        spec: AttentionSpec,
        span: Span,
    ) -> Tensor:
        scores = _of(span, q).transpose(0, 1) @ keys.mT * spec.scale
        scores = scores.masked_fill(~is_read, -torch.inf)
        if spec.sinks:
            sinks = self.values(spec.sinks)[:, None, None].expand(-1, span.tokens, 1)
            scores = torch.cat([scores, sinks], -1)
        return (scores.softmax(-1)[..., : keys.shape[1]] @ values).transpose(0, 1)

    def _store_index_keys(self, indexer: Indexer[Tensor]) -> None:
        if indexer.is_pooled:
            self.store_groups(indexer.keys, GroupCache(indexer.cache, indexer.group))
            return
        for span in self._batch.spans:
            positions = _of(span, self._positions).long()
            keys = self._backend.caches[indexer.cache].rows[span.slot]
            ends_group = (positions + 1) % indexer.group == 0
            keys[positions[ends_group] // indexer.group] = _of(span, indexer.keys)[ends_group]

    def _is_selected(self, groups: Tensor, indexer: Indexer[Tensor], span: Span) -> Tensor:
        """Return whether each group is among each query's best, or is its own unfinished one."""
        keys = GroupCache(indexer.cache, indexer.group)
        scores = self._index_scores(indexer.queries, indexer.weights, keys, span)
        name = "groups", indexer.cache.layer
        picks = self.choose_best(scores, indexer.budget // indexer.group, name, span)
        own = (_of(span, self._positions)[:, None] + 1) // indexer.group
        return _is_among(groups, torch.cat([picks, own], 1))

    def _index_scores(
        self, queries: Tensor, weights: Tensor | None, keys: GroupCache, span: Span
    ) -> Tensor:
        """Return [tokens, whole groups], with -inf for the groups that a query cannot see."""
        rows, is_visible = self._whole_groups(keys, span)
        by_head = (_of(span, queries) @ rows.T).relu()
        if weights is not None:
            by_head *= _of(span, weights)[..., None]
        return by_head.sum(1).masked_fill(~is_visible, -torch.inf)

    def _whole_groups(self, cache: GroupCache, span: Span) -> tuple[Tensor, Tensor]:
        """Return the rows up to the span's end, and which of them each of its queries sees."""
        count = (span.position + span.tokens) // cache.group
        rows = self._backend.caches[cache.key].rows[span.slot, :count].float()
        seen = (_of(span, self._positions)[:, None] + 1) // cache.group
        return rows, torch.arange(count, device=rows.device) < seen

    def choose_best(self, scores: Tensor, count: int, name: tuple[str, int], span: Span) -> Tensor:
        """Return each query's best columns, from scores that are -inf for those it cannot see.

        `name` says what is chosen and in which layer, for a test that follows a device's choices.
        """
        missing = max(0, count - scores.shape[1])
        return functional.pad(scores, (0, missing), value=-torch.inf).topk(count).indices

    def pool_groups(self, values: Tensor, gates: Tensor, pooling: Pooling) -> Tensor:
        size = pooling.group
        pooled = []
        for span in self._batch.spans:
            ring = self._backend.caches[pooling.state].rows[span.slot, 0]
            new = _of(span, torch.cat([values, gates], -1))
            groups = _groups(span, size)
            rows = [values.new_zeros(values.shape[1] // (1 + pooling.overlaps))] * len(groups)
            for position, token in enumerate(new, span.position):
                ring[position % len(ring)] = token
                if (position + 1) % size == 0:
                    rows[position // size - groups[0]] = self._pooled(ring, position + 1, pooling)
            pooled += rows
        return torch.stack(pooled)

    def _pooled(self, ring: Tensor, end: int, pooling: Pooling) -> Tensor:
        """Return the row of the group that ends before this position."""

        def members(start: int) -> Tensor:
            """Return the values and the gates of one group's tokens, as [2, tokens, channels]."""
            values, gates = ring[torch.arange(start, start + pooling.group) % len(ring)].chunk(2, 1)
            return torch.stack([values, gates + (self.values(pooling.bias) if pooling.bias else 0)])

        start = end - pooling.group
        both = members(start)
        if pooling.overlaps:
            both = both.chunk(2, -1)[1]
            if start:
                both = torch.cat([members(start - pooling.group).chunk(2, -1)[0], both], 1)
        return (both[0] * both[1].softmax(0)).sum(0)

    def store_groups(self, rows: Tensor, cache: GroupCache) -> None:
        stored = self._backend.caches[cache.key].rows
        groups = [_groups(span, cache.group) for span in self._batch.spans]
        parts = rows.flatten(1).to(stored.dtype).split_with_sizes([len(each) for each in groups])
        for span, numbers, part in zip(self._batch.spans, groups, parts, strict=True):
            stored[span.slot, self.upload(numbers)] = part

    def pick_groups(
        self, queries: Tensor, weights: Tensor, picking: Picking, candidates: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        layer = picking.layer
        picks = []
        blocks = []
        for span in self._batch.spans:
            scores = self._index_scores(queries, weights, picking.keys, span)
            if candidates is not None:
                numbers = torch.arange(scores.shape[1], device=scores.device) // picking.block
                scores[~_is_among(numbers, _of(span, candidates))] = -torch.inf
            picks.append(self.choose_best(scores, picking.count, ("groups", layer), span))
            if picking.candidate_blocks:
                best = _block_scores(scores, picking.block)
                name = "blocks", layer
                blocks.append(self.choose_best(best, picking.candidate_blocks, name, span))
        return torch.cat(picks).float(), torch.cat(blocks).float() if blocks else None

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

    def stream_weights(self, logits: Tensor, mixing: StreamMixing) -> tuple[Tensor, Tensor, Tensor]:
        streams = math.isqrt(logits.shape[1])
        sizes = np.array([streams, streams, streams**2])
        scales = self.values(mixing.scales).repeat_interleave(self.upload(sizes))
        pre, post, comb = self.split(logits * scales + self.values(mixing.biases), *sizes.tolist())
        comb = comb.reshape(-1, streams, streams).softmax(2) + mixing.eps
        for axis in ([2, 1] * mixing.sinkhorn_iterations)[1:]:
            comb = comb / (comb.sum(axis, keepdim=True) + mixing.eps)
        return pre.sigmoid() + mixing.eps, 2 * post.sigmoid(), comb

    def collapse_streams(self, streams: Tensor, weights: Tensor) -> Tensor:
        return (streams * weights[..., None]).sum(1)

    def expand_streams(self, streams: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
        return comb.mT @ streams + post[..., None] * x[:, None]

    def logit_rows(self, x: Tensor) -> Tensor | None:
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


def _groups(span: Span, size: int) -> NDArray[np.int64]:
    """Return the numbers of the groups that may end within the span."""
    return span.position // size + np.arange(math.ceil(span.tokens / size))


def _is_among(numbers: Tensor, chosen: Tensor) -> Tensor:
    """Return whether each of the numbers is in each row of `chosen`, as [rows, numbers]."""
    return torch.stack([torch.isin(numbers, row.long()) for row in chosen])


def _block_scores(scores: Tensor, block: int) -> Tensor:
    """Return each block's best score, and infinity for the newest block that a query sees."""
    padded = functional.pad(scores, (0, block - scores.shape[1] % block), value=-torch.inf)
    best = padded.view(len(scores), -1, block).amax(2)
    newest = (best.isfinite().sum(1, keepdim=True) - 1).clamp(min=0)
    return best.scatter(1, newest, torch.inf)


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
