"""One layer's experts as the host holds them: mapped from their file, in their block formats."""

from evener.checkpoint.gguf_file import StoredTensor
from evener.models.ops import ExpertWeights
from worker_svc.backends.ggml.device import wrap
from worker_svc.backends.ggml.tensor import TensorLayout
from worker_svc.backends.ggml.weights import layout_of
from worker_svc.backends.storage import map_bytes


class HostExperts:
    def __init__(self, stored: ExpertWeights[StoredTensor]) -> None:
        self.count = stored.down.shape[0]
        self.rows = [map_bytes(part).reshape(self.count, -1) for part in stored]  # an expert a row
        self.expert_bytes = sum(rows.shape[1] for rows in self.rows)
        self._layouts = [layout_of(part) for part in stored]
        self.stack = stored.like(map(wrap, self.rows, self._layouts))

    def layouts(self, slots: int) -> tuple[TensorLayout, ...]:
        """Of each part, for this many experts."""
        return tuple(TensorLayout(kind, (slots, *shape[1:])) for kind, shape in self._layouts)
