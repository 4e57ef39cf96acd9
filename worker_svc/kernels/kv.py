"""The keys and values that attention remembers."""

import math
import mmap
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from evener.planning.memory import KvFormat

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "int8": torch.int8}
_VALUES_PER_SCALE = 64


class KvCache:
    """One layer's, for every slot, as [slots, kv_heads, capacity, width].

    On the host, pages are committed as they are written.
    """

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        kv: KvFormat,
        device: torch.device | str = "cpu",
        transposed_values: bool = False,  # tokens innermost in memory; the shape is the same
        zeroed: bool = False,  # on the host, for a kernel that reads masked entries
    ) -> None:
        slots, heads, self.capacity, width = shape
        self._kv, self._transposed_values = kv, transposed_values
        allocate = _zero_pages if zeroed else partial(torch.empty, device=device)
        self.keys, self.values = (allocate(shape, dtype=_DTYPES[kv]) for _ in range(2))
        if transposed_values:
            self.values = self.values.view(slots, heads, width, self.capacity).mT
        self.scales_per_head = 1 if width % _VALUES_PER_SCALE else width // _VALUES_PER_SCALE
        self.key_scales = self.value_scales = None
        if kv == "int8":
            scales = (*shape[:3], self.scales_per_head)
            self.key_scales = torch.empty(scales, dtype=torch.float16, device=device)
            self.value_scales = torch.empty_like(self.key_scales)

    def parking(self, tokens: int) -> "KvCache":
        _, heads, _, width = self.keys.shape
        return KvCache((1, heads, tokens, width), self._kv, "cpu", self._transposed_values)

    def copy_from(self, slot: int, source: "KvCache", source_slot: int, tokens: int) -> None:
        for into, part in zip(self._parts(), source._parts(), strict=True):
            # One head's tokens are contiguous, so they leave a card with no temporary on it.
            for into_head, head in zip(into[slot], part[source_slot], strict=True):
                into_head[:tokens] = head[:tokens]

    def write(self, slot: int, position: int, keys: Tensor, values: Tensor) -> None:
        """Store [tokens, kv_heads, width] from `position` on."""
        at = slot, slice(None), slice(position, position + len(keys))
        self._store(at, keys.transpose(0, 1), values.transpose(0, 1))

    def scatter(self, slots: Tensor, positions: Tensor, keys: Tensor, values: Tensor) -> None:
        """The same, for tokens that each have a slot and a position, on the device."""
        self._store((slots, slice(None), positions), keys, values)

    def read(self, slot: int, tokens: slice) -> list[Tensor]:
        """Keys and values as contiguous f32 [kv_heads, tokens, width]."""
        return self._load(lambda part: part[slot, :, tokens])

    def gather(self, slots: Tensor, positions: Tensor) -> list[Tensor]:
        """For each slot, its row of `positions`, as f32 [slots, kv_heads, positions, width]."""
        count = self.keys.shape[1]
        heads = slots[:, None].long() * count + torch.arange(count, device=slots.device)
        rows = heads[..., None] * self.capacity + positions[:, None]
        return self._load(
            lambda part: part.flatten(0, 2).index_select(0, rows.flatten()).view(*rows.shape, -1)
        )

    def _store(self, at: tuple[int | slice | Tensor, ...], keys: Tensor, values: Tensor) -> None:
        for data, scales, new in (
            (self.keys, self.key_scales, keys),
            (self.values, self.value_scales, values),
        ):
            if scales is not None:
                runs = new.reshape(*new.shape[:-1], self.scales_per_head, -1)
                scales[at] = scale = (runs.abs().amax(-1) / 127).half()
                steps = runs / scale[..., None].float().clamp_(min=1e-30)
                new = steps.round_().clamp_(-127, 127).flatten(-2)
            data[at] = new.to(data.dtype)

    def _load(self, select: Callable[[Tensor], Tensor]) -> list[Tensor]:
        both = []
        for data, scales in ((self.keys, self.key_scales), (self.values, self.value_scales)):
            stored = select(data)
            wide = torch.empty(stored.shape, device=data.device).copy_(stored)
            if scales is not None:
                wide.view(*wide.shape[:-1], self.scales_per_head, -1).mul_(
                    select(scales)[..., None]
                )
            both.append(wide)
        return both

    def _parts(self) -> list[Tensor]:
        parts = self.keys, self.values, self.key_scales, self.value_scales
        return [part for part in parts if part is not None]


def _zero_pages(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Unlike `torch.zeros`, it takes no memory until it is written."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)
