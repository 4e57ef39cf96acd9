"""One layer's experts as the host holds them: mapped from their file, in their block formats."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from evener.checkpoint.gguf_file import StoredTensor
from evener.models.ops import ExpertWeights
from worker_svc.backends.ggml.device import GgmlDevice, wrap
from worker_svc.backends.ggml.tensor import PlacedTensor, TensorLayout, unplaced
from worker_svc.backends.ggml.weights import layout_of
from worker_svc.backends.storage import map_bytes
from worker_svc.offload.uploader import Part

MOST_GUARD_BYTES = 3 * 4096  # in one stack


class Packed(NamedTuple):
    """Where one part of a stack lies in a device's buffer, in bytes.

    Kernels read on into the guard, so it must be zeroed: another format's bytes could be NaN.
    """

    layout: TensorLayout
    start: int
    guard: int
    end: int


class HostExperts:
    def __init__(self, stored: ExpertWeights[StoredTensor], device: GgmlDevice) -> None:
        self._device, self.count = device, stored.down.shape[0]
        self.rows = [map_bytes(part).reshape(self.count, -1) for part in stored]  # an expert a row
        self.expert_bytes = sum(rows.shape[1] for rows in self.rows)
        self.nbytes = self.count * self.expert_bytes
        self._layouts = [layout_of(part) for part in stored]
        self.stack = stored.like(map(wrap, self.rows, self._layouts))
        # Layers of one format can share a stack on the device.
        self.format = repr((tuple(stored.parts), self.layouts(1)))
        self.is_pinned = False
        self._zeros = device.allocate_pinned(MOST_GUARD_BYTES)
        self._zeros.fill(0)
        self._packed: dict[int, list[Packed]] = {}

    def pin(self) -> bool:
        """If the device can. It then copies experts with no help from the host's CPU."""
        self.is_pinned = all(map(self._device.pin, self.rows))
        return self.is_pinned

    def layouts(self, slots: int) -> tuple[TensorLayout, ...]:
        """Of each part, for this many experts."""
        return tuple(TensorLayout(kind, (slots, *shape[1:])) for kind, shape in self._layouts)

    def packed(self, slots: int) -> list[Packed]:
        """A stack of this many experts, with its parts one after another."""
        if slots not in self._packed:
            places, start = self._packed.setdefault(slots, []), 0
            for layout in self.layouts(slots):
                end = start + self._device.footprint(unplaced(layout))
                places.append(Packed(layout, start, start + layout.nbytes, end))
                start = end
        return self._packed[slots]

    def parts(self, bay: PlacedTensor, experts: Sequence[int]) -> Iterator[Part]:
        """What makes `bay` a packed stack of these experts."""
        for (_, start, guard, end), rows in zip(self.packed(len(experts)), self.rows, strict=True):
            yield Part(bay, start, rows, experts)
            if end > guard:
                yield Part(bay, guard, self._zeros[: end - guard])

    def stack_in(self, bay: PlacedTensor, slots: int) -> ExpertWeights[PlacedTensor]:
        return self.stack.like(bay.alias(x.layout, x.start) for x in self.packed(slots))
