"""`Ops` in plain torch, on any torch device. It defines what the ggml back end must compute.

It holds every weight as f32, keeps no expert cache, and stores `--kv int8` as f16.
"""

import contextlib
from collections.abc import Callable, Generator, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from evener.checkpoint.gguf_file import StoredTensor
from evener.models.cache_spec import CacheKey, CacheSpec, IndexCache, TokenCache, rows_for
from evener.models.ops import AttentionSpec, Indexer, Lookup, MlpWeights, Rope, Routing, Weight
from evener.planning.memory import KvFormat
from worker_svc.backends.batch import Batch, Span
from worker_svc.backends.interface import Bytes, Floats, Model, OutOfMemoryError
from worker_svc.backends.storage import EmbeddingTables, dequantise, read_bytes


class TorchCache:
    def __init__(
        self, spec: CacheSpec, slots: int, capacity: int, kv: KvFormat, device: torch.device
    ) -> None:
        is_half = isinstance(spec, TokenCache) and kv != "f32"
        if isinstance(spec, TokenCache | IndexCache):
            shape: tuple[int, ...] = rows_for(spec, capacity), spec.width
        else:
            shape = 1, *spec.shape
        dtype = torch.float16 if is_half else torch.float32
        self.rows = torch.zeros(slots, *shape, dtype=dtype, device=device)
        # By slot: a recurrent state as it would be after each token of the last row with drafts.
        self.drafted: dict[int, list[Tensor]] = {}

    def read(self, slot: int, rows: int) -> Bytes:
        return self._bytes(slot)[:rows].to("cpu", copy=True).numpy()

    def write(self, slot: int, rows: Bytes) -> None:
        self._bytes(slot)[: len(rows)] = torch.from_numpy(rows)

    def copy(self, source: int, target: int, rows: int) -> None:
        self.rows[target, :rows] = self.rows[source, :rows]

    def zero(self, slot: int, first_row: int = 0) -> None:
        self.rows[slot, first_row:] = 0

    def _bytes(self, slot: int) -> Tensor:
        return self.rows[slot].flatten(1).view(torch.uint8)


class TorchBackend:
    def __init__(self, model: Model, slots: int, capacity: int, kv: KvFormat, device: str) -> None:
        self._model, self.device = model, torch.device(device)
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

    def accept(self, slot: int, drafts: range) -> None:
        for cache in self.caches.values():
            if slot in cache.drafted:
                cache.rows[slot, 0] = cache.drafted[slot][drafts[-1]]

    def take_routing_counts(self) -> NDArray[np.int64]:
        return np.zeros(0, np.int64)

    def close(self) -> None:
        pass

    def _load(self, tensor: StoredTensor) -> Tensor:
        values = dequantise(read_bytes(tensor), tensor.format).reshape(tensor.shape)
        return torch.from_numpy(values).to(self.device)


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

    def embedding(self, table: Weight, lookup: Lookup) -> Tensor:
        return self.upload(self._backend.tables.look_up(table, lookup, self._batch))

    def values(self, weight: Weight) -> Tensor:
        return self._backend.weights[weight.name]

    def constant(self, value: float, *shape: int) -> Tensor:
        return torch.full(shape, value, device=self._backend.device)

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        return x @ self.values(weight).T

    def rms_norm(self, x: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], eps=eps)

    def rope(self, x: Tensor, rope: Rope, shift: int = 0) -> Tensor:
        pairs = len(rope.inv_freq)
        angles = (self._positions + shift)[:, None, None] * x.new_tensor(rope.inv_freq)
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
        v: Tensor,
        spec: AttentionSpec,
        indexer: Indexer[Tensor] | None = None,
    ) -> Tensor:
        def remember(key: CacheKey, new: Tensor, span: Span) -> Tensor:
            rows = self._backend.caches[key].rows[span.slot, : span.position + span.tokens]
            rows[span.position :] = _of(span, new).flatten(1)
            return rows.float().view(-1, *new.shape[1:]).transpose(0, 1)

        outputs = []
        for span in self._batch.spans:
            keys, values = remember(spec.keys, k, span), remember(spec.values, v, span)
            columns = torch.arange(keys.shape[1], device=q.device)
            is_read = columns <= _of(span, self._positions)[:, None]
            if indexer:
                is_read &= self._selected_groups(indexer, span)[:, columns // indexer.group]
            queries = _of(span, q).transpose(0, 1)
            heads = functional.scaled_dot_product_attention(
                queries, keys, values, is_read, scale=spec.scale, enable_gqa=True
            )
            outputs.append(heads.transpose(0, 1))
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
        best = scores.topk(min(indexer.budget // group, count)).indices
        return (numbers == whole).scatter(1, best, True)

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
        self,
        x: Tensor,
        router: Weight,
        experts: MlpWeights[Weight],
        routing: Routing,
        shared: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        topk_weights, topk_ids = self.linear(x, router).softmax(-1).topk(routing.top_k)
        topk_weights /= topk_weights.sum(-1, keepdim=True)
        gate, up, down = map(self.values, experts)
        output = shared() if shared else torch.zeros_like(x)
        for expert in set(topk_ids.flatten().tolist()):
            tokens, choices = torch.where(topk_ids == expert)
            inner = self.swiglu(x[tokens] @ gate[expert].T, x[tokens] @ up[expert].T)
            output[tokens] += inner @ down[expert].T * topk_weights[tokens, choices, None]
        return output

    def mix_streams(self, streams: Tensor, gates: Tensor) -> Tensor:
        return (streams * gates.sigmoid()).mean(1)

    def add_to_streams(self, streams: Tensor, x: Tensor, weights: Tensor) -> Tensor:
        return streams + weights[..., None] * x[:, None]

    def logit_rows(self, x: Tensor) -> Tensor | None:
        rows = self._batch.logit_rows
        return x[self.upload(rows)] if len(rows) else None

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up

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

    def pad(self, x: Tensor, width: int) -> Tensor:
        return functional.pad(x, (0, width - x.shape[-1]))

    def expand(self, x: Tensor, *shape: int) -> Tensor:
        return x.expand(shape)


def _of(span: Span, x: Tensor) -> Tensor:
    return x[span.offset : span.offset + span.tokens]
