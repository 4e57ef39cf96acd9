"""These classes describe one layer's experts in the model's file, and hold them in RAM."""

import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Self

import numpy as np

from evener.checkpoint.gguf_file import StoredTensor
from evener.models.ops import ExpertWeights
from worker_svc.backends.disk import BLOCK_BYTES, Read, placed_like
from worker_svc.backends.ggml.device import GgmlDevice, wrap
from worker_svc.backends.ggml.tensor import TensorLayout, unplaced
from worker_svc.backends.interface import Bytes


class StoredExperts:
    """This class describes one layer's experts in the file. Each matrix or bias is a *part*."""

    def __init__(self, parts: ExpertWeights[StoredTensor], device: GgmlDevice) -> None:
        """Describe a layer's experts from `parts`, its stacked matrices and biases in the file."""
        self._device = device
        self.parts = parts
        self.count = parts.down.shape[0]
        self.part_bytes = [part.nbytes // self.count for part in parts]  # of one expert
        self.expert_bytes = sum(self.part_bytes)
        self.format = repr((tuple(parts.parts), self.layouts(1)))  # equal ones can share a stack
        self.identity = identity(parts)

    def layouts(self, slots: int) -> list[TensorLayout]:
        """Return the type and shape of each matrix or bias, in a stack of so many experts."""
        return [TensorLayout(part.format.id, (slots, *part.shape[1:])) for part in self.parts]

    def host_bytes(self, slots: int) -> int:
        """Return the RAM that so many experts take, with room to align each part for direct I/O."""
        return slots * self.expert_bytes + len(self.part_bytes) * BLOCK_BYTES

    def footprints(self, slots: int) -> list[int]:
        """Return the device memory of each matrix or bias of so many experts, with its padding."""
        return [self._device.footprint(unplaced(layout)) for layout in self.layouts(slots)]


class HostStack:
    """A host stack has slots in RAM for one layer's experts, for the CPU or a card to read."""

    def __init__(
        self, stored: StoredExperts, arrays: Sequence[Bytes], is_pinned: bool, is_ordinary: bool
    ) -> None:
        """`is_ordinary` says that no driver allocated the arrays, so direct I/O can fill them."""
        self.stored = stored
        self.is_pinned = is_pinned
        self._is_ordinary = is_ordinary
        self.slots = len(arrays[0]) // stored.part_bytes[0]
        self.nbytes = self.slots * stored.expert_bytes
        self.rows = [array.reshape(self.slots, -1) for array in arrays]  # each is [slots, bytes]
        self.addresses = [array.ctypes.data for array in arrays]
        read_only = (np.broadcast_to(array, array.shape) for array in arrays)
        self.weights = stored.parts.like(map(wrap, read_only, stored.layouts(self.slots)))

    @classmethod
    def allocate(cls, device: GgmlDevice, stored: StoredExperts, slots: int) -> Self:
        """Return an empty stack, in pinned memory if it is for a card whose driver allows that."""
        if not device.is_card:
            return cls.within(np.empty(stored.host_bytes(slots), np.uint8), stored, slots)
        parts = [device.try_allocate_pinned(slots * nbytes) for nbytes in stored.part_bytes]
        arrays, are_pinned = zip(*parts, strict=True)
        return cls(stored, arrays, all(are_pinned), is_ordinary=False)

    @classmethod
    def within(cls, memory: Bytes, stored: StoredExperts, slots: int) -> Self:
        """Return a stack in ordinary memory of at least `stored.host_bytes(slots)`."""
        arrays = []
        for part, nbytes in zip(stored.parts, stored.part_bytes, strict=True):
            arrays.append(placed_like(memory, part.offset, slots * nbytes))
            memory = memory[slots * nbytes + BLOCK_BYTES :]
        return cls(stored, arrays, is_pinned=False, is_ordinary=True)

    def copy(self, slot: int, target: Self, target_slot: int) -> None:
        for rows, target_rows in zip(self.rows, target.rows, strict=True):
            target_rows[target_slot] = rows[slot]

    def reads(self, experts: Iterable[int], slots: Iterable[int]) -> Iterator[Read]:
        """Yield the reads that put these experts in these slots."""
        for (expert, slot), count in runs(zip(experts, slots, strict=True)):
            for part, rows in zip(self.stored.parts, self.rows, strict=True):
                offset = part.offset + expert * rows.shape[1]
                yield Read(
                    part.file, offset, rows[slot : slot + count].reshape(-1), self._is_ordinary
                )


# The stacks that hold all of a layer's experts, by its `identity`. They can outlast their stage.
WholeStacks = dict[Hashable, HostStack]


def identity(parts: ExpertWeights[StoredTensor]) -> Hashable:
    """Return what is equal for two layers only if they are the same bytes of the same file."""
    statuses = ((os.fstat(part.file.descriptor), part) for part in parts)
    return tuple(
        (x.st_dev, x.st_ino, x.st_mtime_ns, part.offset, part.shape) for x, part in statuses
    )


def runs(moves: Iterable[tuple[int, int]]) -> Iterator[tuple[tuple[int, int], int]]:
    """Group (source, target) moves into runs in which both rise by one.

    Yield each run's first move and its length.
    """
    first = 0, 0
    count = 0
    for move in moves:
        if move != (first[0] + count, first[1] + count):
            if count:
                yield first, count
            first = move
            count = 0
        count += 1
    if count:
        yield first, count
