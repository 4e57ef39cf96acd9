"""A stage's caches are allocated together, and its slots share one pool of their rows."""

from collections.abc import Mapping

from evener.ggml import Type
from evener.models.cache_spec import (
    CacheKey,
    CacheSpec,
    CompressedCache,
    IndexCache,
    RecurrentState,
    TokenCache,
    WindowCache,
    rows_for,
)
from evener.pipeline.kv_pool import KvPool
from evener.planning.memory import KvFormat, stored_kv_format, window_rows
from worker_svc.backends.ggml.caches import GgmlCache, PooledCache
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.host_kv import ResidentKv
from worker_svc.backends.ggml.state_stacks import stack_states
from worker_svc.backends.ggml.tensor import TensorLayout, floats

_KV_TYPES = {"f32": Type.F32, "f16": Type.F16, "int8": Type.Q8_0}


class StageCaches(dict[CacheKey, GgmlCache]):
    def __init__(
        self,
        device: GgmlDevice,
        specs: Mapping[CacheKey, CacheSpec],
        *,
        slots: int,
        pool: KvPool,
        kv: KvFormat,
        drafts: int,
        resident_tokens: int = 0,
    ) -> None:
        """Allocate every cache in `specs`, for `slots` sequences that share the KV `pool`.

        `drafts` is the most draft tokens of one slot in a step. With `resident_tokens`, the sparse
        layers' KV caches lie in host RAM, and the card holds only that many tokens of each slot.
        """
        self._slots = slots
        self._pool = pool
        self._kv = kv
        self._drafts = drafts
        self._rooms = pool.first_rooms(slots)
        self.extents = pool.extents(self._rooms)
        groups = {key.layer: x.group for key, x in specs.items() if isinstance(x, IndexCache)}
        # The CPU attends one head at a time, nearly twice as fast if that head's rows are adjacent.
        # Cards' kernels and sparse attention's gathers want all of a token's heads together.
        self._is_by_head = not (device.is_card or groups)

        self.resident: dict[int, ResidentKv] = {}  # by layer
        for layer, group in groups.items() if resident_tokens else ():
            own = {k: x for k, x in specs.items() if k.layer == layer and isinstance(x, TokenCache)}
            self.resident[layer] = ResidentKv(
                device,
                {key: (x, self._rows_layout(x, pool.tokens)) for key, x in own.items()},
                self.extents,
                group=group,
                capacity=pool.capacity,
                resident_tokens=resident_tokens,
                row_tokens=drafts + 1,
            )
            self.update(self.resident[layer].caches)
        states = {key: spec for key, spec in specs.items() if isinstance(spec, RecurrentState)}
        self.state_stacks = stack_states(device, states, slots, drafts)
        for stack in self.state_stacks:
            self.update(stack.caches)
        self._allocate(device, {key: spec for key, spec in specs.items() if key not in self})

    def resize(self, slot: int, tokens: int) -> None:
        """Let the slot hold this many tokens. If it lacks the rows, share the pool out anew."""
        kept = self._rooms.copy()
        self._rooms[slot] = tokens
        if tokens > self.extents[slot]:
            self.extents = self._pool.extents(self._rooms)
            for cache in self.values():
                if isinstance(cache, PooledCache):
                    cache.rearrange(self.extents, kept)

    def _allocate(self, device: GgmlDevice, specs: Mapping[CacheKey, CacheSpec]) -> None:
        """Allocate these caches on the device in one go, and add each under its key."""
        layouts = {key: self._layouts(spec) for key, spec in specs.items()}
        tensors = iter(device.allocate_tensors([x for each in layouts.values() for x in each]))
        for key, spec in specs.items():
            own = [next(tensors) for _ in layouts[key]]
            if not isinstance(spec, TokenCache | IndexCache):
                self[key] = GgmlCache(device, own, rows=1)
                continue
            planes = spec.heads if self._is_by_head and isinstance(spec, TokenCache) else 1
            if self._pool.is_shared(self._slots):
                self[key] = PooledCache(device, own[0], spec, self.extents, planes)
            else:
                self[key] = GgmlCache(device, own, rows_for(spec, self._pool.capacity), planes)

    def _layouts(self, spec: CacheSpec) -> list[TensorLayout]:
        """Return the layouts of a cache's tensors: one for each slot, or one that the slots share.

        They share only where the KV pool requires it, since Vulkan refuses huge tensors.
        """
        capacity = self._pool.capacity
        slots = self._slots
        if isinstance(spec, WindowCache):
            rows = window_rows(spec.tokens, capacity, self._drafts)
            return [self._rows_layout(spec, rows)] * slots
        if not isinstance(spec, TokenCache | IndexCache):
            return [floats(*spec.shape)] * slots
        if self._pool.is_shared(slots):
            return [self._rows_layout(spec, rows_for(spec, self._pool.tokens))]
        layout = self._rows_layout(spec, rows_for(spec, capacity))
        if self._is_by_head and isinstance(spec, TokenCache):
            layout = TensorLayout(layout.type, (spec.heads, capacity, spec.head_dim))
        return [layout] * slots

    def _rows_layout(self, spec: TokenCache | WindowCache | IndexCache, rows: int) -> TensorLayout:
        """Return the layout of `rows` rows of this cache, in the type that `--kv` gives it."""
        if isinstance(spec, IndexCache):
            is_half = isinstance(spec, CompressedCache) and self._kv != "f32"
            return TensorLayout(Type.F16 if is_half else Type.F32, (rows, spec.width))
        kind = _KV_TYPES[stored_kv_format(self._kv, spec.head_dim)]
        return TensorLayout(kind, (rows, spec.width))
