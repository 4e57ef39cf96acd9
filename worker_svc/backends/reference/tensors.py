"""Hold the weights and caches of a stage on the reference back end."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from evener.models.cache_spec import (
    CacheKey,
    CacheSpec,
    CompressedCache,
    IndexCache,
    TokenCache,
    WindowCache,
    rows_for,
)
from evener.planning.memory import KvFormat
from worker_svc.backends.interface import Bytes
from worker_svc.backends.storage import EmbeddingTables


class TorchCache:
    def __init__(
        self, spec: CacheSpec, slots: int, capacity: int, kv: KvFormat, device: torch.device
    ) -> None:
        """Allocate one of a layer's caches, as [slots, rows, ...], for `capacity` tokens a slot.

        A sliding window or a recurrent state is a single row. `--kv int8` is stored as f16.
        """
        is_half = isinstance(spec, TokenCache | WindowCache | CompressedCache) and kv != "f32"
        if isinstance(spec, TokenCache | IndexCache):
            shape: tuple[int, ...] = rows_for(spec, capacity), spec.width
        elif isinstance(spec, WindowCache):
            shape = 1, spec.tokens, spec.width  # with the oldest token first
        else:
            shape = 1, *spec.shape
        # Unlike torch's zeros, numpy's take the host's memory only as they are written.
        zeros = np.zeros((slots, *shape), np.float16 if is_half else np.float32)
        self.rows = torch.from_numpy(zeros).to(device)
        self.row_bytes = self._bytes(0).shape[1]
        # By slot: a state or window as it would be after each token of the last row with drafts.
        self.drafted: dict[int, list[Tensor]] = {}

    def read(self, slot: int, rows: int, first_row: int = 0) -> Bytes:
        """Return a copy of `rows` of the slot's rows, as [rows, row_bytes]."""
        return self._bytes(slot)[first_row : first_row + rows].to("cpu", copy=True).numpy()

    def write(self, slot: int, rows: Bytes, first_row: int = 0) -> None:
        self._bytes(slot)[first_row : first_row + len(rows)] = torch.from_numpy(rows)

    def copy(self, source: int, target: int, rows: int) -> None:
        """Copy the first `rows` rows of slot `source` to slot `target`."""
        self.rows[target, :rows] = self.rows[source, :rows]

    def zero(self, slot: int, first_row: int = 0) -> None:
        self.rows[slot, first_row:] = 0

    def _bytes(self, slot: int) -> Tensor:
        """Return a view of the slot's cache, as [rows, bytes of a row]."""
        return self.rows[slot].flatten(1).view(torch.uint8)


@dataclass(frozen=True)
class TorchTensors:
    device: torch.device
    weights: Mapping[str, Tensor]
    tables: EmbeddingTables
    caches: Mapping[CacheKey, TorchCache]
