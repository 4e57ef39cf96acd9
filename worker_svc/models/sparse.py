"""Sparse attention. A small indexer scores groups of earlier tokens, and a query reads the best."""

import torch
from torch import Tensor

from evener.planning.memory import SPARSE_GATHER_BYTES
from worker_svc.kernels.interface import AttentionSpec, Batch
from worker_svc.kernels.kv import KvCache
from worker_svc.kernels.reference import rotate
from worker_svc.models import rope
from worker_svc.models.history import History
from worker_svc.models.parts import Builder

# Queries gather their keys and values a few at a time, in about this much memory.
_GATHER_BYTES = {"cpu": 32_000_000, "cuda": SPARSE_GATHER_BYTES}


class _GroupKeys:
    """The indexer's key of each whole group, as [slots, groups + 1, width]. The last is a sink."""

    def __init__(
        self, slots: int, tokens: int, group: int, width: int, device: torch.device
    ) -> None:
        self._group = group
        self.keys = torch.empty(slots, tokens // group + 1, width, device=device)

    def parking(self, tokens: int) -> "_GroupKeys":
        return _GroupKeys(1, tokens, self._group, self.keys.shape[2], torch.device("cpu"))

    def copy_from(self, slot: int, source: "_GroupKeys", source_slot: int, tokens: int) -> None:
        groups = tokens // self._group
        self.keys[slot, :groups] = source.keys[source_slot, :groups]


class SparseReader:
    def __init__(self, build: Builder, spec: AttentionSpec) -> None:
        config, places, device = build.config, build.places, build.backend.memory
        self._spec, self._budget, self._width = spec, config.index_budget, config.index_width
        self._group = config.index_group
        self._replays_decode = build.backend.replays_decode
        self._turns = spec.turns.to(device)
        self._index_turns = rope.turns(build.checkpoint, self._width).to(device)
        self._project = build.projection(None, "indexer.q_proj", "indexer.k_proj")
        self._norm_query = rope.head_norm(build, "indexer.q_norm")
        self._norm_key = rope.head_norm(build, "indexer.k_norm")

        shape = places.slots, spec.kv_heads, places.context, spec.width
        self._cache = places.keep(KvCache(shape, places.kv, device))
        self._groups = places.keep(
            _GroupKeys(places.slots, places.context, self._group, self._width, device)
        )
        self._recent_keys = History(build, self._group - 1, self._width)
        gathered_bytes = 2 * 4 * spec.kv_heads * spec.width * (self._budget + self._group)
        self._queries_at_once = max(1, _GATHER_BYTES[device.type] // gathered_bytes)

    def __call__(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        slots, positions = batch.slots, batch.positions
        q, k, v = (part.view(len(x), -1, self._spec.width) for part in (q, k, v))
        q, k = rotate(q, positions, self._turns), rotate(k, positions, self._turns)
        self._cache.scatter(slots, positions, k, v)
        index_queries = self._index(x, batch)

        # Made first: small results kept between the large gathers would fragment the heap.
        output = q.new_empty(len(x), self._spec.heads * self._spec.width)
        for span, at in batch.rows():
            if self._replays_decode and batch.is_decode:
                keys = self._groups.keys[:, :-1].index_select(0, slots[at])[0]
            else:
                keys = self._groups.keys[span.slot, : (span.position + span.tokens) // self._group]
            for first in range(at.start, at.stop, self._queries_at_once):
                some = slice(first, min(first + self._queries_at_once, at.stop))
                chosen = self._choose(index_queries[some], keys, positions[some])
                output[some] = self._attend(q[some], slots[some], chosen)
        return output

    def _index(self, x: Tensor, batch: Batch) -> Tensor:
        """Store the key of each group that these tokens complete, and return their queries."""
        group, positions, turns = self._group, batch.positions, self._index_turns
        queries, keys = self._project(x)
        means = self._recent_keys.look_back(keys, batch, lambda past: torch.stack(past).mean(0))
        keys = rotate(self._norm_key(means)[:, None], positions - (group - 1), turns)[:, 0]
        sink = self._groups.keys.shape[1] - 1
        self._groups.keys[
            batch.slots, torch.where((positions + 1) % group == 0, positions // group, sink)
        ] = keys
        return rotate(self._norm_query(queries).view(len(x), -1, self._width), positions, turns)

    def _choose(self, queries: Tensor, keys: Tensor, positions: Tensor) -> Tensor:
        """The positions that each query reads: the best groups and its own unfinished one.

        A place with nothing to read holds -1.
        """
        group, seen = self._group, (positions[:, None] + 1).long()
        whole = seen // group
        scores = (queries @ keys.T).relu_().sum(1)
        scores.masked_fill_(torch.arange(len(keys), device=keys.device) >= whole, -torch.inf)
        best = scores.topk(min(self._budget // group, len(keys)), sorted=False).indices
        groups = torch.cat([best.where(best < whole, -1), whole], 1)
        chosen = (groups[..., None] * group + torch.arange(group, device=keys.device)).flatten(1)
        return chosen.where((chosen >= 0) & (chosen < seen), -1)

    def _attend(self, q: Tensor, slots: Tensor, chosen: Tensor) -> Tensor:
        spec = self._spec
        keys, values = self._cache.gather(slots, chosen.clamp(min=0))
        scores = (q.view(len(q), spec.kv_heads, -1, spec.width) @ keys.mT).mul_(spec.scale)
        scores.masked_fill_(chosen[:, None, None] < 0, -torch.inf)
        return (scores.softmax(-1) @ values).flatten(1)
