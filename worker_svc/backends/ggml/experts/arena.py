"""The expert cache and a prefill's buffers lie over the same memory, so that neither ever moves.

A *loan* is a region that a prefill may borrow. Any pool that lies under it is then empty.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from evener.planning import memory
from evener.planning.model_shape import ModelShape
from evener.planning.prefill_layout import prefill_layout
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.experts.source import ExpertSource
from worker_svc.backends.ggml.tensor import Region


@dataclass(frozen=True)
class ExpertBudget:
    shape: ModelShape
    chunk: int
    capacity: int  # of a slot, in tokens
    kv: memory.KvFormat
    kv_resident: int
    max_decode_tokens: int
    link_gbps: float  # as it was probed
    pcie_frac: float | None
    cache_bytes: int
    room_bytes: int  # for the cache and a prefill's buffers together
    ram_bytes: int  # for experts on the host
    spare_bytes: int  # beside the room, for prefills that are too short to borrow

    def workspace_bytes(self, tokens: int, kv_tokens: int) -> int:
        """Return the scratch memory of a layer's graph of `tokens`, at a depth of `kv_tokens`."""
        is_kv_on_host = bool(memory.resident_tokens(self.capacity, self.kv_resident))
        return memory.workspace_bytes(self.shape, tokens, kv_tokens, self.kv, is_kv_on_host)


class Loans(NamedTuple):
    workspace: Region
    residual: Region
    overtaking_residual: Region
    routed: Region  # the experts' inputs and outputs, for a large prefill with no staging stack
    staging: list[Region]

    def overlaps(self, region: Region) -> bool:
        """Return whether this region of the card overlaps any buffer that a prefill may borrow."""
        *others, staging = self
        return any(map(region.overlaps, [*others, *staging]))


def plan_loans(source: ExpertSource, budget: ExpertBudget) -> tuple[int, list[int]]:
    """Return the most tokens of one prefill graph, and the size of each buffer in `Loans`.

    The sizes are in bytes: a graph's scratch, two prefills' residual streams, the experts' inputs
    and outputs, and up to three buffers for a whole layer's experts. The planner expects this same
    layout.
    """
    shape = budget.shape
    stack_bytes = max(sum(layer.footprints(layer.count)) for layer in source.layers)

    def fits(loan_bytes: int) -> bool:  # in a buffer that may also hold the end of a pool's part
        return source.card.takes_tensor(loan_bytes + stack_bytes // 2)

    is_int32 = not any(nbytes % 4 for layer in source.layers for nbytes in layer.part_bytes)
    layout = prefill_layout(
        *(shape, budget.chunk, budget.capacity, budget.kv, budget.kv_resident),
        room_bytes=budget.room_bytes if is_int32 and fits(stack_bytes) else 0,
        expert_bytes=sum(layer.count * layer.expert_bytes for layer in source.layers),
        link_gbps=budget.link_gbps,
        cache_bytes=budget.cache_bytes,
        allows_tile=lambda tile: fits(budget.workspace_bytes(tile, budget.capacity)),
    )
    tile = int(layout.tile_tokens)
    stacks = int(layout.staging_stacks)
    if stacks == 2 and layout.buffer_bytes + stack_bytes <= budget.room_bytes:
        stacks += 1  # for uneven layers, or for a prefill that overtakes another
    token_bytes = memory.hand_off_bytes_per_token(shape)
    sizes = [
        budget.workspace_bytes(tile, budget.capacity),
        budget.chunk * token_bytes,
        min(budget.chunk, memory.MAX_OVERTAKING_TOKENS) * token_bytes,
        memory.routed_bytes(shape, min(tile, memory.TILE_TOKENS)),
        *[stack_bytes] * stacks,
    ]
    return tile, [source.card.aligned(nbytes) for nbytes in sizes]


class ArenaPlan:
    """The pools' parts cover the loans from the last one back, all but `bare_bytes` of them.

    loans  | workspace | residuals | routed | staging | staging |
    pools  |   bare       |  part  |  part  |  part |  part  |  part  |  part  |
    """

    def __init__(
        self, card: GgmlDevice, loan_sizes: list[int], part_sizes: list[int], bare_bytes: int
    ) -> None:
        """Lay the pools' matrices, of `part_sizes`, over a prefill's buffers, of `loan_sizes`.

        The first `bare_bytes` of those buffers overlap no pool, so using them evicts nothing.
        """
        self._card = card
        self.buffer_sizes: list[int] = []
        self._loans = self._add_buffers(loan_sizes)
        self._parts = []
        unplaced = deque(part_sizes)
        to_cover = card.aligned(sum(loan_sizes) - bare_bytes)
        for buffer, nbytes in reversed(list(enumerate(self.buffer_sizes))):
            offset = nbytes - min(max(to_cover, 0), nbytes)
            to_cover -= nbytes
            while unplaced and offset < nbytes:
                self._parts.append((buffer, offset, unplaced[0]))
                offset += unplaced.popleft()
            self.buffer_sizes[buffer] = max(nbytes, offset)
        self._parts += self._add_buffers(list(unplaced))

    def allocate(self) -> tuple[Loans, list[Region]]:
        """Return the regions that prefills borrow, and the pools' regions that overlap them."""
        buffers = [self._card.allocate(nbytes) for nbytes in self.buffer_sizes]
        loans = [Region(buffers[buffer], offset, size) for buffer, offset, size in self._loans]
        parts = [Region(buffers[buffer], offset, size) for buffer, offset, size in self._parts]
        workspace, residual, overtaking_residual, routed, *staging = loans
        return Loans(workspace, residual, overtaking_residual, routed, staging), parts

    def _add_buffers(self, sizes: Sequence[int]) -> list[tuple[int, int, int]]:
        """Pack regions of these sizes into new buffers, and return each (buffer, offset, size)."""
        places = []
        for group in self._card.group_into_buffers(sizes):
            spans = itertools.pairwise(itertools.accumulate(group, initial=0))
            places += [(len(self.buffer_sizes), start, end - start) for start, end in spans]
            self.buffer_sizes.append(sum(group))
        return places
