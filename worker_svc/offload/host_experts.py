"""One layer's experts as the host holds them: mapped from their file, in their block formats."""

from typing import NamedTuple

from evener.checkpoint.gguf_file import StoredTensor
from evener.models.ops import ExpertWeights
from worker_svc.backends.ggml.device import GgmlDevice, wrap
from worker_svc.backends.ggml.tensor import TensorLayout, unplaced
from worker_svc.backends.ggml.weights import layout_of
from worker_svc.backends.storage import map_bytes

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
    def __init__(self, stored: ExpertWeights[StoredTensor]) -> None:
        self.count = stored.down.shape[0]
        self.rows = [map_bytes(part).reshape(self.count, -1) for part in stored]  # an expert a row
        self.expert_bytes = sum(rows.shape[1] for rows in self.rows)
        self._layouts = [layout_of(part) for part in stored]
        self.stack = stored.like(map(wrap, self.rows, self._layouts))
        # Layers of one format can share a stack on the device.
        self.format = repr((tuple(stored.parts), self.layouts(1)))
        self._packed: dict[tuple[GgmlDevice, int], list[Packed]] = {}

    def layouts(self, slots: int) -> tuple[TensorLayout, ...]:
        """Of each part, for this many experts."""
        return tuple(TensorLayout(kind, (slots, *shape[1:])) for kind, shape in self._layouts)

    def packed(self, device: GgmlDevice, slots: int) -> list[Packed]:
        """A stack of this many experts, with its parts one after another."""
        if (key := (device, slots)) not in self._packed:
            places, start = self._packed.setdefault(key, []), 0
            for layout in self.layouts(slots):
                end = start + device.footprint(unplaced(layout))
                places.append(Packed(layout, start, start + layout.nbytes, end))
                start = end
        return self._packed[key]
