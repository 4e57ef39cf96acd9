"""Where a stage's experts are on the host, and how they are copied to a stack on its card."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from evener.checkpoint.gguf_file import StoredTensor
from evener.models.ops import ExpertWeights
from worker_svc.backends.ggml.device import Copy, GgmlDevice, wrap
from worker_svc.backends.ggml.tensor import Region, TensorLayout, unplaced
from worker_svc.backends.ggml.uploader import Upload, Uploader
from worker_svc.backends.ggml.weights import layout_of
from worker_svc.backends.storage import map_bytes
from worker_svc.meter import Meter

_MAX_GUARD_BYTES = 4096


class HostExperts:
    """These are one layer's experts, mapped from their file in their own block formats."""

    def __init__(self, stored: ExpertWeights[StoredTensor], card: GgmlDevice) -> None:
        self._card = card
        self.arrays = [map_bytes(part) for part in stored]
        self.weights = stored.like(map(wrap, self.arrays, map(layout_of, stored)))
        self.count = stored.down.shape[0]
        self.part_bytes = [array.nbytes // self.count for array in self.arrays]  # of one expert
        self.expert_bytes = sum(self.part_bytes)
        self.format = repr((tuple(stored.parts), self.layouts(1)))  # equal ones can share a stack
        self.addresses = [array.ctypes.data for array in self.arrays]

    def layouts(self, slots: int) -> list[TensorLayout]:
        return [TensorLayout(part.layout.type, (slots, *part.shape[1:])) for part in self.weights]

    def footprints(self, slots: int) -> list[int]:
        """Return the card's memory that each part of a stack takes, with its guard."""
        return [self._card.footprint(unplaced(layout)) for layout in self.layouts(slots)]


class Stack:
    """It has slots for experts of one format, with each part in a region of the card's memory.

    CUDA zeroes a matrix's guard as the matrix is made, so make stacks before their memory is used.
    """

    def __init__(self, host: HostExperts, slots: int, regions: Sequence[Region]) -> None:
        self.slots = slots
        self.regions = regions
        self.weights = host.weights.like(map(Region.tensor, regions, host.layouts(slots)))
        self.raw = [region.as_bytes() for region in regions]  # each part, with its guard


class Source:
    """It holds all of a stage's experts on the host, and the link over which they leave it."""

    def __init__(
        self,
        stored: Iterable[ExpertWeights[StoredTensor]],
        uploader: Uploader,
        meter: Meter,
        may_pin: bool,
    ) -> None:
        self.card = card = uploader.card
        self.meter = meter
        self.layers = [HostExperts(each, card) for each in stored]
        self.is_pinned = may_pin and card.pin([x for layer in self.layers for x in layer.arrays])
        self.uploader = uploader
        self._zeros = card.allocate_pinned(_MAX_GUARD_BYTES)
        self._zeros.fill(0)

    def upload(self, copies: Iterable[Copy]) -> Upload:
        return self.uploader.send(copies, self.is_pinned, self.meter)

    def copies(self, stack: Stack, placed: Iterable[tuple[int, int, int]]) -> Iterator[Copy]:
        """Yield the copies for each (layer, expert, slot). Neighbours share one."""
        for (layer, _, _), run in itertools.groupby(enumerate(placed), _run_of):
            (_, (_, expert, slot)), *others = run
            host = self.layers[layer]
            for part, start, size in zip(stack.raw, host.addresses, host.part_bytes, strict=True):
                yield Copy(part, slot * size, start + expert * size, (1 + len(others)) * size)

    def copies_with_guard(
        self, stack: Stack, layer: int, experts: Sequence[int], first_slot: int = 0
    ) -> Iterator[Copy]:
        """Yield the copies that put these experts in consecutive slots, with zeros after them.

        Kernels read on past the last slot, where another format's bytes could be NaN.
        """
        placed = ((layer, expert, slot) for slot, expert in enumerate(experts, first_slot))
        yield from self.copies(stack, placed)
        end = first_slot + len(experts)
        for target, nbytes in zip(stack.raw, self.layers[layer].part_bytes, strict=True):
            if guard_bytes := target.shape[0] - stack.slots * nbytes:
                yield Copy(target, end * nbytes, self._zeros.ctypes.data, guard_bytes)

    def stacks_in(self, region: Region, slots: Sequence[int]) -> list[Stack]:
        """Return a stack for each layer, with that layer's number of slots, all in one region."""
        by_format = {host.format: (host, n) for host, n in zip(self.layers, slots, strict=True)}
        stacks = {
            key: Stack(host, count, region.split(host.footprints(count)))
            for key, (host, count) in by_format.items()
        }
        return [stacks[host.format] for host in self.layers]


def _run_of(numbered: tuple[int, tuple[int, int, int]]) -> tuple[int, int, int]:
    """Return a key that stays the same while the expert and the slot both rise by one."""
    index, (layer, expert, slot) = numbered
    return layer, expert - index, slot - index
