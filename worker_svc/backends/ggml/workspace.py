"""A workspace is the memory in which a stage's graphs run, and those of its draft layer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from worker_svc.backends.batch import Batch
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.executor import Executor
from worker_svc.backends.ggml.tensor import PlacedTensor, TensorLayout

_KEPT_DECODE_PROGRAMS = 96  # one for each mix of slots and drafts, and a draft layer's


class Workspace:
    """Decode and prefill have memory of their own, so a prefill never disturbs a decode graph."""

    def __init__(self, device: GgmlDevice) -> None:
        self.device = device
        self.decode = Executor(device, _KEPT_DECODE_PROGRAMS)
        self.prefill = Executor(device)

    @contextmanager
    def prefilling(
        self, tiles: Sequence[Batch], residuals: Sequence[TensorLayout]
    ) -> Iterator[list[PlacedTensor]]:
        """Yield a tensor for the residual stream of each tile, or part, of a prefill.

        `residuals` are their layouts. Only a subclass that borrows its memory needs the `tiles`.
        """
        yield self.device.allocate_tensors(residuals)
