"""Pooling turns each group of tokens into one row, even if the group spans two steps."""

import math

import numpy as np
from numpy.typing import NDArray

from evener.models.ops import Pooling
from worker_svc.backends.batch import Span
from worker_svc.backends.ggml.attention import rows_of
from worker_svc.backends.ggml.cache_access import CacheAccess, Positions, group_numbers
from worker_svc.backends.ggml.graph import Node
from worker_svc.backends.ggml.tensor import floats, ints


class PoolingBuilder(CacheAccess):
    def __call__(self, values: Node, gates: Node, pooling: Pooling, bias: Node | None) -> Node:
        """Compress [tokens, channels] into a KV row for each group of tokens that may end now.

        A row is the weighted sum of its group's `values`. In each channel, the weights are the
        softmax of `gates`, the tokens' logits, plus a `bias` of [tokens of a group, channels].
        """
        graph = self._graph
        both = graph.concat([values, gates], 1)
        pooled = []
        for span in self._batch.spans:
            values, gates = self._members(rows_of(span, both), pooling, span)
            if bias:
                gates += bias.reshape(*gates.shape[1:])
            if pooling.overlaps and not span.kv_start:
                gates += self._first_group_mask(pooling, span)
            weights = graph.op("soft_max", gates.swap_axes(1, 2).contiguous())
            sums = graph.op("sum_rows", weights * values.swap_axes(1, 2).contiguous())
            pooled.append(sums.reshape(*sums.shape[:2]))
        return graph.concat(pooled)

    def _members(self, new: Node, pooling: Pooling, span: Span) -> tuple[Node, Node]:
        """Gather the inputs of each compressed KV row, as two of [rows, member tokens, width].

        A compressed row is a weighted sum over a group of consecutive tokens. The first result has
        the values to sum, and the second the logits of their weights, which are called gates.

        `new` has both for this step's tokens, side by side. It is stored in the slot's ring buffer,
        which supplies the earlier tokens. With `pooling.overlaps`, a row also sums the previous
        group's tokens. Each token then has two halves of channels, one for each row that it joins,
        and the members alternate between the previous group's and the row's own.
        """
        graph = self._graph
        ring = self._cache(pooling.state, span)
        ring_rows = ring.shape[0]
        is_in_ring = self._batch.is_decode
        if is_in_ring:
            source = self._fill_ring(pooling.state, new, span)
        else:
            source = graph.concat([ring, new])
            # Written from the copy, so that no back end can move this before the ring is read.
            self._fill_ring(pooling.state, source.narrow(0, ring_rows, span.tokens), span)
        halves = 2 if pooling.overlaps else 1
        groups = math.ceil(span.tokens / pooling.group)
        members = pooling.group * halves

        def pieces(at: Positions) -> Positions:
            """Return the rows to gather from `source`: all members' values, then all their gates.

            `source` is viewed with 2 x `halves` rows for each token, those of its values first.
            """
            positions = np.clip(_member_positions(at, pooling), 0, at[-1])
            rows = positions % ring_rows
            if not is_in_ring:
                rows = np.where(positions < at[0], rows, ring_rows + positions - at[0])
            of_values = 2 * halves * rows + np.arange(halves)
            return np.stack([of_values, of_values + halves]).astype(np.int32).ravel()

        name = "members", pooling.group, halves
        ids = self._by_position(name, span, ints(2 * groups * members), pieces)
        width = new.shape[1] // (2 * halves)
        gathered = graph.op("get_rows", source.reshape(-1, width), ids).reshape(-1, members, width)
        return gathered.narrow(0, 0, groups), gathered.narrow(0, groups, groups)

    def _first_group_mask(self, pooling: Pooling, span: Span) -> Node:
        """Return a mask to add to the logits by which tokens are weighted in compressed KV rows.

        It is [rows, member tokens, 1]. Each row sums its own group of tokens and the one before.
        The first row has no previous group, so those members get -inf.
        """

        def mask(at: Positions) -> NDArray[np.float32]:
            return np.where(_member_positions(at, pooling) < 0, np.float32(-np.inf), np.float32(0))

        layout = floats(math.ceil(span.tokens / pooling.group), 2 * pooling.group, 1)
        return self._by_position(("first group", pooling.group), span, layout, mask)


def _member_positions(at: Positions, pooling: Pooling) -> NDArray[np.int64]:
    """Return the token positions summed into each compressed KV row that may end among `at`.

    `at` are consecutive positions. The shape is [rows, tokens of a group, 1]. Where a row also sums
    the previous group, the last axis has two entries: that group's position, and the row's own.
    """
    shifts = [-1, 0] if pooling.overlaps else [0]
    groups = group_numbers(at, pooling.group)[:, None, None] + np.array(shifts)
    return np.asarray(groups * pooling.group + np.arange(pooling.group)[:, None])
