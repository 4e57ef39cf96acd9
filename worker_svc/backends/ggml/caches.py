"""A layer's cache on a device is a tensor for each slot, or extents of one tensor."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from evener.ggml import Type, lib
from evener.models.cache_spec import IndexCache, TokenCache, rows_for
from worker_svc.backends.batch import Span
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.graph import Graph, Node
from worker_svc.backends.ggml.tensor import PlacedTensor, TensorLayout
from worker_svc.backends.interface import Bytes


class _Extent(NamedTuple):
    tensor: PlacedTensor
    start: int  # in rows
    rows: int


class GgmlCache:
    """A slot's rows lie in one plane, or are cut into a plane for each head."""

    def __init__(
        self,
        device: GgmlDevice,
        tensors: Sequence[PlacedTensor],
        rows: int,  # of each tensor
        planes: int = 1,
        # By slot, what each token of a row with drafts would feed a recurrent state.
        pending_updates: Sequence[Sequence[PlacedTensor]] = (),
    ) -> None:
        """Wrap one tensor for each slot as a cache.

        `planes` is the number of heads if each head's rows are stored together, and otherwise 1.
        """
        self.tensors = tensors
        self.pending_updates = pending_updates
        self.row_bytes = tensors[0].layout.nbytes // rows
        self._device = device
        self._plane_count = planes
        self._extents = [_Extent(tensor, 0, rows) for tensor in tensors]

    def node(self, graph: Graph, span: Span) -> Node:
        """Return the slot's whole cache, as [rows, width] or [heads, rows, head_dim]."""
        return graph.lift(self.tensors[span.slot])

    def read(self, slot: int, rows: int, first_row: int = 0) -> Bytes:
        """Return a copy of `rows` of the slot's rows, as [rows, row_bytes]."""
        planes = self._planes(slot, rows, first_row)
        return np.hstack([self._device.read(x, x.layout.nbytes).reshape(x.shape) for x in planes])

    def write(self, slot: int, rows: Bytes, first_row: int = 0) -> None:
        """Overwrite the slot's rows from `first_row` on with `rows`, of [rows, row_bytes]."""
        planes = self._planes(slot, len(rows), first_row)
        for plane, part in zip(planes, np.hsplit(rows, len(planes)), strict=True):
            self._device.write(plane, part)

    def copy(self, source: int, target: int, rows: int) -> None:
        """Copy the first `rows` rows of slot `source` to slot `target`, on the device."""
        if rows:
            self._device.synchronize()  # this copy is not on the stream
            for planes in zip(self._planes(source, rows), self._planes(target, rows), strict=True):
                lib.backend_tensor_copy(planes[0].pointer, planes[1].pointer)

    def zero(self, slot: int, first_row: int = 0) -> None:
        """Clear the slot's rows from `first_row` on."""
        if (rows := self._extents[slot].rows - first_row) > 0:
            for plane in self._planes(slot, rows, first_row):
                self._device.zero(plane)

    def _planes(self, slot: int, rows: int, first_row: int = 0) -> list[PlacedTensor]:
        """Return views of these rows of the slot, as [rows, bytes].

        There is one view for each head if each head's rows are stored together, and otherwise one.
        """
        tensor, start, length = self._extents[slot]
        count = self._plane_count
        width = self.row_bytes // count
        offsets = (start * self.row_bytes + (n * length + first_row) * width for n in range(count))
        return [tensor.alias(TensorLayout(Type.I8, (rows, width)), offset) for offset in offsets]


class PooledCache(GgmlCache):
    """The slots share one tensor of [the pool's rows, width], with their extents in order."""

    def __init__(
        self,
        device: GgmlDevice,
        tensor: PlacedTensor,
        spec: TokenCache | IndexCache,
        extents: Sequence[int],  # in tokens
        planes: int = 1,
    ) -> None:
        """Share one tensor out among the slots, each of which gets its `extents` entry of tokens.

        `planes` is the number of heads if each head's rows are stored together, and otherwise 1.
        """
        super().__init__(device, [tensor], tensor.shape[0], planes)
        self._spec = spec
        self._lay_out(extents)

    def node(self, graph: Graph, span: Span) -> Node:
        """Return the slot's part of the tensor, as [rows, width] or [heads, rows, head_dim]."""
        tensor, start, rows = self._extents[span.slot]
        own = graph.lift(tensor).narrow(0, start, rows)
        return own.reshape(self._plane_count, rows, -1) if self._plane_count > 1 else own

    def rearrange(self, extents: Sequence[int], kept: Sequence[int]) -> None:
        """Share the tensor out anew, so that each slot has room for its `extents` entry of tokens.

        A slot's first `kept[slot]` tokens move with it, and the rest of its rows are zeroed.
        """
        rows = [rows_for(self._spec, tokens) for tokens in kept]

        def planes() -> list[PlacedTensor]:
            """Return views of all the rows to keep, where the current layout puts them."""
            return [x for slot, n in enumerate(rows) if n for x in self._planes(slot, n)]

        sources = planes()
        self._lay_out(extents)
        moves = list(zip(sources, planes(), strict=True))
        self._device.synchronize()
        # The planes keep their order, so in this one none lands on another that has yet to move.
        leftward = [(old, new) for old, new in moves if new.offset < old.offset]
        rightward = [(old, new) for old, new in moves if new.offset > old.offset]
        for old, new in [*leftward, *reversed(rightward)]:
            _move(old, new)
        for slot, count in enumerate(rows):
            self.zero(slot, count)  # what lies there was another slot's, and may be NaN

    def _lay_out(self, extents: Sequence[int]) -> None:
        """Assign the slots consecutive runs of rows, for `extents` tokens each. No data moves."""
        rows = [rows_for(self._spec, tokens) for tokens in extents]
        starts = itertools.accumulate(rows, initial=0)
        self._extents = [_Extent(self.tensors[0], *x) for x in zip(starts, rows, strict=False)]


def _move(source: PlacedTensor, target: PlacedTensor) -> None:
    """Move bytes within one buffer, in pieces that do not overlap their copies."""
    nbytes = source.layout.nbytes
    distance = target.offset - source.offset
    starts = range(0, nbytes, abs(distance))
    for start in reversed(starts) if distance > 0 else starts:
        piece = TensorLayout(Type.I8, (min(abs(distance), nbytes - start),))
        old = source.alias(piece, start)
        new = target.alias(piece, start)
        lib.backend_tensor_copy(old.pointer, new.pointer)
