"""The reference back end, in plain torch on any device, defines what the ggml one must compute.

It holds every weight as f32, keeps no expert cache, and stores `--kv int8` as f16. Every slot has
its whole context on the device, whatever `--kv-tokens` and `--kv-resident` say.
"""

import contextlib
from collections.abc import Generator, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evener.checkpoint.gguf_file import StoredTensor
from evener.planning.memory import KvFormat
from worker_svc.backends.batch import Batch
from worker_svc.backends.interface import Floats, Model, OutOfMemoryError
from worker_svc.backends.reference.ops import TorchOps
from worker_svc.backends.reference.tensors import TorchCache, TorchTensors
from worker_svc.backends.storage import EmbeddingTables, dequantise, read_bytes


class TorchBackend:
    def __init__(self, model: Model, slots: int, capacity: int, kv: KvFormat, device: str) -> None:
        """Load the weights in f32, and give each slot `capacity` tokens of cache."""
        self._model = model
        self.device = torch.device(device)
        self.extents = [capacity] * slots
        stored = [*model.dense_weights, *(part for mlp in model.experts.values() for part in mlp)]
        with _reporting_memory():
            self.weights = {tensor.name: self._load(tensor) for tensor in stored}
            self.caches = {
                key: TorchCache(spec, slots, capacity, kv, self.device)
                for key, spec in model.caches.items()
            }
        tables = EmbeddingTables(model.tensors)
        self._tensors = TorchTensors(self.device, self.weights, tables, self.caches)

    def forward(self, batch: Batch, x: Floats | None) -> Generator[None, None, Floats | None]:
        """Run the stage's layers on the residual stream `x`, which is None on the first stage.

        Return the residual stream, or on the last stage any logits. A prefill yields between
        layers, so that other steps can run.
        """
        ops = TorchOps(self._tensors, batch)
        layers = self._model.layers
        with _reporting_memory():
            hidden = None if x is None else ops.upload(x)
            for layer in layers:
                if layer != layers.start and not batch.is_decode:
                    yield
                hidden = self._model.forward(ops, hidden, range(layer, layer + 1))
            if hidden is not None and not self._model.is_last:
                hidden = self._model.hand_off(ops, hidden)
            return None if hidden is None else hidden.cpu().numpy()

    def resize(self, slot: int, tokens: int) -> None:
        """Do nothing, since every slot always has its whole context."""

    def accept(self, slot: int, drafts: range) -> None:
        """Set the slot's recurrent states and windows to what they were after the accepted tokens.

        `drafts` are those tokens' indices in the slot's last step with drafts.
        """
        for cache in self.caches.values():
            if slot in cache.drafted:
                cache.rows[slot, 0] = cache.drafted[slot][: drafts.stop][-1]

    def take_routing_counts(self) -> NDArray[np.int64]:
        """Return no counts, since only a stage with an expert cache counts its routing."""
        return np.zeros(0, np.int64)

    def close(self) -> None:
        pass

    def _load(self, tensor: StoredTensor) -> Tensor:
        values = dequantise(read_bytes(tensor), tensor.format).reshape(tensor.shape)
        return torch.from_numpy(values).to(self.device).mul_(tensor.scale)


@contextlib.contextmanager
def _reporting_memory() -> Iterator[None]:
    """Turn torch's out-of-memory error into ours."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        # torch goes on to give its allocator's statistics, and advice on tuning it.
        raise OutOfMemoryError(". ".join(str(error).split(". ")[:2])) from None
