"""These operations read or write a cache: attention, pooled groups and recurrent state."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from evener.models.cache_spec import (
    CacheKey,
)
from evener.models.ops import (
    AttentionSpec,
    GroupCache,
    Indexer,
    Picking,
    Pooling,
    Weight,
)
from worker_svc.backends.batch import Batch, Span
from worker_svc.backends.reference.tensors import TorchCache, TorchTensors


class CacheOps:
    def __init__(self, tensors: TorchTensors, batch: Batch) -> None:
        self._tensors = tensors
        self._batch = batch
        self._positions = self.upload(batch.positions)

    def upload(self, array: NDArray[np.generic]) -> Tensor:
        return torch.tensor(array, device=self._tensors.device)

    def values(self, weight: Weight, *shape: int) -> Tensor:
        """Return a weight's tensor, in its own shape unless another is given."""
        return self._tensors.weights[weight.name].view(shape or weight.shape)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        spec: AttentionSpec,
        indexer: Indexer[Tensor] | None = None,
    ) -> Tensor:
        """Cache the new keys and values, and attend. All are [tokens, heads, head_dim].

        Latent attention has no `v`. With an `indexer`, attention is sparse: each query reads only
        the groups of tokens that the indexer scores highest, and its own group.
        """
        if indexer:
            self._store_index_keys(indexer)
        outputs = []
        for span in self._batch.spans:
            keys, values, is_read = self._remembered(q, k, v, spec, span, indexer)
            outputs.append(self._attend(q, keys, values, is_read, spec, span))
        return torch.cat(outputs)

    def compressed_attention(
        self,
        q: Tensor,
        kv: Tensor,
        spec: AttentionSpec,
        compressed: GroupCache,
        picks: Tensor | None,
    ) -> Tensor:
        """Attend to a sliding window and to a cache that has one row for each group of tokens.

        `kv` serves as both keys and values. `picks` has the numbers of the `compressed` rows that
        each query reads, and None means all.
        """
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
        """Cache one sequence's new keys and values, and return all that its queries may attend to.

        The result is keys and values, as [query heads, keys, head_dim], and a mask of
        [queries, keys] that is True where the query reads the key. An `indexer` makes it sparse.
        """

        def remember(key: CacheKey, new: Tensor) -> Tensor:
            """Cache the span's rows. Return old and new, as [query heads, keys, head_dim]."""
            cache = self._tensors.caches[key]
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
        """Return a span's softmax attention to the keys that `is_read` marks, with any sinks."""
        scores = _of(span, q).transpose(0, 1) @ keys.mT * spec.scale
        scores = scores.masked_fill(~is_read, -torch.inf)
        if spec.sinks:
            sinks = self.values(spec.sinks)[:, None, None].expand(-1, span.tokens, 1)
            scores = torch.cat([scores, sinks], -1)
        return (scores.softmax(-1)[..., : keys.shape[1]] @ values).transpose(0, 1)

    def _store_index_keys(self, indexer: Indexer[Tensor]) -> None:
        """Cache the indexer's key for each group of tokens: a pooled key, or its last token's."""
        if indexer.is_pooled:
            self.store_groups(indexer.keys, GroupCache(indexer.cache, indexer.group))
            return
        for span in self._batch.spans:
            positions = _of(span, self._positions).long()
            keys = self._tensors.caches[indexer.cache].rows[span.slot]
            ends_group = (positions + 1) % indexer.group == 0
            keys[positions[ends_group] // indexer.group] = _of(span, indexer.keys)[ends_group]

    def _is_selected(self, groups: Tensor, indexer: Indexer[Tensor], span: Span) -> Tensor:
        """Return which keys sparse attention lets each query read, as [queries, keys].

        `groups` has the number of each key's group of tokens. A query reads the groups that the
        indexer scores highest, and its own unfinished one.
        """
        keys = GroupCache(indexer.cache, indexer.group)
        scores = self._index_scores(indexer.queries, indexer.weights, keys, span)
        name = "groups", indexer.cache.layer
        picks = self.choose_best(scores, indexer.budget // indexer.group, name, span)
        own_group = (_of(span, self._positions)[:, None] + 1) // indexer.group
        return _is_among(groups, torch.cat([picks, own_group], 1))

    def _index_scores(
        self, queries: Tensor, weights: Tensor | None, keys: GroupCache, span: Span
    ) -> Tensor:
        """Return the indexer's score of each whole group of tokens, as [queries, groups].

        A score is the sum over heads of weight x relu(query . key), or -inf for a group that ends
        after the query.
        """
        rows, is_visible = self._whole_groups(keys, span)
        by_head = (_of(span, queries) @ rows.T).relu()
        if weights is not None:
            by_head *= _of(span, weights)[..., None]
        return by_head.sum(1).masked_fill(~is_visible, -torch.inf)

    def _whole_groups(self, cache: GroupCache, span: Span) -> tuple[Tensor, Tensor]:
        """Return the cached row of each group of tokens that ends by the span's end, and a mask.

        The mask is [queries, groups], and True where the group ends no later than the query.
        """
        count = (span.position + span.tokens) // cache.group
        rows = self._tensors.caches[cache.key].rows[span.slot, :count].float()
        seen = (_of(span, self._positions)[:, None] + 1) // cache.group
        return rows, torch.arange(count, device=rows.device) < seen

    def choose_best(self, scores: Tensor, count: int, name: tuple[str, int], span: Span) -> Tensor:
        """Return the indices of each query's `count` highest scores, padding short rows with -inf.

        `name` says what is chosen and in which layer. It and `span` are only for a test that
        overrides this method to follow a device's choices.
        """
        missing = max(0, count - scores.shape[1])
        return functional.pad(scores, (0, missing), value=-torch.inf).topk(count).indices

    def pool_groups(self, values: Tensor, gates: Tensor, pooling: Pooling) -> Tensor:
        """Compress [tokens, channels] into a KV row for each group of tokens that may end now.

        A row sums its group's `values`, weighted by a softmax of the logits `gates`. It is zero if
        the group is unfinished. Tokens wait in their slot's ring buffer, as a group may span steps.
        """
        size = pooling.group
        pooled = []
        for span in self._batch.spans:
            ring = self._tensors.caches[pooling.state].rows[span.slot, 0]
            new = _of(span, torch.cat([values, gates], -1))
            groups = group_numbers(span, size)
            rows = [values.new_zeros(values.shape[1] // (1 + pooling.overlaps))] * len(groups)
            for position, token in enumerate(new, span.position):
                ring[position % len(ring)] = token
                if (position + 1) % size == 0:
                    rows[position // size - groups[0]] = self._pooled(ring, position + 1, pooling)
            pooled += rows
        return torch.stack(pooled)

    def _pooled(self, ring: Tensor, end: int, pooling: Pooling) -> Tensor:
        """Return the compressed KV row for the group of tokens that ends before position `end`.

        The row sums the tokens' values, weighted by a softmax of their logits (gates). `ring` holds
        both for recent tokens, by position modulo its length. With `pooling.overlaps`, a row takes
        the second half of this group's channels and the first half of the previous group's.
        """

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
        """Write each span's rows, one for each group of tokens, at those groups' numbers."""
        stored = self._tensors.caches[cache.key].rows
        groups = [group_numbers(span, cache.group) for span in self._batch.spans]
        parts = rows.flatten(1).to(stored.dtype).split_with_sizes([len(each) for each in groups])
        for span, numbers, part in zip(self._batch.spans, groups, parts, strict=True):
            stored[span.slot, self.upload(numbers)] = part

    def pick_groups(
        self, queries: Tensor, weights: Tensor, picking: Picking, candidates: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the numbers of the groups of tokens that each query scores highest, as floats.

        `weights` weigh the indexer's heads. The second result is each query's best blocks of
        groups, if `picking` asks for them. Given such blocks as `candidates`, a query chooses only
        within them.
        """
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
        """Filter each channel of [tokens, channels] by [channels, taps], oldest tap first.

        `state` names the cache that holds the inputs from before this step.
        """

        def step(past: Tensor, token: int) -> tuple[Tensor, Tensor]:
            window = torch.cat([past, x[token, None]])
            return window[1:], (window[::dilation] * taps.T).sum(0)

        return self._scan(state, step)

    def gated_delta(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: CacheKey
    ) -> Tensor:
        """Run the gated delta rule token by token. `g` is the log of the state's decay."""
        q, k = (x.repeat(1, v.shape[1] // x.shape[1], 1) for x in (q, k))

        def step(matrix: Tensor, token: int) -> tuple[Tensor, Tensor]:
            matrix = matrix * g[token, :, None].exp()
            key = k[token, :, None]
            delta = beta[token] * (v[token] - (matrix * key).sum(-1))
            matrix = matrix + delta[..., None] * key
            return matrix, (matrix * q[token, :, None]).sum(-1) / q.shape[-1] ** 0.5

        return self._scan(state, step)

    def _scan(self, key: CacheKey, step: Callable[[Tensor, int], tuple[Tensor, Tensor]]) -> Tensor:
        """Run a recurrence over each sequence's tokens, and return the outputs, stacked.

        `key` names the cached state, and `step` maps a state and a token's index to the next state
        and an output. Drafts leave the cache alone, and the state after each is kept for `accept`.
        """
        cache = self._tensors.caches[key]
        outputs = []
        for span in self._batch.spans:
            state = cache.rows[span.slot, 0]
            cache.drafted[span.slot] = []
            for token in range(span.offset, span.offset + span.tokens):
                state, output = step(state, token)
                outputs.append(output)
                if span.has_drafts:
                    cache.drafted[span.slot].append(state)
            if not span.has_drafts:
                cache.rows[span.slot, 0] = state
        return torch.stack(outputs)


def group_numbers(span: Span, size: int) -> NDArray[np.int64]:
    """Return the numbers of the groups of `size` tokens that may end within the span."""
    return span.position // size + np.arange(math.ceil(span.tokens / size))


def _is_among(numbers: Tensor, chosen: Tensor) -> Tensor:
    """Return whether each of the numbers is in each row of `chosen`, as [rows, numbers]."""
    return torch.stack([torch.isin(numbers, row.long()) for row in chosen])


def _block_scores(scores: Tensor, block: int) -> Tensor:
    """Return the highest score in each run of `block` columns, as [queries, blocks].

    The last block in which a query has a finite score gets infinity, so it is always picked.
    """
    padded = functional.pad(scores, (0, block - scores.shape[1] % block), value=-torch.inf)
    best = padded.view(len(scores), -1, block).amax(2)
    newest = (best.isfinite().sum(1, keepdim=True) - 1).clamp(min=0)
    return best.scatter(1, newest, torch.inf)


def _of(span: Span, x: Tensor) -> Tensor:
    """Return the rows of a batch's tensor that belong to one span."""
    return x[span.offset : span.offset + span.tokens]


def _append(cache: TorchCache, new: Tensor, span: Span) -> Tensor:
    """Store a span's new rows in its slot's cache, and return all the rows up to its end."""
    rows = cache.rows[span.slot, : span.position + span.tokens]
    rows[span.position :] = new
    return rows


def _slide(cache: TorchCache, new: Tensor, span: Span) -> Tensor:
    """Move a sliding window's cache on, and return its earlier rows followed by the new ones.

    Drafts leave the cache alone, and the window after each is kept for `accept`.
    """
    window = cache.rows[span.slot, 0]
    rows = torch.cat([window, new.to(window.dtype)])
    if span.has_drafts:
        cache.drafted[span.slot] = [rows[n + 1 :][: len(window)] for n in range(span.tokens)]
    else:
        window[:] = rows[span.tokens :]
    return rows
