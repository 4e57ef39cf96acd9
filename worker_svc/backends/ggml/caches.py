"""Layers' caches on a device, with a tensor for each slot."""

from collections.abc import Mapping

import numpy as np

from evener.ggml import Type, lib
from evener.models.cache_spec import (
    CacheKey,
    CacheSpec,
    IndexCache,
    TokenCache,
    WindowCache,
    rows_for,
)
from evener.planning.memory import KvFormat, stored_kv_format, window_rows
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.tensor import PlacedTensor, TensorLayout, floats
from worker_svc.backends.interface import Bytes

_KV_TYPES = {"f32": Type.F32, "f16": Type.F16, "int8": Type.Q8_0}


class GgmlCache:
    """A slot's rows lie in one plane, or are cut into a plane for each head."""

    def __init__(
        self, device: GgmlDevice, slots: list[list[PlacedTensor]], rows: int, planes: int
    ) -> None:
        self._device, self._rows = device, rows
        self.slots = [tensors[0] for tensors in slots]
        # Of a recurrent state: what each token of a row with drafts would feed it.
        self.pending_updates = [tensors[1:] for tensors in slots]
        self._row_bytes = self.slots[0].layout.nbytes // (planes * rows)
        plane = TensorLayout(Type.I8, (rows, self._row_bytes))
        self._planes = [
            [slot.alias(plane, index * plane.nbytes) for index in range(planes)]
            for slot in self.slots
        ]

    def read(self, slot: int, rows: int) -> Bytes:
        parts = (self._device.read(plane, rows * self._row_bytes) for plane in self._planes[slot])
        return np.hstack([part.reshape(rows, self._row_bytes) for part in parts])

    def write(self, slot: int, rows: Bytes) -> None:
        planes = self._planes[slot]
        for plane, part in zip(planes, np.hsplit(rows, len(planes)), strict=True):
            self._device.write(plane, part)

    def copy(self, source: int, target: int, rows: int) -> None:
        if rows:
            prefix = TensorLayout(Type.I8, (rows, self._row_bytes))
            self._device.synchronize()  # this copy, like the fill below, is not on the stream
            for planes in zip(self._planes[source], self._planes[target], strict=True):
                both = [plane.alias(prefix) for plane in planes]
                lib.backend_tensor_copy(both[0].pointer, both[1].pointer)

    def zero(self, slot: int, first_row: int = 0) -> None:
        start, nbytes = first_row * self._row_bytes, (self._rows - first_row) * self._row_bytes
        self._device.synchronize()
        for plane in self._planes[slot]:
            lib.backend_tensor_memset(plane.pointer, 0, start, nbytes)


def allocate_caches(
    device: GgmlDevice,
    specs: Mapping[CacheKey, CacheSpec],
    *,
    slots: int,
    capacity: int,
    kv: KvFormat,
    drafts: int,
) -> dict[CacheKey, GgmlCache]:
    # The CPU attends one head at a time, nearly twice as fast if that head's rows are adjacent.
    # Cards' kernels and sparse attention's gathers want all of a token's heads together.
    is_sparse = any(isinstance(spec, IndexCache) for spec in specs.values())
    by_head = not (device.is_card or is_sparse)

    def layouts(spec: CacheSpec) -> list[TensorLayout]:
        """Of one slot."""
        if isinstance(spec, TokenCache):
            kind = _KV_TYPES[stored_kv_format(kv, spec.head_dim)]
            shape = (spec.heads, capacity, spec.head_dim) if by_head else (capacity, spec.width)
            return [TensorLayout(kind, shape)]
        if isinstance(spec, WindowCache):
            kind = _KV_TYPES[stored_kv_format(kv, spec.head_dim)]
            return [TensorLayout(kind, (window_rows(spec.tokens, capacity, drafts), spec.width))]
        if isinstance(spec, IndexCache):
            return [floats(rows_for(spec, capacity), spec.width)]
        pending = [floats(drafts + 1, *shape) for shape in spec.update_shapes] if drafts else []
        return [floats(*spec.shape), *pending]

    wanted = [layout for spec in specs.values() for layout in layouts(spec) * slots]
    tensors, caches = iter(device.allocate_tensors(wanted)), {}
    for key, spec in specs.items():
        by_slot = [[next(tensors) for _ in layouts(spec)] for _ in range(slots)]
        rows = rows_for(spec, capacity) if isinstance(spec, TokenCache | IndexCache) else 1
        planes = spec.heads if by_head and isinstance(spec, TokenCache) else 1
        caches[key] = GgmlCache(device, by_slot, rows, planes)
    return caches
