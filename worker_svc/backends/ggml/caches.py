"""Layers' caches on a device, with a tensor for each slot."""

from collections.abc import Mapping

from evener.ggml import Type, lib
from evener.models.cache_spec import CacheKey, CacheSpec, IndexCache, TokenCache, rows_for
from evener.planning.memory import KvFormat, stored_kv_format
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.tensor import PlacedTensor, TensorLayout, floats
from worker_svc.backends.interface import Bytes

_KV_TYPES = {"f32": Type.F32, "f16": Type.F16, "int8": Type.Q8_0}


class GgmlCache:
    def __init__(self, device: GgmlDevice, slots: list[list[PlacedTensor]], rows: int) -> None:
        self._device, self._rows = device, rows
        self.slots = [tensors[0] for tensors in slots]
        # Of a recurrent state: what each token of a row with drafts would feed it.
        self.pending_updates = [tensors[1:] for tensors in slots]
        self._row_bytes = self.slots[0].layout.nbytes // rows

    def read(self, slot: int, rows: int) -> Bytes:
        data = self._device.read(self.slots[slot], rows * self._row_bytes)
        return data.reshape(rows, self._row_bytes)

    def write(self, slot: int, rows: Bytes) -> None:
        self._device.write(self.slots[slot], rows)

    def copy(self, source: int, target: int, rows: int) -> None:
        if rows:
            prefix = TensorLayout(Type.I8, (rows, self._row_bytes))
            both = self.slots[source].alias(prefix), self.slots[target].alias(prefix)
            self._device.synchronize()  # this copy, like the fill below, is not on the stream
            lib.backend_tensor_copy(both[0].pointer, both[1].pointer)

    def zero(self, slot: int, first_row: int = 0) -> None:
        start, nbytes = first_row * self._row_bytes, (self._rows - first_row) * self._row_bytes
        self._device.synchronize()
        lib.backend_tensor_memset(self.slots[slot].pointer, 0, start, nbytes)


def allocate_caches(
    device: GgmlDevice,
    specs: Mapping[CacheKey, CacheSpec],
    *,
    slots: int,
    capacity: int,
    kv: KvFormat,
    drafts: int,
) -> dict[CacheKey, GgmlCache]:
    def layouts(spec: CacheSpec) -> list[TensorLayout]:
        """Of one slot."""
        if isinstance(spec, TokenCache):
            kind = _KV_TYPES[stored_kv_format(kv, spec.head_dim)]
            return [TensorLayout(kind, (capacity, spec.width))]
        if isinstance(spec, IndexCache):
            return [floats(rows_for(spec, capacity), spec.width)]
        pending = [floats(drafts + 1, *shape) for shape in spec.update_shapes] if drafts else []
        return [floats(*spec.shape), *pending]

    wanted = [layout for spec in specs.values() for layout in layouts(spec) * slots]
    tensors, caches = iter(device.allocate_tensors(wanted)), {}
    for key, spec in specs.items():
        by_slot = [[next(tensors) for _ in layouts(spec)] for _ in range(slots)]
        rows = rows_for(spec, capacity) if isinstance(spec, TokenCache | IndexCache) else 1
        caches[key] = GgmlCache(device, by_slot, rows)
    return caches
